"""The stages of a linear layer: scale the input, accumulate, reduce across the ranks, finish.

When the inputs are split, there are two collectives. A max gives every rank the activation scales that one rank would
have found. Then an all-reduce adds their sums, as integers if the format is exact, before anything is rounded.
"""

import torch
from torch import Tensor

from tpquant import kernels
from tpquant._support import op_mode
from tpquant.comm import collectives
from tpquant.comm.collectives import chunk_sizes
from tpquant.comm.group import Group
from tpquant.comm.transport import Transfer
from tpquant.formats.grid import block_count
from tpquant.kernels.cpu import transposed
from tpquant.kernels.interface import Backend, LinearSpec, Weight
from tpquant.kernels.memory import readable
from tpquant.kernels.reference.linear import add_bias
from tpquant.linear.context import TPContext
from tpquant.sharding import maxima
from tpquant.sharding.layout import Layout, with_local_starts
from tpquant.tensor.quantized import QuantizedTensor, as_weight

EXACT_AND_COMPRESSED = "compress=True rounds the ranks' sums, which an exact format forbids; use a preset such as int8"
# A mebibyte of int64. For less, the wait for one more collective costs more than its smaller size saves.
FEWEST_SCATTERED_SUMS = 1 << 17


@op_mode.outside
def run(x: Tensor, weight: Weight, bias: Tensor | None, tp: TPContext) -> Tensor:
    """Runs all four stages on plain tensors."""
    x, weight, bias = _checked(x, weight, bias)
    spec = weight.spec
    if tp.reduces and _shares_row_scales(spec, tp.layout):
        weight = weight._replace(extra=collectives.all_max(weight.row_scales.contiguous(), tp.group))
    backend, group = kernels.backend_for(x, weight, bias), tp.group
    if not tp.reduces:
        return backend.linear(x, weight, bias)
    if group.compress and spec.refuses_compress:
        raise ValueError(EXACT_AND_COMPRESSED)

    if spec.group and maxima.cuts_blocks(tp.layout, spec.group):
        x_scales, sums = None, _accumulate_range_by_range(backend, x, weight, tp)
    else:
        x_scales = _all_reduce_scales(backend.activation_scales(x, spec), spec, tp) if spec.activations else None
        sums = backend.accumulate(x, weight, x_scales)

    if tp.scatter_dim is None and _finishes_in_parts(spec, sums.numel()):
        return _finish_in_parts(backend, sums, weight, bias, x_scales, x.dtype, group)
    if tp.scatter_dim is not None and x_scales is not None:
        x_scales = x_scales.split(scattered_sizes(x, tp), tp.scatter_dim)[group.rank]
    return backend.finish(_reduced(sums, tp), weight, bias, x_scales, x.dtype)


@op_mode.outside
def input_gradient(grad: Tensor, transposed_weight: Weight) -> Tensor:
    """Like `run` on one rank, but it may round more than a layer's output does."""
    grad, weight, _ = _checked(grad, transposed_weight, None)
    if transposed.takes_bfloat16(grad, weight):
        return transposed.in_bfloat16(grad, weight)
    return kernels.backend_for(grad, weight).linear(grad, weight, None)


def _checked(x: Tensor, weight: Weight, bias: Tensor | None) -> tuple[Tensor, Weight, Tensor | None]:
    check_operands(x, weight.outputs, weight.inputs, bias, weight.codes, weight.scale)
    codes, scale, spec, ends, extra, packing = weight
    x, bias = readable(x), readable(bias)
    weight = Weight(readable(codes), readable(scale), spec, readable(ends), readable(extra), packing)
    weight.check()
    return x, weight, bias


def finish_floats(sums: Tensor, bias: Tensor | None, tp: TPContext) -> Tensor:
    """Runs the last two stages on this rank's float matmul. Autograd can follow them."""
    if not tp.reduces:
        return add_bias(sums, bias)
    if bias is not None and tp.scatter_dim is not None:
        bias = collectives.fan_out(bias, tp.group)
    return add_bias(_reduced(sums, tp), bias)


def scattered_sizes(x: Tensor, tp: TPContext) -> list[int]:
    assert tp.scatter_dim is not None
    return chunk_sizes(x.shape[tp.scatter_dim], tp.group.size)


def check_operands(x: Tensor, outputs: int, inputs: int, bias: Tensor | None, *weight_parts: Tensor) -> None:
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise RuntimeError(
            f"an input of shape {list(x.shape)} cannot be multiplied by a weight of shape {[outputs, inputs]}: "
            f"its last dim must be {inputs}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f"a weight of shape {[outputs, inputs]} needs a bias of [{outputs}]; got {list(bias.shape)}")
    device = x.device
    for part in (*weight_parts, bias):
        if part is not None and part.device != device:
            raise RuntimeError(f"the input is on {device}, but the layer's weight or bias is not")


def transfers_of(weight: Tensor, inputs: Layout, tokens: int) -> list[Transfer]:
    """Returns what the first rank sends for a weight `[..., outputs, inputs]` whose ranks add up their sums."""
    outputs = weight.shape[-2]
    if not isinstance(weight, QuantizedTensor):
        return [Transfer("sum", weight.dtype, tokens * outputs)]
    spec, transfers = as_weight(weight).spec, []
    if _shares_row_scales(spec, inputs):
        transfers.append(Transfer("max", torch.float32, weight.shape[:-1].numel()))
    if spec.activations and maxima.cuts_blocks(inputs, spec.group):
        transfers.append(Transfer("max", torch.float32, tokens * block_count(inputs.size, spec.group, 0)))
    if not _finishes_in_parts(spec, tokens * outputs):
        return [*transfers, Transfer("sum", spec.sums_dtype, tokens * outputs)]
    gathered = Transfer("all_gather", weight.dtype, tokens * chunk_sizes(outputs, len(inputs.ranges))[0])
    return [*transfers, Transfer("reduce_scatter", torch.int64, tokens * outputs), gathered]


def _shares_row_scales(spec: LinearSpec, inputs: Layout) -> bool:
    """Whether some rank has no group of a nested weight, and so none of the row scales that finish the sums."""
    return spec.is_nested and spec.exact and 0 in inputs.sizes


def _all_reduce_scales(local_scales: Tensor, spec: LinearSpec, tp: TPContext) -> Tensor:
    return maxima.along_last_dim(local_scales, spec.group, tp.layout, tp.group)


def _reduced(sums: Tensor, tp: TPContext) -> Tensor:
    """Adds the ranks' sums, by an all-reduce or under sequence parallelism a reduce-scatter."""
    if tp.scatter_dim is None:
        return collectives.all_sum(sums, tp.group)
    return collectives.reduce_scatter(sums, tp.scatter_dim, scattered_sizes(sums, tp), tp.group)


def _accumulate_range_by_range(backend: Backend, x: Tensor, weight: Weight, tp: TPContext) -> Tensor:
    """Returns the sums where activation groups span ranks, so that each range starts somewhere else in a group."""
    pieces = []
    for (start, stop), left in with_local_starts(tp.layout.ranges[tp.group.rank]):
        columns = weight.columns(left, stop - start, group_offset=start % weight.spec.group)
        pieces.append((x.narrow(-1, left, stop - start), columns))
    local_scales = [backend.activation_scales(part, columns.spec) for part, columns in pieces]
    agreed = _all_reduce_scales(torch.cat(local_scales, -1), weight.spec, tp).split(
        [s.shape[-1] for s in local_scales], -1
    )
    first, *others = (backend.accumulate(part, columns, x_scales) for (part, columns), x_scales in zip(pieces, agreed))
    return sum(others, first)


def _finishes_in_parts(spec: LinearSpec, sums: int) -> bool:
    return sums >= FEWEST_SCATTERED_SUMS and spec.exact


def _finish_in_parts(
    backend: Backend,
    sums: Tensor,
    weight: Weight,
    bias: Tensor | None,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    group: Group,
) -> Tensor:
    """Has each rank reduce and finish some of the outputs, so that these travel back as floats and not as int64."""
    sizes, last_dim = chunk_sizes(weight.outputs, group.size), sums.ndim - 1
    start, count = sum(sizes[: group.rank]), sizes[group.rank]
    local_sums = collectives.reduce_scatter(sums, last_dim, sizes, group)
    local_bias = None if bias is None else bias.narrow(0, start, count)
    local_out = backend.finish(local_sums, weight.rows(start, count), local_bias, x_scales, dtype)
    return collectives.all_gather(local_out, last_dim, sizes, group)
