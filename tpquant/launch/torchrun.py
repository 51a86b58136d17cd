"""Joins the ranks that torchrun, or a launcher like it, started."""

import contextlib
import itertools
import os
import sys
import time

import torch.distributed as dist

from tpquant.launch import cores
from tpquant.launch.devices import Device, choose
from tpquant.launch.rank import Place, T, Work, failure, joined, timeout

_UNBOUND = "_TPQUANT_UNBOUND"
_runs = itertools.count()


def world_size() -> int | None:
    """Returns the number of ranks, if torchrun or the like started this process."""
    started = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if started else None


def gets_results() -> bool:
    return not world_size() or os.environ["RANK"] == "0"


def ranks_here(ranks: int) -> int:
    """Returns how many of the ranks are on this host."""
    if not world_size():
        return ranks
    return int(os.environ.get("LOCAL_WORLD_SIZE", int(os.environ.get("LOCAL_RANK", 0)) + 1))  # at least that many


def restart_on_own_places() -> None:
    """Runs this command line anew under torchrun, if OpenMP would bind all ranks' threads to the same cores."""
    if not world_size() or "LOCAL_WORLD_SIZE" not in os.environ or not cores.needs_own_places():
        return
    if _UNBOUND not in os.environ:
        # OpenMP has bound torchrun itself to its first place, which is all that this process has inherited.
        os.sched_setaffinity(0, range(min(cores.allowed_cpus()), os.sysconf("SC_NPROCESSORS_CONF")))
        os.execve(sys.executable, sys.orig_argv, os.environ | {_UNBOUND: "1"})
    with cores.own_places(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), None) as environment:
        os.execve(sys.executable, sys.orig_argv, environment)


def join(work: Work[T], size: int, ranks: int | None, threads: int | None, device: Device) -> T:
    """Returns this rank's result. On a failure, the process ends."""
    rank, local_rank, local_size = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    place = Place(rank, size, local_rank, local_size, threads, choose(device, ranks_here(size)))
    store, *_ = next(dist.rendezvous("env://", rank, size, timeout=timeout()))
    # torchrun keeps its store when it restarts the ranks.
    store = dist.PrefixStore(f"tpquant/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", store)
    with contextlib.ExitStack() as stack:  # the group stays up until the error is out, so the cause comes first
        try:
            if ranks not in (None, size):
                raise ValueError(f"--tp {ranks} does not match the {size} ranks that torchrun started; leave --tp out")
            _check_same_device(store, place)
            result = work(stack.enter_context(joined(store, place)))
        except Exception as error:
            if _is_first_failure(store) and not isinstance(error, BrokenPipeError):
                print(f"error: {failure(error, place)}", file=sys.stderr, flush=True)
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.flush()
            os._exit(1)  # tearing the group down could wait for a rank that is stuck
        _linger(store, size)
    return result


def _check_same_device(store: dist.Store, place: Place) -> None:
    store.set(f"device/{place.rank}", place.device)
    if len({store.get(f"device/{rank}") for rank in range(place.size)}) > 1:
        raise ValueError("some hosts have a GPU for each rank and some do not; choose one kind with --device")


def _linger(store: dist.Store, size: int) -> None:
    """Waits for slower ranks, which closing the group's sockets could cut off in the last collective."""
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
