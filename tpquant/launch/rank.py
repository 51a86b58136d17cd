"""What every rank does, however it was started."""

import contextlib
import datetime
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpquant._support import log
from tpquant.launch import cores
from tpquant.launch.devices import BACKENDS

T = TypeVar("T")
Work = Callable[[DeviceMesh], T]
_LONGEST_TIMEOUT = 10**9


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int  # 0 under a launcher that does not say, and places the ranks itself
    threads: int | None
    device: str


class RankError(RuntimeError):
    """The first failure among the ranks."""


@contextlib.contextmanager
def joined(store: dist.Store, place: Place) -> Iterator[DeviceMesh]:
    log.show_if_asked()
    if place.device == "cuda":
        torch.cuda.set_device(place.local_rank)
    elif place.local_size:
        cores.claim(place.local_rank, place.local_size, place.threads)
    elif place.threads:
        torch.set_num_threads(place.threads)
    log.logger.info("rank %d of %d on %s, threads: %d", place.rank, place.size, place.device, torch.get_num_threads())
    dist.init_process_group(BACKENDS[place.device], None, timeout(), place.size, place.rank, store)
    try:
        yield DeviceMesh.from_group(dist.group.WORLD, place.device)  # type: ignore[arg-type]
    finally:
        dist.destroy_process_group()


def timeout() -> datetime.timedelta:
    # By default, long enough for one rank to wait while another compiles.
    text = os.environ.get("TPQUANT_TIMEOUT") or "600"
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return datetime.timedelta(seconds=float(text))
    raise ValueError(f"TPQUANT_TIMEOUT must be a number of seconds, above 0 and up to {_LONGEST_TIMEOUT}; got {text!r}")


def tolerate_any_locale() -> None:
    """Prints a character that the terminal's encoding lacks as an escape."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def failure(error: BaseException, place: Place) -> str:
    """Returns what a command says of the error that this rank is handling."""
    details = traceback.format_exc() if os.environ.get("TPQUANT_TRACEBACK") else describe(error)
    return details if place.size == 1 or details.startswith("on rank") else f"on rank {place.rank}: {details}"


def describe(error: BaseException) -> str:
    """Errors that tpquant raises on purpose explain themselves; any other needs its type."""
    explained = isinstance(error, ValueError | OSError | RankError | NotImplementedError | ImportError)
    return str(error) if explained else f"{type(error).__name__}: {error}"
