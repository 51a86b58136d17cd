"""Collectives through torch.distributed: any device, any number of hosts."""

import torch
import torch.distributed as dist
from torch import Tensor

from tpquant._support import torch_private

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
_SMALLEST_EXCHANGED_BYTES = 64 << 10  # below this, latency rules, and gloo's own collectives have less of it
_GATHER_TAG, _ALL_TO_ALL_TAG = 0x7470_7101, 0x7470_7102  # apart from the tags of a program's own messages


class ProcessGroupTransport:
    """Takes contiguous tensors that have the same shape on every rank, and returns new ones."""

    def __init__(self, name: str) -> None:
        self._name = name  # holding the group itself would keep it from being destroyed

    def all_reduce(self, x: Tensor, op: str) -> Tensor:
        out = x.clone()
        dist.all_reduce(out, _OPS[op], group=torch_private.process_group(self._name))
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns the ranks' tensors, stacked as `[ranks, *x.shape]`."""
        group = torch_private.process_group(self._name)
        out = x.new_empty((group.size(), *x.shape))
        if _is_large_on_gloo(x, group):
            rank, ranks = group.rank(), group.size()
            out[rank] = x
            for step in range(ranks - 1):  # around a ring, so that each part crosses between two hosts once
                sent, received = out[(rank - step) % ranks], out[(rank - step - 1) % ranks]
                _exchange({(rank + 1) % ranks: sent}, {(rank - 1) % ranks: received}, group, _GATHER_TAG)
        elif x.numel():
            torch_private.all_gather_single(_as_bytes(out), _as_bytes(x), group=group)
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Returns every rank's `x[this rank]`."""
        group, out = torch_private.process_group(self._name), torch.empty_like(x)
        if _is_large_on_gloo(x, group):
            others = [rank for rank in range(group.size()) if rank != group.rank()]
            out[group.rank()] = x[group.rank()]
            _exchange({rank: x[rank] for rank in others}, {rank: out[rank] for rank in others}, group, _ALL_TO_ALL_TAG)
        else:
            dist.all_to_all_single(out, x, group=group)
        return out

    def uneven_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to rank r, and returns the `received[r]` that come from it."""
        out = x.new_empty((sum(received), *x.shape[1:]))
        dist.all_to_all_single(out, x, received, sent, group=torch_private.process_group(self._name))
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x[this rank]`."""
        if x.is_cpu:  # gloo's own reduce-scatter is an all-reduce, which sends twice as much
            return self.all_to_all(x).sum(0, dtype=x.dtype)
        out = torch.empty_like(x[0])
        torch_private.reduce_scatter_single(out.view(-1), x.view(-1), group=torch_private.process_group(self._name))
        return out


def _is_large_on_gloo(x: Tensor, group: dist.ProcessGroup) -> bool:
    return x.is_cpu and x.nbytes >= _SMALLEST_EXCHANGED_BYTES and "cpu:gloo" in dist.get_backend_config(group)


def _exchange(sent: dict[int, Tensor], received: dict[int, Tensor], group: dist.ProcessGroup, tag: int) -> None:
    """Tensors by the other rank. Every receive is posted before any send.

    gloo's own collectives send first. A rank's notice that it is ready to receive then queues behind its data, so a
    slow link carries only one direction at a time.
    """
    works = [dist.irecv(_as_bytes(x), group=group, tag=tag, group_src=rank) for rank, x in received.items()]
    works += [dist.isend(_as_bytes(x), group=group, tag=tag, group_dst=rank) for rank, x in sent.items()]
    for work in filter(None, works):
        work.wait()


def _as_bytes(x: Tensor) -> Tensor:
    """Views a tensor as bytes, since gloo has neither FP8 nor int16."""
    return x.view(-1).view(torch.uint8)
