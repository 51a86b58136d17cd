"""Starts local ranks, or joins the ones that torchrun started."""

import contextlib
import ctypes
import datetime
import itertools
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
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpquant.cli import cores
from tpquant.cli.devices import BACKENDS, Device, choose

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
Work = Callable[[DeviceMesh], T]
_runs = itertools.count()


class _Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    threads: int | None
    device: str


class RankError(RuntimeError):
    """The first failure among the ranks."""


def torchrun_size() -> int | None:
    """The number of ranks, if torchrun or the like started this process."""
    started = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if started else None


def gets_results() -> bool:
    return not torchrun_size() or os.environ["RANK"] == "0"


def ranks_here(ranks: int) -> int:
    """How many of the ranks are on this host."""
    if not torchrun_size():
        return ranks
    return int(os.environ.get("LOCAL_WORLD_SIZE", int(os.environ.get("LOCAL_RANK", 0)) + 1))  # at least that many


def run(work: Work[T], ranks: int | None, threads: int | None = None, device: Device = Device.cpu) -> T | None:
    """Calls `work(mesh)` on every rank. Returns rank 0's result, or None on torchrun's other ranks."""
    if not (size := torchrun_size()):
        return launch(work, ranks or 1, threads, device)
    rank, local_size = int(os.environ["RANK"]), ranks_here(size)
    place = _Place(rank, size, int(os.environ.get("LOCAL_RANK", 0)), local_size, threads, choose(device, local_size))
    store, *_ = next(dist.rendezvous("env://", rank, size, timeout=_timeout()))
    # torchrun keeps its store when it restarts the ranks.
    store = dist.PrefixStore(f"tpquant/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", store)
    with contextlib.ExitStack() as stack:  # the group stays up until the error is out, so the cause comes first
        try:
            if ranks not in (None, size):
                raise ValueError(f"--tp {ranks} does not match the {size} ranks that torchrun started; leave --tp out")
            _check_same_device(store, place)
            result = work(stack.enter_context(_joined(store, place)))
        except Exception as error:
            if _is_first_failure(store):
                print(f"error: {_failure(error, place)}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # tearing the group down could wait for a rank that is stuck
        _linger(store, size)
    return result if rank == 0 else None


def _check_same_device(store: dist.Store, place: _Place) -> None:
    store.set(f"device/{place.rank}", place.device)
    if len({store.get(f"device/{rank}") for rank in range(place.size)}) > 1:
        raise ValueError("some hosts have a GPU for each rank and some do not; choose one kind with --device")


def _linger(store: dist.Store, size: int) -> None:
    """Closing the group's sockets could cut off a slower rank that is still in the last collective."""
    deadline = time.monotonic() + 10
    with contextlib.suppress(RuntimeError):  # the store's host has finished
        store.add("finished", 1)
        while store.add("finished", 0) < size and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_first_failure(store: dist.Store) -> bool:
    try:
        return store.add("failures", 1) == 1
    except RuntimeError:  # the store's host is gone
        return True


def launch(work: Work[T], ranks: int, threads: int | None = None, device: Device = Device.cpu) -> T:
    """If any rank fails, ends them all and raises the first failure."""
    kind = choose(device, ranks)
    # Forked ranks skip seconds of imports. That is safe because this process never runs a torch op.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" and kind == "cpu" else "spawn")
    processes = {}
    with tempfile.TemporaryDirectory(prefix="tpquant-") as directory:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                arguments = work, _Place(rank, ranks, rank, ranks, threads, kind), directory, theirs, os.getpid()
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


def _rank_main(work: Work, place: _Place, directory: str, pipe: Any, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets Ctrl-C too, and ends the ranks
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    report: tuple[float | None, Any]
    with contextlib.ExitStack() as stack:  # the group stays up until the report is sent, so the cause comes first
        try:
            store = dist.FileStore(f"{directory}/store", place.size)
            store.set_timeout(_timeout())
            result = work(stack.enter_context(_joined(store, place)))
            report = None, result if place.rank == 0 else None
        except Exception as error:
            report = time.monotonic(), RankError(_failure(error, place))
        sys.stdout.flush()
        pipe.send_bytes(pickle.dumps(report))
        signal.pause()  # until the launcher has heard from every rank


@contextlib.contextmanager
def _joined(store: dist.Store, place: _Place) -> Iterator[DeviceMesh]:
    if place.device == "cuda":
        torch.cuda.set_device(place.local_rank)
    elif not torchrun_size() or "LOCAL_WORLD_SIZE" in os.environ:  # other launchers place ranks themselves
        cores.claim(place.local_rank, place.local_size, place.threads)
    elif place.threads:
        torch.set_num_threads(place.threads)
    dist.init_process_group(BACKENDS[place.device], None, _timeout(), place.size, place.rank, store)
    try:
        with torch.no_grad():
            yield DeviceMesh.from_group(dist.group.WORLD, place.device)  # type: ignore[arg-type]
    finally:
        dist.destroy_process_group()


def _timeout() -> datetime.timedelta:
    # By default, long enough for one rank to wait while another compiles.
    return datetime.timedelta(seconds=float(os.environ.get("TPQUANT_TIMEOUT", 600)))


def _failure(error: Exception, place: _Place) -> str:
    details = traceback.format_exc() if os.environ.get("TPQUANT_TRACEBACK") else describe(error)
    return details if place.size == 1 or details.startswith("on rank") else f"on rank {place.rank}: {details}"


def describe(error: Exception) -> str:
    """Errors that tpquant raises on purpose explain themselves; any other needs its type."""
    explained = isinstance(error, ValueError | OSError | RankError | NotImplementedError | ImportError)
    return str(error) if explained else f"{type(error).__name__}: {error}"
