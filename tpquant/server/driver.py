"""The loop that every rank runs. The first takes work from the HTTP thread, and forwards it to the others."""

import dataclasses
import gc
import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tpquant.comm.group import Group, exchange
from tpquant.comm.transport import exchange_integers
from tpquant.engine.generator import Generator
from tpquant.engine.results import Update
from tpquant.launch.rank import timeout
from tpquant.server.errors import ApiError
from tpquant.server.metrics import Metrics
from tpquant.server.weights import Weights

_HEARTBEAT_SECONDS = 1.0  # while idle. It finds a dead rank, and keeps the others' wait below the group's timeout.
_LAST_READS_SECONDS = 10.0  # on shutdown, for clients to read replies that are complete


class Sequence(NamedTuple):
    prompt: list[int]
    settings: dict[str, Any]  # for `Generator.add`
    allowed_tokens: Any = None  # stays on the first rank


@dataclasses.dataclass(eq=False)
class Job:
    """The sequences of one HTTP request, which start on the same weights, or else a folder of new weights to load.

    Attributes:
        report: Called in the driver's thread with a sequence's index and its update, or with None and an error. A job
            that has loaded weights gets None and None.
    """

    report: Callable[[int | None, Update | Exception | None], None]
    sequences: list[Sequence] = dataclasses.field(default_factory=list)
    weights: str | None = None
    fingerprint: str = ""
    ids: list[int] = dataclasses.field(default_factory=list)


class _Orders(NamedTuple):
    """What all ranks do before the next step, in this order."""

    aborts: list[int]
    weights: str | None
    jobs: list[list[Sequence]]
    ends: bool


class Driver:
    """Any thread may call `submit`, `cancel`, `drain` and `end`, and so may a signal handler."""

    def __init__(self, generator: Generator, weights: Weights, group: Group, metrics: Metrics) -> None:
        self._generator, self.weights, self._group, self._metrics = generator, weights, group, metrics
        self._inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._backlog: deque[Job] = deque()
        self._running: dict[int, tuple[Job, int]] = {}  # by request id
        self._aborts: list[int] = []
        self._is_signalled = self._is_draining = self._ends = False
        self._last_work = time.monotonic()
        self._heartbeat = min(_HEARTBEAT_SECONDS, timeout().total_seconds() / 4)

    def submit(self, job: Job) -> None:
        self._inbox.put(lambda: self._backlog.append(job))

    def cancel(self, job: Job, index: int | None = None) -> None:
        """Ends one of a job's sequences, or all."""
        self._inbox.put(lambda: self._cancel(job, index))

    def drain(self) -> None:
        """On any rank, has the server take no more requests, and end once it has answered those that it has."""
        self._is_signalled = True
        self._inbox.put(lambda: None)

    def end(self) -> None:
        self._inbox.put(lambda: setattr(self, "_ends", True))

    def run(self, on_drain: Callable[[], None]) -> None:
        started: list[Job] = []
        try:
            while True:
                started, orders = self._next_orders() if self._group.rank == 0 else ([], None)
                orders, is_signalled = self._shared(orders)
                if is_signalled and not self._is_draining:
                    self._is_draining, self._last_work = True, time.monotonic()
                    on_drain()
                if orders and orders.ends:
                    return
                if orders:
                    self._carry_out(orders, started)
                if self._generator.pending:
                    self._step()
                self._measure()
        except Exception as error:
            self._read_inbox(0)
            for job in {*started, *self._backlog, *(job for job, _ in self._running.values())}:
                job.report(None, ApiError(f"the server is ending after a {type(error).__name__}", status=500))
            raise

    def _read_inbox(self, seconds: float) -> None:
        try:
            self._inbox.get(timeout=seconds)()
            while True:
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def _cancel(self, job: Job, index: int | None) -> None:
        if job in self._backlog:
            self._backlog.remove(job)
        ids = job.ids if index is None else job.ids[index : index + 1]
        self._aborts += [request_id for request_id in ids if self._running.pop(request_id, None)]

    def _next_orders(self) -> tuple[list[Job], _Orders | None]:
        self._read_inbox(0 if self._running or self._backlog else self._heartbeat)
        backlog, jobs, weights = self._backlog, [], None
        if self._running or backlog:
            self._last_work = time.monotonic()
        # New weights wait for the running requests, and later requests wait for them.
        if backlog and backlog[0].weights and not self._running:
            jobs, weights = [backlog[0]], backlog.popleft().weights
        while backlog and not (weights or backlog[0].weights):
            jobs.append(backlog.popleft())
        ends = self._ends or (self._is_draining and time.monotonic() - self._last_work > _LAST_READS_SECONDS)
        aborts, self._aborts = self._aborts, []
        work = [[Sequence(each.prompt, each.settings) for each in job.sequences] for job in jobs if job.sequences]
        return jobs, _Orders(aborts, weights, work, ends) if aborts or jobs or ends else None

    def _shared(self, orders: _Orders | None) -> tuple[_Orders | None, bool]:
        """Returns the first rank's orders, and whether any rank has been told to drain."""
        has_orders, signals = zip(*exchange_integers([orders is not None, self._is_signalled], self._group))
        return exchange(orders, self._group)[0] if has_orders[0] else None, any(signals)

    def _carry_out(self, orders: _Orders, jobs: list[Job]) -> None:
        """Only the first rank has the jobs."""
        for request_id in orders.aborts:
            self._generator.abort(request_id)
        if orders.weights:
            if not (error := self.weights.load(orders.weights)):
                self._generator.close()
                gc.unfreeze()  # the Generator's copy of the model has cycles, and holds the old weights
                gc.collect()
                gc.freeze()
            for job in jobs:
                job.fingerprint = self.weights.fingerprint
                job.report(None, error and ApiError(f"the old weights stay, since {error}", "path"))
        for place, sequences in enumerate(orders.jobs):
            job = jobs[place] if jobs else Job(lambda index, news: None, sequences)
            job.fingerprint = self.weights.fingerprint
            try:
                for prompt, settings, allowed_tokens in job.sequences:
                    job.ids.append(self._generator.add(prompt, **settings, allowed_tokens=allowed_tokens))
            except ValueError as refusal:  # every rank gets it
                for request_id in job.ids:
                    self._generator.abort(request_id)
                job.report(None, ApiError(str(refusal)))
            else:
                self._running |= {request_id: (job, index) for index, request_id in enumerate(job.ids) if jobs}

    def _step(self) -> None:
        for update in self._generator.step():
            if update.request_id in self._running:
                job, index = self._running[update.request_id]
                if update.finish_reason:
                    del self._running[update.request_id]
                job.report(index, update)

    def _measure(self) -> None:
        running, usage = self._generator._load()
        self._metrics.running.set(running)
        self._metrics.waiting.set(self._generator.pending - running + sum(len(job.sequences) for job in self._backlog))
        self._metrics.cache_usage.set(usage)
