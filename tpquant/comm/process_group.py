"""Collectives through torch.distributed: any device, any number of hosts."""

import torch
import torch.distributed as dist
from torch import Tensor

from tpquant._support import torch_private

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class ProcessGroupTransport:
    """Takes contiguous tensors that have the same shape on every rank, and returns new ones."""

    def __init__(self, name: str) -> None:
        self._name = name  # holding the group itself would keep it from being destroyed

    def all_reduce(self, x: Tensor, op: str) -> Tensor:
        out = x.clone()
        dist.all_reduce(out, _OPS[op], group=torch_private.process_group(self._name))
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        """`[ranks, *x.shape]`"""
        group = torch_private.process_group(self._name)
        out = x.new_empty((group.size(), *x.shape))
        if x.numel():
            # As bytes, since gloo has neither FP8 nor int16.
            torch_private.all_gather_single(out.view(-1).view(torch.uint8), x.view(-1).view(torch.uint8), group=group)
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Every rank's `x[this rank]`."""
        out = torch.empty_like(x)
        dist.all_to_all_single(out, x, group=torch_private.process_group(self._name))
        return out

    def uneven_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Here the shapes may differ: `sent[r]` rows go to rank r, and `received[r]` come from it."""
        out = x.new_empty((sum(received), *x.shape[1:]))
        dist.all_to_all_single(out, x, received, sent, group=torch_private.process_group(self._name))
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x[this rank]`."""
        if x.is_cpu:  # gloo's own reduce-scatter is an all-reduce, which sends twice as much
            return self.all_to_all(x).sum(0, dtype=x.dtype)
        out = torch.empty_like(x[0])
        torch_private.reduce_scatter_single(out.view(-1), x.view(-1), group=torch_private.process_group(self._name))
        return out
