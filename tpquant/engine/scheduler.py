"""Decides which tokens of which requests each step computes. Prefill and decode differ only in a chunk's length."""

from collections import deque
from typing import NamedTuple

from tpquant.engine.block_manager import BlockManager
from tpquant.engine.requests import Request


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

    Each request must fit in the pages alone, so the oldest can always go on.
    """

    def __init__(self, requests: list[Request], pages: BlockManager, max_batch: int, step_tokens: int) -> None:
        self.waiting, self.pages = deque(requests), pages
        self.running: list[Request] = []
        self.preemptions = 0
        self._max_batch, self._step_tokens = max_batch, max(step_tokens, max_batch)

    def next_step(self) -> list[Chunk]:
        """Returns the chunks to compute, or none when all requests are done.

        The caller appends a token where a chunk reaches the end.
        """
        for request in [request for request in self.running if request.finish_reason]:
            self._stop_running(request)
        chunks: list[Chunk] = []
        budget, preemptions = self._step_tokens, self.preemptions
        while budget:
            if len(chunks) < len(self.running):
                if not self._grow(self.running[len(chunks)]):
                    continue
            elif self.preemptions > preemptions or not self._admit():
                break
            chunks.append(self._next_chunk(self.running[len(chunks)], budget))
            budget -= chunks[-1].stop - chunks[-1].start
        return chunks

    def _grow(self, request: Request) -> bool:
        """Gives it room for its newest token, or else preempts the youngest request, which may be this one."""
        if len(request.pages) == self.pages.needed_for(len(request.tokens)):
            return True
        if self.pages.free:
            request.pages.append(self.pages.take())
            return True
        self.waiting.appendleft(self.running[-1])
        self._stop_running(self.running[-1])
        self.preemptions += 1
        return False

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_batch:
            return False
        request, pages = self.waiting[0], self.pages
        shared = pages.holding(request.tokens[:-1])  # the last token has to run, for its logits
        fresh = pages.needed_for(len(request.tokens)) - len(shared)
        if fresh + sum(not pages.is_held(page) for page in shared) > pages.free:
            return False
        for page in shared:
            pages.hold(page)
        request.pages, request.cached = shared + [pages.take() for _ in range(fresh)], len(shared) * pages.size
        self.running.append(self.waiting.popleft())
        return True

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        start = request.cached
        request.cached = min(len(request.tokens), start + budget)
        # A layer stores the whole step's keys before it attends, so others can share these pages in this same step.
        for index in range(start // self.pages.size, request.cached // self.pages.size):
            self.pages.offer(request.pages, index, request.tokens)
        return Chunk(request, start, request.cached)

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)
        request.pages, request.cached = [], 0
