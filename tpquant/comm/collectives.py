"""Collectives that compile and differentiate.

Gradients follow tensor parallelism's convention: a tensor that all ranks hold has its whole gradient on each.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant._support import oplib, torch_private
from tpquant.comm import transport
from tpquant.comm.group import Group
from tpquant.comm.transport import resized

_all_reduce = oplib.define(
    "all_reduce(Tensor x, str op, str group) -> Tensor",
    transport.all_reduce,
    lambda x, op, group: x.new_empty(x.shape),
    collective=True,
)
_all_gather = oplib.define(
    "all_gather(Tensor x, int dim, SymInt[] sizes, str group) -> Tensor",
    lambda *args: transport.all_gather(*args).contiguous(),
    lambda x, dim, sizes, group: x.new_empty(resized(x, dim, sum(sizes))),
    collective=True,
)
_reduce_scatter = oplib.define(
    "reduce_scatter(Tensor x, int dim, SymInt[] sizes, int rank, str group) -> Tensor",
    transport.reduce_scatter,
    lambda x, dim, sizes, rank, group: x.new_empty(resized(x, dim, sizes[rank])),
    collective=True,
)
_all_to_all = oplib.define(
    "all_to_all(Tensor x, SymInt[] sent, SymInt[] received, str group) -> Tensor",
    transport.all_to_all,
    lambda x, sent, received, group: x.new_empty(resized(x, 0, sum(received))),
    collective=True,
)


def needs_grad(x: Tensor) -> bool:
    """Returns whether a call must go through autograd.

    A tangent does not show in `requires_grad`. An op would drop it, where an autograd Function raises.
    """
    return (torch.is_grad_enabled() and x.requires_grad) or torch_private.has_tangent(x)


def all_sum(x: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return x
    if needs_grad(x):
        return _Sum.apply(x, group.sum, group.name)
    return oplib.call(_all_reduce, x, group.sum, group.name)


def all_max(x: Tensor, group: Group) -> Tensor:
    x = x.detach() if needs_grad(x) else x
    return x if group.size == 1 else oplib.call(_all_reduce, x, "max", group.name)


def fan_out(x: Tensor, group: Group) -> Tensor:
    """Returns `x`, with a backward pass that all-reduces its gradient. It is the mirror of `all_sum`."""
    return with_summed_gradient(x, group.name) if group.size > 1 and needs_grad(x) else x


def with_summed_gradient(x: Tensor, name: str) -> Tensor:
    return _FanOut.apply(x, name)


def all_gather(x: Tensor, dim: int, sizes: Sequence[int], group: Group) -> Tensor:
    if group.size == 1:
        return x
    if needs_grad(x):
        return _Gather.apply(x, dim, list(sizes), group.rank, group.name)
    return oplib.call(_all_gather, x, dim, list(sizes), group.name)


def reduce_scatter(x: Tensor, dim: int, sizes: Sequence[int], group: Group) -> Tensor:
    if group.size == 1:
        return x
    if needs_grad(x):
        return _ReduceScatter.apply(x, dim, list(sizes), group.rank, group.name)
    return oplib.call(_reduce_scatter, x, dim, list(sizes), group.rank, group.name)


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: Group) -> Tensor:
    """Sends the next `sent[r]` rows to rank r. The result has `received[r]` rows from each rank r, in order."""
    if group.size == 1:
        return x
    if needs_grad(x):
        return _AllToAll.apply(x, list(sent), list(received), group.name)
    return oplib.call(_all_to_all, x, list(sent), list(received), group.name)


def local_slice(whole: Tensor, dim: int, sizes: Sequence[int], rank: int) -> Tensor:
    # Not `narrow`, which cannot be compiled when other ranks' sizes are known only at run time.
    return whole.index_select(dim, torch.arange(sizes[rank], device=whole.device) + sum(sizes[:rank]))


def sizes_along(x: Tensor, dim: int, group: Group) -> list[int]:
    """Returns every rank's `x.shape[dim]`, which takes a small collective of its own."""
    if group.size == 1:
        return [x.shape[dim]]
    size = torch.full((1,), x.shape[dim], dtype=torch.int64, device=x.device)
    sizes = all_gather(size, 0, [1] * group.size, group).tolist()
    for size in sizes:
        torch_private.assume(size >= 0)
    sizes[group.rank] = x.shape[dim]
    return sizes


def chunk_sizes(size: int, parts: int) -> list[int]:
    """Returns the sizes that `torch.chunk` and DTensor give, with empty parts included."""
    full = (size + parts - 1) // parts
    smaller = min if isinstance(size, int) else torch.sym_min  # torch 2.11 cannot trace sym_min of two ints
    stops = [smaller(size, full * part) for part in range(parts)] + [size]
    return [stops[part + 1] - stops[part] for part in range(parts)]


def _fan_out_grad(grad: Tensor, name: str) -> Tensor:
    """Applies `fan_out` to a gradient that all ranks hold, which matters to second derivatives."""
    return with_summed_gradient(grad, name) if needs_grad(grad) else grad


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: str, name: str) -> Tensor:
        ctx.group_name = name
        return _all_reduce(x, op, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _fan_out_grad(grad, ctx.group_name), None, None


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.group_name = name
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_Sum.apply if needs_grad(grad) else _all_reduce)(grad, "sum", ctx.group_name), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: list[int], rank: int, name: str) -> Tensor:
        ctx.slice, ctx.group_name = (dim, sizes, rank), name
        return _all_gather(x, dim, sizes, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return local_slice(_fan_out_grad(grad, ctx.group_name), *ctx.slice), None, None, None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: list[int], rank: int, name: str) -> Tensor:
        ctx.gather = dim, sizes, Group(name, rank, len(sizes))
        return _reduce_scatter(x, dim, sizes, rank, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dim, sizes, group = ctx.gather
        return _fan_out_grad(all_gather(grad, dim, sizes, group), group.name), None, None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], name: str) -> Tensor:
        ctx.way_back = received, sent, name
        return _all_to_all(x, sent, received, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_AllToAll.apply if needs_grad(grad) else _all_to_all)(grad, *ctx.way_back), None, None, None
