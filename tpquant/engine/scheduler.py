"""Decides which tokens of which requests each step computes. Prefill and decode differ only in a chunk's length."""

import hashlib
import heapq
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tpquant.engine.block_manager import BlockManager
from tpquant.engine.requests import PageTable, Request

_MOST_ROWS = 512  # of logits for scoring prompts in one step. Each is as wide as the vocabulary.


class Chunk(NamedTuple):
    request: Request
    start: int
    stop: int
    rows: int  # how many of its last tokens' logits are wanted


class Scheduler:
    """Continuous batching with chunked prefill and prefix caching, first come, first served.

    Each request must fit in the pools alone, so the oldest can always go on. If a step fails, the pages that it was to
    fill are already on offer, so its scheduler must be dropped.

    Args:
        pools: One for each kind of window, all with one size of page.
        checkpoints: For a model with recurrent layers, the spare slots that keep a state at the end of a prompt's last
            full page. They follow the `max_batch` slots. A prefix is only of use with its state.

    Attributes:
        copies: Pairs of slots, from and to, whose states are to be copied in order before the latest step.
    """

    def __init__(
        self, pools: list[BlockManager], max_batch: int, step_tokens: int, checkpoints: BlockManager | None = None
    ) -> None:
        self.pools, self._checkpoints, self._max_batch = pools, checkpoints, max_batch
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.copies: list[tuple[int, int]] = []
        self.preemptions = 0
        self._free_slots, self._step_tokens = list(range(max_batch)), max(step_tokens, max_batch)
        sharer = next(iter(pools), None) if checkpoints is None else checkpoints
        self._page = sharer.size if sharer and sharer.count else 0  # 0 if nothing is shared

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            request.tables, request.cached, request.draft = [], 0, []  # another scheduler may have had it
            self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._offer(request)
            self._stop_running(request)
        else:
            self.waiting.remove(request)

    def next_step(self) -> list[Chunk]:
        """Returns the chunks to compute, or none if no request has a token that is not cached."""
        self.copies = []
        for request in self.running:
            self._offer(request)
            self._save_state(request)
            self._release_behind_windows(request)
        chunks: list[Chunk] = []
        index, budget, rows, preemptions = 0, self._step_tokens, _MOST_ROWS, self.preemptions
        while budget:
            if index == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            request = self.running[index]
            room = min(self._room(request), request.cached + budget)
            if room <= request.cached < len(request.tokens):  # the youngest gives way, which may be this one
                self.waiting.appendleft(self.running[-1])
                self._stop_running(self.running[-1])
                self.preemptions += 1
                continue
            index, stop = index + 1, min(room, self._next_stop(request, rows))
            if stop > request.cached:
                chunks.append(chunk := self._next_chunk(request, stop))
                budget, rows = budget - (chunk.stop - chunk.start), rows - chunk.rows
        return chunks

    def _room(self, request: Request) -> int:
        """Returns how many tokens it could hold with all the free pages."""
        rooms = ((table.stop + pool.free) * pool.size for pool, table in zip(self.pools, request.tables))
        return min(rooms, default=request.cached + self._step_tokens)

    def _next_stop(self, request: Request, rows: int) -> int:
        stop = len(request.tokens) + len(request.draft)
        if request.cached < (boundary := self._checkpoint_place(request)):
            stop = boundary
        is_chunked = self.pools or self._checkpoints is not None
        return min(stop, request.first_wanted + max(rows, 1)) if is_chunked else stop

    def _next_chunk(self, request: Request, stop: int) -> Chunk:
        start, request.cached = request.cached, stop
        for pool, table in zip(self.pools, request.tables):
            while table.stop * pool.size < stop:
                table.pages.append(pool.take())
        # A layer stores the whole step's keys before it attends, so others can share these pages in this step.
        self._offer(request)
        return Chunk(request, start, stop, max(0, stop - max(start, request.first_wanted)))

    def _admit(self) -> bool:
        if not self.waiting or not self._free_slots:
            return False
        request = self.waiting[0]
        count, tables, checkpoint = self._longest_prefix(request)
        for pool, table in zip(self.pools, tables):
            wanted = min(-(-len(request.tokens) // pool.size) - table.start, pool.needed_for(len(request.tokens)))
            if wanted - sum(map(pool.is_held, table.pages)) > pool.free:
                return False
        for pool, table in zip(self.pools, tables):
            for page in table.pages:
                pool.hold(page)
        request.tables, request.slot = tables, heapq.heappop(self._free_slots)
        request.cached, request.offered = count * self._page, count
        request.reused = request.cached if request.reused is None else request.reused
        if self._checkpoints is not None and checkpoint is not None:
            self.copies.append((self._max_batch + checkpoint, request.slot))
            self._checkpoints.hold(checkpoint)  # which makes it the latest to be used
            self._checkpoints.release(checkpoint)
        self.running.append(self.waiting.popleft())
        return True

    def _longest_prefix(self, request: Request) -> tuple[int, list[PageTable], int | None]:
        """Returns how many of its pages need not be computed, those that the next token sees, and their state."""
        for count in range(request.first_wanted // self._page, 0, -1) if self._page else ():
            checkpoint = self._checkpoints.find(self._content(request, count - 1)) if self._checkpoints else None
            if self._checkpoints and checkpoint is None:
                continue
            tables = [table for pool in self.pools if (table := self._found(pool, request, count))]
            if len(tables) == len(self.pools):
                return count, tables, checkpoint
        return 0, [PageTable() for _ in self.pools], None

    def _found(self, pool: BlockManager, request: Request, count: int) -> PageTable | None:
        table = PageTable(pool.first_page(count * pool.size))
        for index in reversed(range(table.start, count)):  # the last is the likeliest to be missing
            if (page := pool.find(self._content(request, index))) is None:
                return None
            table.pages.appendleft(page)
        return table

    def _offer(self, request: Request) -> None:
        """Lets others find its full pages, but none that holds a guess."""
        while self._page and (request.offered + 1) * self._page <= min(request.cached, len(request.tokens)):
            for pool, table in zip(self.pools, request.tables):
                pool.offer(table.pages[request.offered - table.start], self._content(request, request.offered))
            request.offered += 1

    def _checkpoint_place(self, request: Request) -> int:
        """Returns after how many tokens its state is kept, or 0."""
        return (request.prompt_length - 1) // self._page * self._page if self._checkpoints and self._page else 0

    def _save_state(self, request: Request) -> None:
        if not (self._checkpoints and 0 < request.cached == self._checkpoint_place(request)):
            return
        if self._checkpoints.find(content := self._content(request, request.cached // self._page - 1)) is None:
            checkpoint = self._checkpoints.take()
            self.copies.append((request.slot, self._max_batch + checkpoint))
            self._checkpoints.offer(checkpoint, content)
            self._checkpoints.release(checkpoint)

    def _release_behind_windows(self, request: Request) -> None:
        position = min(request.cached, len(request.tokens) - 1)  # a wrong draft goes back to there
        for pool, table in zip(self.pools, request.tables):
            for _ in range(pool.first_page(position) - table.start):
                pool.release(table.pages.popleft())
                table.start += 1

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        heapq.heappush(self._free_slots, request.slot)
        for pool, table in zip(self.pools, request.tables):
            for page in reversed(table.pages):  # a sequence's end is the least likely to be wanted again
                pool.release(page)
        request.tables, request.cached, request.draft = [], 0, []

    def _content(self, request: Request, index: int) -> bytes:
        """Returns a digest of the request's salt, and of its tokens up to the end of this page."""
        digests, size = request.digests, self._page
        while len(digests) <= index:
            start = len(digests) * size
            content = digests[-1] if digests else request.salt, request.tokens[start : start + size]
            digests.append(hashlib.sha256(ascii(content).encode()).digest())
        return digests[index]
