"""Runs a collective now, on the best transport that a group has. No autograd, no tracing."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant.comm import compressed, shared_memory
from tpquant.comm.fake_transport import FakeTransport
from tpquant.comm.group import Group, exchange
from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.comm.steps import Steps


class Transfer(NamedTuple):
    kind: str
    dtype: torch.dtype
    numel: int  # that this rank puts in

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def wire_bytes(self, ranks: int) -> float:
        """Returns what leaves each rank when the ranks form a ring.

        An all-reduce is a reduce-scatter and an all-gather.
        """
        if self.kind == "all_gather":
            return self.nbytes * (ranks - 1)
        passes = 1 if self.kind in ("reduce_scatter", "all_to_all") else 2
        return passes * self.nbytes * (ranks - 1) / ranks


# Keyed on the group itself: names are used again after destroy_process_group.
_cpu_transports: "weakref.WeakKeyDictionary[dist.ProcessGroup, ProcessGroupTransport]" = weakref.WeakKeyDictionary()
_steps: "weakref.WeakKeyDictionary[dist.ProcessGroup, Steps]" = weakref.WeakKeyDictionary()
_logs: list[list[Transfer]] = []
_faked: set[str] = set()


def steps_of(name: str) -> Steps:
    group = torch_private.process_group(name)
    if group not in _steps:
        _steps[group] = Steps()
    return _steps[group]


def transport_for(x: Tensor, name: str) -> ProcessGroupTransport:
    """Returns the transport for a collective that follows at once."""
    group = torch_private.process_group(name)
    if name in _faked:
        return FakeTransport(group.size())
    if (steps := _steps.get(group)) and steps.unchecked and torch_private.has_cpu_backend(group):
        steps.check(_cpu_transport(group, name).all_gather)
    return _cpu_transport(group, name) if x.is_cpu else ProcessGroupTransport(name)


def _cpu_transport(group: dist.ProcessGroup, name: str) -> ProcessGroupTransport:
    transport = _cpu_transports.get(group)
    if transport is None:
        real = group.size() > 1 and not torch_private.is_fake(group)
        transport = (shared_memory.connect(group) if real else None) or ProcessGroupTransport(name)
        _cpu_transports[group] = transport
        logger.info("CPU collectives of %d ranks use %s", group.size(), type(transport).__name__)
    return transport


def exchange_integers(values: list[int], group: Group) -> list[list[int]]:
    """Returns every rank's list, all of one length. Shared memory answers a hundred times faster than `exchange`."""
    x = torch.tensor(values, dtype=torch.int64, device="cpu")
    transport = transport_for(x, group.name)
    if isinstance(transport, shared_memory.SharedMemoryTransport):
        return transport.all_gather(x).tolist()
    return exchange(values, group)


@contextlib.contextmanager
def recording() -> Iterator[list[Transfer]]:
    """Lists what this rank sends meanwhile, from eager or compiled code."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


@contextlib.contextmanager
def fake_collectives(name: str) -> Iterator[None]:
    """Has this group's collectives wait for no other rank meanwhile."""
    _faked.add(name)
    try:
        yield
    finally:
        _faked.remove(name)


def record(kind: str, dtype: torch.dtype, numel: int) -> None:
    for log in _logs:
        log.append(Transfer(kind, dtype, numel))


def all_reduce(x: Tensor, op: str, name: str) -> Tensor:
    if op == "compressed_sum":
        record(op, torch.int8, compressed.packed_bytes(x.numel()))
        return compressed.all_sum(x, torch_private.process_group(name).size(), transport_for(x, name))
    if _logs:
        record(op, x.dtype, x.numel())
    return transport_for(x, name).all_reduce(x.contiguous(), op)


def all_gather(x: Tensor, dim: int, sizes: Sequence[int], name: str) -> Tensor:
    """Joins the ranks' tensors along `dim`, where rank r has `sizes[r]` entries."""
    record("all_gather", x.dtype, x.numel())
    parts = transport_for(x, name).all_gather(_padded(x, dim, max(sizes)).contiguous())
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes)], dim)


def reduce_scatter(x: Tensor, dim: int, sizes: Sequence[int], rank: int, name: str) -> Tensor:
    """Sums over the ranks, and gives rank r the next `sizes[r]` entries along `dim`."""
    record("reduce_scatter", x.dtype, x.numel())
    parts = torch.stack([_padded(part, dim, max(sizes)) for part in x.split(list(sizes), dim)])
    local_sum = transport_for(x, name).reduce_scatter(parts.contiguous())
    return local_sum if sizes[rank] == max(sizes) else local_sum.narrow(dim, 0, sizes[rank]).clone().contiguous()


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], name: str) -> Tensor:
    record("all_to_all", x.dtype, x.numel())
    return transport_for(x, name).uneven_all_to_all(x.contiguous(), list(sent), list(received))


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    missing = size - x.shape[dim]
    return torch.cat([x, x.new_zeros(resized(x, dim, missing))], dim) if missing else x
