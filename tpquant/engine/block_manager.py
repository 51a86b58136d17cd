"""Hands out the pages of a key-value cache, and lets sequences with an equal prefix share theirs."""

from collections.abc import Hashable

import numpy as np


class BlockManager:
    """Allocates the pages of the layers that have one window, and does prefix caching.

    A page that was used before is taken ahead of a fresh one, so memory that is not needed is never touched.

    Args:
        firsts: For each position, the first key that it sees.
    """

    def __init__(self, count: int, size: int, firsts: np.ndarray) -> None:
        self.count, self.size, self._firsts = count, size, firsts
        self.touched = 0  # pages from here on have never been handed out
        self._holders: dict[int, int] = {}
        self._released: dict[int, None] = {}  # the oldest first. Each can be found by its content until it is taken.
        self._by_content: dict[Hashable, int] = {}
        self._contents: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def first_page(self, position: int) -> int:
        """Returns the index, in its sequence, of the first page that a position needs."""
        return int(self._firsts[position]) // self.size

    def needed_for(self, tokens: int) -> int:
        return pages_in_a_window(self._firsts[:tokens], self.size)

    def take(self) -> int:
        assert self.free
        if self._released:
            page = next(iter(self._released))
            if page in self._contents:
                del self._by_content[self._contents.pop(page)]
        else:
            page, self.touched = self.touched, self.touched + 1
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

    def find(self, content: Hashable) -> int | None:
        return self._by_content.get(content)

    def offer(self, page: int, content: Hashable) -> None:
        """Lets others find a page, now that it is full. `content` stands for its tokens and all before them."""
        if self._by_content.setdefault(content, page) == page:
            self._contents[page] = content


def pages_in_a_window(firsts: np.ndarray, size: int) -> int:
    """Returns the most pages that any one of these positions needs at once."""
    return int((np.arange(len(firsts)) // size - firsts // size).max()) + 1
