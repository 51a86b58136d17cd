"""Hands out the pages of a key-value cache, and lets sequences with an equal prefix share theirs."""

import itertools

# What a full page holds: the serial number of the page before it, and its own tokens.
Content = tuple[int, tuple[int, ...]]
_NO_PAGE_BEFORE = -1


class BlockManager:
    """Allocates the KV cache's pages, and does prefix caching.

    A page that was used before is taken ahead of a fresh one, so memory that is not needed is never touched.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self.touched = 0  # pages from here on have never been handed out
        self._holders: dict[int, int] = {}
        self._released: dict[int, None] = {}  # the oldest first. Each can be found by its content until it is taken.
        self._by_content: dict[Content, int] = {}
        self._contents: dict[int, Content] = {}
        # Unlike a page's number, a serial is not used again for other tokens.
        self._serials: dict[int, int] = {}
        self._next_serial = itertools.count()

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def take(self) -> int:
        assert self.free
        if self._released:
            page = next(iter(self._released))
            self._serials.pop(page, None)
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

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a sequence's end is the least likely to be wanted again
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._released[page] = None

    def holding(self, tokens: list[int]) -> list[int]:
        """Returns the full pages that already hold the start of these tokens."""
        found: list[int] = []
        while (page := self._by_content.get(self._content(found, len(found), tokens))) is not None:
            found.append(page)
        return found

    def offer(self, pages: list[int], index: int, tokens: list[int]) -> None:
        """Lets others find page `index` of a sequence, now that it is full."""
        page, content = pages[index], self._content(pages, index, tokens)
        first = self._by_content.setdefault(content, page)
        if first == page:
            self._contents[page], self._serials[page] = content, next(self._next_serial)
        else:
            self._serials[page] = self._serials[first]

    def _content(self, pages: list[int], index: int, tokens: list[int]) -> Content:
        before = self._serials[pages[index - 1]] if index else _NO_PAGE_BEFORE
        return before, tuple(tokens[index * self.size : (index + 1) * self.size])
