"""A linear layer whose inputs are split across ranks: each rank sums its share, and the shares are added.

With a quantized weight the ranks meet twice. First they agree on the activation scales that one rank would
have found. Then they add their sums, as integers if the format is exact, and only then scale and round.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant import kernels
from tpquant._support import oplib, torch_private
from tpquant.comm import collectives, transport
from tpquant.comm.collectives import chunk_sizes, needs_grad
from tpquant.comm.group import Group
from tpquant.comm.transport import Transfer
from tpquant.formats.casts import block_count
from tpquant.formats.grid import Axis
from tpquant.kernels.spec import LinearSpec, as_matrix
from tpquant.tensor.linear import check_operands, input_gradient, matched
from tpquant.tensor.quantized import QuantizedTensor

EXACT_AND_COMPRESSED = "compress=True rounds the ranks' sums, which an exact format forbids; use a preset such as int8"
# A mebibyte of int64. For less, the wait for one more collective costs more than its smaller size saves.
FEWEST_SCATTERED_SUMS = 1 << 17


class Split(NamedTuple):
    """How one dim of a weight is split."""

    width: int  # of the whole
    cuts: int  # the greatest common divisor of all ranks' cuts
    edges: tuple[int, ...]  # this rank's ranges: start, stop, start, stop, ...

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return list(zip(self.edges[::2], self.edges[1::2]))

    def packed(self, group: Group, scatter_dim: int | None = None) -> list[int]:
        """The `where` argument of an op."""
        return [
            group.rank,
            group.size,
            -1 if scatter_dim is None else scatter_dim,
            int(group.compress),
            self.width,
            self.cuts,
            *self.edges,
        ]

    @staticmethod
    def unpacked(where: Sequence[int], name: str) -> tuple[Group, "Split", int | None]:
        rank, size, scatter_dim, compress, width, cuts, *edges = where
        group = Group(name, rank, size, bool(compress))
        return group, Split(width, cuts, tuple(edges)), None if scatter_dim < 0 else scatter_dim


def where_and_name(split: Split | None, group: Group | None) -> tuple[list[int], str]:
    """An op's `where` and `group` arguments. Both are empty if one rank has the whole layer."""
    return (split.packed(group), group.name) if split and group and group.size > 1 else ([], "")


def summed_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    split: Split,
    group: Group,
    scatter_dim: int | None = None,
) -> Tensor:
    """The finished output; with `scatter_dim`, this rank's `torch.chunk` of it along that leading dim."""
    if group.size == 1:
        return F.linear(x, weight, bias)
    if not isinstance(weight, QuantizedTensor):
        return sum_shares(F.linear(x, weight), bias, group, scatter_dim)
    with torch_private.without_subclass_functions():
        x = matched(x, weight.dtype)
    where = split.packed(group, scatter_dim)
    trained = weight if needs_grad(weight) else None
    if needs_grad(x) or trained is not None or (bias is not None and needs_grad(bias)):
        return _SummedLinear.apply(x, weight.qdata, weight.scale, bias, trained, weight.spec, where, group.name)
    # The op is for whoever traces or watches. Going through the dispatcher costs a small model's decode step 3%.
    is_traced = torch.compiler.is_compiling() or torch_private.is_observed() or not torch_private.address(x)
    run = summed_linear_op if is_traced or not torch_private.address(weight.qdata) else _run
    return run(x, weight.qdata, weight.scale, bias, weight.spec, where, group.name)


def transfers_of(weight: Tensor, split: Split, tokens: int, ranks: int) -> list[Transfer]:
    """The collectives of `summed_linear` as the first rank records them, for a weight `[..., outputs, inputs]`."""
    outputs = weight.shape[-2]
    if not isinstance(weight, QuantizedTensor):
        return [Transfer("sum", weight.dtype, tokens * outputs)]
    spec = weight.spec
    assert spec is not None
    transfers = []
    if spec.activations and not (spec.group and split.cuts % spec.group == 0):
        transfers.append(Transfer("max", torch.float32, tokens * block_count(split.width, spec.group, 0)))
    if not _finishes_in_parts(spec, tokens * outputs):
        return [*transfers, Transfer("sum", torch.int64 if spec.exact else torch.float32, tokens * outputs)]
    gathered = Transfer("all_gather", weight.dtype, tokens * chunk_sizes(outputs, ranks)[0])
    return [*transfers, Transfer("reduce_scatter", torch.int64, tokens * outputs), gathered]


def _finishes_in_parts(spec: LinearSpec, sums: int) -> bool:
    return spec.exact and sums >= FEWEST_SCATTERED_SUMS


def sum_shares(share: Tensor, bias: Tensor | None, group: Group, scatter_dim: int | None) -> Tensor:
    """`summed_linear`, from each rank's float product."""
    if scatter_dim is None:
        out = collectives.all_sum(share, group)
    else:
        out = collectives.reduce_scatter(share, scatter_dim, chunk_sizes(share.shape[scatter_dim], group.size), group)
        bias = bias if bias is None else collectives.fan_out(bias, group)
    return out if bias is None else out + bias.to(out.dtype)


def _run(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    fields: Any,
    where: list[int],
    name: str,
) -> Tensor:
    check_operands(x, codes, scale, bias)
    return run_stages(kernels.backend(x, codes, bias), x, codes, scale, bias, LinearSpec(*fields), where, name)


def run_stages(
    backend: Any,
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    where: list[int],
    name: str,
) -> Tensor:
    """With no `where`, this rank has the whole layer."""
    kernels.check_weight(codes, scale, spec)
    if not where:
        return backend.linear(x, codes, scale, bias, spec)
    group, split, scatter_dim = Split.unpacked(where, name)
    if group.compress and spec.exact:
        raise ValueError(EXACT_AND_COMPRESSED)
    x_scales = None
    if spec.group and split.cuts % spec.group:
        sums = _sum_with_cut_groups(backend, x, codes, scale, spec, split, name)
    else:
        if spec.activations:
            x_scales = backend.activation_scales(x, spec)
            x_scales = x_scales if spec.group else transport.all_reduce(x_scales, "max", name)
        sums = backend.accumulate(x, codes, scale, spec, x_scales)
    if scatter_dim is None and _finishes_in_parts(spec, sums.numel()):
        return _finish_in_parts(backend, sums, codes, scale, bias, spec, x_scales, x.dtype, group)
    if scatter_dim is None:
        sums = transport.all_reduce(sums, group.sum, name)
    else:
        sizes = chunk_sizes(x.shape[scatter_dim], group.size)
        sums = transport.reduce_scatter(sums, scatter_dim, sizes, group.rank, name)
        x_scales = x_scales if x_scales is None else x_scales.split(sizes, scatter_dim)[group.rank]
    return backend.finish(sums, codes, scale, bias, spec, x_scales, x.dtype)


def _finish_in_parts(
    backend: Any,
    sums: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    group: Group,
) -> Tensor:
    """Each rank adds up and finishes some of the outputs, so that these travel back as floats and not as int64."""
    sizes = chunk_sizes(sums.shape[-1], group.size)
    start, size = sum(sizes[: group.rank]), sizes[group.rank]
    row_blocks = Axis(spec.row_block, spec.row_block, spec.row_offset)
    own_blocks = row_blocks.at(start)
    own = backend.finish(
        transport.reduce_scatter(sums, sums.ndim - 1, sizes, group.rank, group.name),
        codes.narrow(-2, start, size),
        scale.narrow(-2, row_blocks.block_of(start), own_blocks.count(size)),
        None if bias is None else bias.narrow(0, start, size),
        spec._replace(row_offset=own_blocks.offset),
        x_scales,
        dtype,
    )
    return transport.all_gather(own, own.ndim - 1, sizes, group.name)


def _sum_with_cut_groups(
    backend: Any, x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, split: Split, name: str
) -> Tensor:
    """For activation groups that span ranks. Each of this rank's ranges starts somewhere else in a group."""
    x_scales = x.new_zeros((*x.shape[:-1], block_count(split.width, spec.group, 0)), dtype=torch.float32)
    weight_blocks = Axis(spec.col_block, spec.col_block, spec.col_offset)
    pieces, left = [], 0
    for start, stop in split.ranges:
        columns, blocks = slice(left, left + stop - start), weight_blocks.at(left)
        piece_spec = spec._replace(col_offset=blocks.offset, group_offset=start % spec.group)
        own = backend.activation_scales(x[..., columns], piece_spec)
        groups = slice(start // spec.group, start // spec.group + own.shape[-1])
        x_scales[..., groups] = torch.maximum(x_scales[..., groups], own)
        piece_scale = scale.narrow(-1, weight_blocks.block_of(left), blocks.count(stop - start))
        pieces.append(((x[..., columns], codes[..., columns], piece_scale, piece_spec), groups))
        left = columns.stop
    x_scales = transport.all_reduce(x_scales, "max", name)
    first, *others = (backend.accumulate(*operands, x_scales[..., groups]) for operands, groups in pieces)
    return sum(others, first)


def _fake(
    x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: list[int], where: list[int], name: str
) -> Tensor:
    check_operands(x, codes, scale, bias)
    rank, size, scatter_dim = where[:3]
    shape = [*x.shape[:-1], codes.shape[0]]
    if scatter_dim >= 0:
        shape[scatter_dim] = chunk_sizes(shape[scatter_dim], size)[rank]
    return x.new_empty(shape)


summed_linear_op = oplib.define(
    "summed_linear(Tensor x, Tensor codes, Tensor scale, Tensor? bias, int[] spec, int[] where, str group) -> Tensor",
    _run,
    _fake,
    collective=True,
)


class _SummedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        codes: Tensor,
        scale: Tensor,
        bias: Any,
        trained: Any,
        spec: Any,
        where: Sequence[int],
        name: str,
    ) -> Tensor:
        """`trained` is the weight, if it wants a gradient."""
        ctx.save_for_backward(codes, scale, None if trained is None else x)
        ctx.spec, ctx.where, ctx.group_name, ctx.scattered_size = spec, where, name, x.shape[where[2]]
        return summed_linear_op(x, codes, scale, bias, spec, where, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rank, size, scatter_dim = ctx.where[:3]
        group, x = Group(ctx.group_name, rank, size), ctx.saved_tensors[2]
        if scatter_dim >= 0:
            grad = collectives.all_gather(grad, scatter_dim, chunk_sizes(ctx.scattered_size, size), group)
        bias_grad = as_matrix(grad).sum(0) if ctx.needs_input_grad[3] else None
        grad = collectives.fan_out(grad, group)  # for a second derivative
        weight_grad = None if x is None else as_matrix(grad).t() @ as_matrix(x)
        return input_gradient(ctx, grad), None, None, bias_grad, weight_grad, None, None, None
