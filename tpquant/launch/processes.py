"""Runs a function on local ranks, each a process, and leaves none of them behind."""

import contextlib
import ctypes
import linecache
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch.distributed as dist

from tpquant.launch import cores, messages
from tpquant.launch.rank import Place, RankError, Work, failure, joined, timeout, tolerate_any_locale

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 10  # for the others to finish the last collective, and then for a rank to exit by itself
_CAUSE_SECONDS = 0.5  # a rank can notice that another was killed before the launcher does
_START_INTERPRETER = "import sys; sys.path[:] = sys.argv[2:]; from tpquant.launch.processes import serve; serve()"
_is_rank = False


class Failure(Exception):
    """The first error among the ranks, as that rank reported it."""

    def __init__(self, summary: str, details: str, encoded: bytes | None) -> None:
        super().__init__(summary, details, encoded)
        self.summary, self.details, self._encoded = summary, details, encoded

    @classmethod
    def of(cls, error: BaseException, place: Place) -> "Failure":
        encoded = None
        with contextlib.suppress(Exception):  # an exception may hold anything
            encoded = messages.encode(error)
        return cls(failure(error, place), f"on rank {place.rank}:\n\n{traceback.format_exc()}", encoded)

    def original(self) -> Exception:
        """Returns the rank's exception, or if that cannot be rebuilt here, one that describes it."""
        with contextlib.suppress(Exception):
            if self._encoded and isinstance(error := messages.decode(self._encoded), Exception):
                return error
        return RankError(self.summary)


class _Start(NamedTuple):
    place: Place
    directory: str
    launcher: int  # its process id


def run(
    work: Work, ranks: int, threads: int | None, device: str, *, may_fork: bool, forwards_sigterm: bool = False
) -> list[Any]:
    """Returns each rank's result. If any rank fails, ends them all and raises its `Failure`.

    A forked rank skips seconds of imports, which is safe only if this process has never run a torch op.
    """
    if _is_rank:
        raise RuntimeError(
            "a rank cannot start ranks of its own. If a module calls tpquant.spawn while it is imported, put that "
            'call under `if __name__ == "__main__":`'
        )
    timeout()  # a bad setting is named once, here
    forks = may_fork and sys.platform == "linux" and device == "cpu" and not cores.needs_own_places()
    message = b"" if forks else messages.encode(work)
    processes: dict[Connection, _Forked | _Interpreter] = {}
    with tempfile.TemporaryDirectory(prefix="tpquant-") as directory, contextlib.ExitStack() as stack:
        starts = [_Start(Place(r, ranks, r, ranks, threads, device), directory, os.getpid()) for r in range(ranks)]
        for start in starts:
            ours, theirs = multiprocessing.Pipe()
            stack.enter_context(ours)
            with theirs:
                processes[ours] = _Forked(work, start, theirs) if forks else _Interpreter(start.place, theirs)
                stack.callback(processes[ours].end)
        if forwards_sigterm:
            handler = signal.signal(signal.SIGTERM, lambda *_: [each.terminate() for each in processes.values()])
            stack.callback(signal.signal, signal.SIGTERM, handler)
        for pipe, start in zip([] if forks else processes, starts):
            with contextlib.suppress(ConnectionError):  # it has died, which is reported below
                pipe.send((start, sys.argv, _notebook_cells()))
                pipe.send_bytes(message)
        results = _collect(processes)
        for pipe in processes:
            with contextlib.suppress(ConnectionError):
                pipe.send_bytes(b"all have finished")
        for process in processes.values():
            process.exit_code(_GRACE_SECONDS)  # so that it flushes its files and runs its exit handlers
    return [messages.decode(result) for result in results]


def _collect(processes: dict[Connection, Any]) -> list[bytes]:
    pipes, results, failures = list(processes), dict[Any, Any](), list[tuple[float, Exception]]()
    while pending := [pipe for pipe in pipes if pipe not in results]:
        ready: list[Any] = wait(pending, _CAUSE_SECONDS if failures else None)
        if not ready:
            break
        for pipe in ready:
            try:
                failed_at, results[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                code = processes[pipe].exit_code(None)
                how = f"exit code {code}" if code >= 0 else signal.Signals(-code).name
                failed_at, results[pipe] = 0.0, RankError(f"rank {pipes.index(pipe)} ended with {how}")
            if failed_at is not None:
                failures.append((failed_at, results[pipe]))
    if failures:  # later ones are only its consequences
        raise min(failures, key=lambda failure: failure[0])[1]
    return [results[pipe] for pipe in pipes]


def _notebook_cells() -> dict[str, Any]:
    """Returns source that is in no file, for a rank's tracebacks to quote."""
    return {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}


class _Forked:
    def __init__(self, work: Work, start: _Start, pipe: Connection) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(lambda: work, start, pipe))
        self._process.start()

    def exit_code(self, seconds: float | None) -> int | None:
        self._process.join(seconds)
        return self._process.exitcode

    def terminate(self) -> None:
        self._process.terminate()

    def end(self) -> None:
        self._process.kill()
        self._process.join()


class _Interpreter:
    """A new Python that, unlike multiprocessing's, does not run the user's script again.

    It leads a process group, so that Ctrl-C reaches only the launcher, which also ends whatever the rank has started.
    """

    def __init__(self, place: Place, pipe: Connection) -> None:
        options = [f"-W{option}" for option in sys.warnoptions]
        command = [sys.executable, "-u", *options, "-c", _START_INTERPRETER, str(pipe.fileno()), *map(str, sys.path)]
        with cores.own_places(place.rank, place.size, place.threads) as environment:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[pipe.fileno()], start_new_session=True
            )

    def exit_code(self, seconds: float | None) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def terminate(self) -> None:
        self._process.terminate()

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a zombie
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def serve() -> None:
    """The main function of a rank that is a new interpreter."""
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    with contextlib.suppress(EOFError):  # the launcher has gone
        start, sys.argv, cells = pipe.recv()
        linecache.cache.update(cells)
        message = pipe.recv_bytes()
        _serve(lambda: messages.decode(message), start, pipe)


def _serve(get_work: Callable[[], Work], start: _Start, pipe: Connection) -> None:
    global _is_rank
    _is_rank = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets Ctrl-C, and ends the ranks
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != start.launcher:
        return
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    tolerate_any_locale()
    report: tuple[float | None, Any]
    with contextlib.ExitStack() as stack:  # the group stays up until the report is sent, so the cause comes first
        try:
            store = dist.FileStore(f"{start.directory}/store", start.place.size)
            store.set_timeout(timeout())
            report = None, messages.encode(get_work()(stack.enter_context(joined(store, start.place))))
        except BaseException as error:
            report = time.monotonic(), Failure.of(error, start.place)
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()
        pipe.send(report)
        # Leaving at once could cut off a slower rank. Staying would hang one that waits for us in vain.
        pipe.poll(_GRACE_SECONDS)
