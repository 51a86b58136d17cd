"""Keeps ranks from going separate ways when one of them fails or stays away."""

import contextlib
import json
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tpquant._support import oplib, torch_private
from tpquant.comm.group import Group, exchange
from tpquant.comm.shared_memory import SharedMemoryTransport
from tpquant.comm.transport import transport_for


def wait_for_all(group: Group, what: str, seconds: float) -> None:
    """Raises unless every rank gets here in time. It goes through the store, so the group stays usable."""
    store = torch_private.process_group(group.name).get_group_store()
    everyone = -(-store.add(what, 1) // group.size) * group.size
    deadline = time.monotonic() + seconds
    while store.add(what, 0) < everyone:
        if time.monotonic() > deadline:
            store.add(what, -1)
            raise RuntimeError(f"every rank must call {what}, but not all {group.size} did within {seconds:g} s")
        time.sleep(0.005)


def check_same_call(x: Tensor, call: str, group: Group, uneven_dim: int = -1) -> None:
    """Raises on every rank unless all make this call with one dtype and one shape, apart from `uneven_dim`.

    It goes through the hosts, so that none waits for its device. A group with no CPU backend goes unchecked.
    """
    if group.size > 1:
        oplib.call(_check_same_call, x.detach(), call, uneven_dim, group.name)


def _compare_calls(x: Tensor, call: str, uneven_dim: int, name: str) -> None:
    if not torch_private.has_cpu_backend(torch_private.process_group(name)):
        return
    transport = transport_for(x if x.is_cpu else torch.empty(0, device="cpu"), name)
    if call in ("sum", "max") and isinstance(transport, SharedMemoryTransport) and transport.reduces(x):
        return  # that collective compares them itself
    shape = ", ".join("any" if dim == uneven_dim else str(size) for dim, size in enumerate(x.shape))
    description = f"{call} of {x.dtype} [{shape}]"
    digests = transport.all_gather(torch.tensor([zlib.crc32(description.encode())], device="cpu"))
    if len(set(digests.flatten().tolist())) > 1:
        raise RuntimeError(f"ranks disagree on a collective's kind, shape or dtype (this rank ran {description})")


_check_same_call = oplib.define(
    "check_same_call(Tensor x, str call, int uneven_dim, str group) -> ()",
    _compare_calls,
    lambda x, call, uneven_dim, group: None,
    collective=True,
)


def post_and_collect(group: Group, what: str, value: Any, seconds: float) -> list[Any]:
    """Returns the JSON values of the ranks that get here in time, this one included. No rank has to come."""
    if torch_private.is_fake(torch_private.process_group(group.name)):
        return [value]
    store = torch_private.process_group(group.name).get_group_store()
    turn = store.add(f"{what}/{group.rank}", 1)
    keys = [f"{what}/{rank}/{turn}" for rank in range(group.size)]
    store.set(keys[group.rank], json.dumps(value))
    deadline = time.monotonic() + seconds
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.005)
    return [json.loads(store.get(key)) for key in keys if store.check([key])]


@contextlib.contextmanager
def failing_together(*groups: Group) -> Iterator[None]:
    """If the body raises on any rank of these groups, raise on all. The body must not communicate."""
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    # A built-in class and a message travel safely; an arbitrary exception may not.
    report = failure and (
        next(c for c in type(failure).__mro__ if c in _PORTABLE),
        f"on rank {_global_rank()}: {failure}",
    )
    for group in groups:
        if _may_have_failed(bool(report), group):
            report = next(filter(None, exchange(report, group)), None)
    if failure is not None:
        raise failure
    if report:
        raise report[0](report[1])


_PORTABLE = (FileNotFoundError, OSError, TypeError, ValueError, NotImplementedError, RuntimeError, Exception)


def _global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _may_have_failed(failed: bool, group: Group) -> bool:
    """Returns whether any rank may have failed.

    Loading asks this for every tensor, and shared memory answers a hundred times faster than an exchange.
    """
    flag = torch.tensor([int(failed)], device="cpu")
    transport = transport_for(flag, group.name)
    return not isinstance(transport, SharedMemoryTransport) or bool(transport.all_reduce(flag, "max"))
