"""Starts local ranks, unless torchrun has."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
from typing import Any

import torch.distributed as dist

from tpquant.launch import torchrun
from tpquant.launch.devices import Device, choose
from tpquant.launch.rank import Place, RankError, T, Work, failure, joined, timeout, tolerate_any_locale

_PR_SET_PDEATHSIG = 1


def run(work: Work[T], ranks: int | None, threads: int | None = None, device: Device = Device.cpu) -> T | None:
    """Calls `work(mesh)` on every rank. Returns rank 0's result, or None on torchrun's other ranks."""
    if size := torchrun.world_size():
        return torchrun.join(work, size, ranks, threads, device)
    return launch(work, ranks or 1, threads, device)


def launch(work: Work[T], ranks: int, threads: int | None = None, device: Device = Device.cpu) -> T:
    """If any rank fails, ends them all and raises the first failure."""
    kind = choose(device, ranks)
    timeout()  # a bad setting is named once, here
    # Forked ranks skip seconds of imports. That is safe because this process never runs a torch op.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" and kind == "cpu" else "spawn")
    processes = {}
    with tempfile.TemporaryDirectory(prefix="tpquant-") as directory:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                arguments = work, Place(rank, ranks, rank, ranks, threads, kind), directory, theirs, os.getpid()
                processes[ours] = context.Process(target=_rank_main, args=arguments, name=f"rank {rank}")
                processes[ours].start()
                theirs.close()
            return _first_result(processes)
        finally:
            started = [process for process in processes.values() if process.pid is not None]
            for process in started:
                process.kill()
            for process in started:
                process.join()


def _first_result(processes: dict[Any, Any]) -> Any:
    pending, results = list(processes), {}
    while pending:
        failures = []
        ready: list[Any] = multiprocessing.connection.wait(pending)
        for pipe in ready:
            pending.remove(pipe)
            try:
                failed_at, value = pickle.loads(pipe.recv_bytes())
            except EOFError:
                process = processes[pipe]
                process.join()
                how = (
                    f"exit code {process.exitcode}" if process.exitcode >= 0 else signal.Signals(-process.exitcode).name
                )
                failed_at, value = 0.0, RankError(f"{process.name} ended with {how}")
            results[pipe] = value
            failures += [] if failed_at is None else [(failed_at, value)]
        if failures:  # later ones are only its consequences
            raise min(failures, key=lambda failure: failure[0])[1]
    return results[next(iter(processes))]


def _rank_main(work: Work, place: Place, directory: str, pipe: Any, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets Ctrl-C too, and ends the ranks
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    tolerate_any_locale()
    report: tuple[float | None, Any]
    with contextlib.ExitStack() as stack:  # the group stays up until the report is sent, so the cause comes first
        try:
            store = dist.FileStore(f"{directory}/store", place.size)
            store.set_timeout(timeout())
            result = work(stack.enter_context(joined(store, place)))
            report = None, result if place.rank == 0 else None
        except BrokenPipeError as error:
            report = time.monotonic(), error
        except Exception as error:
            report = time.monotonic(), RankError(failure(error, place))
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()
        pipe.send_bytes(pickle.dumps(report))
        signal.pause()  # until the launcher has heard from every rank
