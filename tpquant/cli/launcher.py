"""Starts local ranks, or joins the ones that torchrun started."""

import contextlib
import ctypes
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tpquant.cli import cores

T = TypeVar("T")
# Long enough for one rank to wait while another compiles.
TIMEOUT = datetime.timedelta(seconds=float(os.environ.get("TPQUANT_TIMEOUT", 600)))
_PR_SET_PDEATHSIG = 1


class RankError(RuntimeError):
    """The first failure among the ranks."""


def torchrun_size() -> int | None:
    """The number of ranks, if torchrun or the like started this process."""
    started = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if started else None


def run(work: Callable[[DeviceMesh], T], ranks: int | None, threads: int | None = None) -> T | None:
    """Calls `work(mesh)` on every rank. Returns rank 0's result, or None on torchrun's other ranks."""
    if not (size := torchrun_size()):
        return launch(work, ranks or 1, threads)
    rank = int(os.environ["RANK"])
    if ranks not in (None, size):
        raise ValueError(f"--tp {ranks} does not match the {size} ranks that torchrun started; leave --tp out")
    cores.claim(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), threads)
    with _joined("env://", rank, size) as mesh:
        result = work(mesh)
    return result if rank == 0 else None


def launch(work: Callable[[DeviceMesh], T], ranks: int, threads: int | None = None) -> T:
    """If any rank fails, ends them all and raises the first failure."""
    # Forked ranks skip seconds of imports. That is safe because this process never runs a torch op.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    processes = {}
    with tempfile.TemporaryDirectory(prefix="tpquant-") as directory:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                arguments = work, rank, ranks, threads, directory, theirs, os.getpid()
                processes[ours] = context.Process(target=_rank_main, args=arguments, name=f"rank {rank}")
                processes[ours].start()
                theirs.close()
            return _first_result(processes)
        finally:
            for process in processes.values():
                if process.pid is not None:
                    process.kill()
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


def _rank_main(
    work: Callable, rank: int, size: int, threads: int | None, directory: str, pipe: Any, parent: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets Ctrl-C too, and ends the ranks
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    report: tuple[float | None, Any]
    with contextlib.ExitStack() as stack:  # the group stays up until the report is sent, so the cause comes first
        try:
            cores.claim(rank, size, threads)
            result = work(stack.enter_context(_joined(f"file://{directory}/store", rank, size)))
            report = None, result if rank == 0 else None
        except Exception as error:
            details = traceback.format_exc() if os.environ.get("TPQUANT_TRACEBACK") else describe(error)
            report = time.monotonic(), RankError(f"rank {rank}: {details}" if size > 1 else details)
        sys.stdout.flush()
        pipe.send_bytes(pickle.dumps(report))
        signal.pause()  # until the launcher has heard from every rank


@contextlib.contextmanager
def _joined(address: str, rank: int, size: int) -> Iterator[DeviceMesh]:
    dist.init_process_group("gloo", address, TIMEOUT, size, rank)
    try:
        with torch.no_grad():
            yield init_device_mesh("cpu", (size,))
    finally:
        dist.destroy_process_group()


def describe(error: Exception) -> str:
    """Errors that tpquant raises on purpose explain themselves; any other needs its type."""
    explained = isinstance(error, ValueError | OSError | RankError | NotImplementedError | ImportError)
    return str(error) if explained else f"{type(error).__name__}: {error}"
