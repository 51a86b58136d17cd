"""Decides which tokens of which requests each step computes. Prefill and decode differ only in a chunk's length."""

import hashlib
import heapq
from collections import deque
from typing import NamedTuple

from tpquant.engine.block_manager import BlockManager
from tpquant.engine.requests import PageTable, Request


class Chunk(NamedTuple):
    request: Request
    start: int
    stop: int

    @property
    def reaches_the_end(self) -> bool:
        """Whether its last logits are for a new token."""
        return self.stop == len(self.request.tokens)


class Scheduler:
    """Continuous batching with chunked prefill, first come, first served.

    Each request must fit in the pools alone, so the oldest can always go on.

    Args:
        pools: One for each kind of window, all with one size of page.
        shares_prefixes: False if pages are not all that a request has, since a recurrent state cannot be shared.
    """

    def __init__(
        self,
        requests: list[Request],
        pools: list[BlockManager],
        max_batch: int,
        step_tokens: int,
        shares_prefixes: bool,
    ) -> None:
        self.waiting, self.pools = deque(requests), pools
        self.running: list[Request] = []
        self.preemptions = 0
        self._free_slots, self._step_tokens = list(range(max_batch)), max(step_tokens, max_batch)
        self._page = pools[0].size if pools and shares_prefixes else None

    def next_step(self) -> list[Chunk]:
        """Returns the chunks to compute, or none when all requests are done.

        The caller appends a token where a chunk reaches the end.
        """
        for request in list(self.running):
            self._stop_running(request) if request.finish_reason else self._release_behind_windows(request)
        chunks: list[Chunk] = []
        budget, preemptions = self._step_tokens, self.preemptions
        while budget:
            if len(chunks) == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            request = self.running[len(chunks)]
            rooms = ((table.stop + pool.free) * pool.size for pool, table in zip(self.pools, request.tables))
            stop = min(len(request.tokens), request.cached + budget, *rooms)
            if stop > request.cached:
                budget -= stop - request.cached
                chunks.append(self._next_chunk(request, stop))
            else:  # the youngest gives way, which may be this one
                self.waiting.appendleft(self.running[-1])
                self._stop_running(self.running[-1])
                self.preemptions += 1
        return chunks

    def _admit(self) -> bool:
        if not self.waiting or not self._free_slots:
            return False
        request = self.waiting[0]
        cached, tables = self._longest_prefix(request)
        for pool, table in zip(self.pools, tables):
            wanted = min(-(-len(request.tokens) // pool.size) - table.start, pool.needed_for(len(request.tokens)))
            if wanted - sum(map(pool.is_held, table.pages)) > pool.free:
                return False
        for pool, table in zip(self.pools, tables):
            for page in table.pages:
                pool.hold(page)
        request.cached, request.tables, request.slot = cached, tables, heapq.heappop(self._free_slots)
        self.running.append(self.waiting.popleft())
        return True

    def _longest_prefix(self, request: Request) -> tuple[int, list[PageTable]]:
        """Returns how many of its tokens need not be computed, and the pages that the next one will see."""
        # The last token has to run, for its logits.
        for count in range((len(request.tokens) - 1) // self._page, 0, -1) if self._page else ():
            tables = [self._found(pool, request, count) for pool in self.pools]
            if all(table is not None for table in tables):
                return count * self.pools[0].size, tables  # type: ignore[return-value]
        return 0, [PageTable() for _ in self.pools]

    def _found(self, pool: BlockManager, request: Request, count: int) -> PageTable | None:
        table = PageTable(pool.first_page(count * pool.size))
        for index in reversed(range(table.start, count)):  # the last is the likeliest to be missing
            if (page := pool.find(_content(request, index, pool.size))) is None:
                return None
            table.pages.appendleft(page)
        return table

    def _next_chunk(self, request: Request, stop: int) -> Chunk:
        start, request.cached = request.cached, stop
        for pool, table in zip(self.pools, request.tables):
            while table.stop * pool.size < stop:
                table.pages.append(pool.take())
            # A layer stores the whole step's keys before it attends, so others can share these pages in this step.
            for index in range(start // pool.size, stop // pool.size) if self._page else ():
                pool.offer(table.pages[index - table.start], _content(request, index, pool.size))
        return Chunk(request, start, stop)

    def _release_behind_windows(self, request: Request) -> None:
        for pool, table in zip(self.pools, request.tables):
            for _ in range(pool.first_page(request.cached) - table.start):
                pool.release(table.pages.popleft())
                table.start += 1

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        heapq.heappush(self._free_slots, request.slot)
        for pool, table in zip(self.pools, request.tables):
            for page in reversed(table.pages):  # a sequence's end is the least likely to be wanted again
                pool.release(page)
        request.tables, request.cached = [], 0


def _content(request: Request, index: int, size: int) -> bytes:
    """Returns a digest of the request's tokens up to the end of this page."""
    digests = request.digests
    while len(digests) <= index:
        tokens = request.tokens[len(digests) * size : (len(digests) + 1) * size]
        digests.append(hashlib.sha256(b"".join(digests[-1:]) + repr(tokens).encode()).digest())
    return digests[index]
