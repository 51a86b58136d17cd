"""Hands out the pages of a key-value cache, and lets sequences with an equal prefix share theirs."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np


class BlockManager:
    """Allocates the pages of the layers that have one window, and does prefix caching.

    A released page can be found until it is taken again, the least recently used first. Memory that is not needed is
    never touched.

    Args:
        firsts: For each position, the first key that it sees.
        keeps: How many released pages are kept for their content. Up to there, a fresh page is taken first.
    """

    def __init__(self, count: int, size: int, firsts: np.ndarray, keeps: int = 0) -> None:
        self.count, self.size, self.firsts, self._keeps = count, size, firsts, keeps
        self.touched = 0  # pages from here on have never been handed out
        self._holders: dict[int, int] = {}
        self._released: OrderedDict[int, None] = OrderedDict()  # in the order in which they are taken
        self._by_content: dict[Hashable, int] = {}
        self._contents: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def first_page(self, position: int) -> int:
        """Returns the index, in its sequence, of the first page that a position needs."""
        return int(self.firsts[position]) // self.size

    def needed_for(self, tokens: int) -> int:
        return pages_in_a_window(self.firsts[:tokens], self.size)

    def take(self) -> int:
        assert self.free
        page = next(iter(self._released), None)
        is_kept = page in self._contents and len(self._released) <= self._keeps and self.touched < self.count
        if page is None or is_kept:
            page, self.touched = self.touched, self.touched + 1
        elif page in self._contents:
            del self._by_content[self._contents.pop(page)]
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self._released.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            self._released[page] = None
            self._released.move_to_end(page, last=page in self._contents)

    def find(self, content: Hashable) -> int | None:
        return self._by_content.get(content)

    def offer(self, page: int, content: Hashable) -> None:
        """Lets others find a page, now that it is full. `content` stands for its tokens and all before them."""
        if self._by_content.setdefault(content, page) == page:
            self._contents[page] = content


def pages_in_a_window(firsts: np.ndarray, size: int) -> int:
    """Returns the most pages that any one of these positions needs at once."""
    return int(_pages_needed(firsts, size).max())


def longest_that_fits(firsts: np.ndarray, pages: int, size: int) -> int:
    """Returns how many of these positions come before the first that needs more pages at once."""
    return int(np.append(_pages_needed(firsts, size) > pages, True).argmax())


def _pages_needed(firsts: np.ndarray, size: int) -> np.ndarray:
    return np.arange(len(firsts)) // size - firsts // size + 1
