"""The stages of a linear layer: scale the input, accumulate, meet the other ranks, finish.

When the inputs are split, the ranks meet twice. First they agree on the activation scales that one rank would have
found. Then they add their sums, as integers if the format is exact, and only then scale and round.
"""

import torch
from torch import Tensor

from tpquant import kernels
from tpquant.comm import collectives
from tpquant.comm.collectives import chunk_sizes
from tpquant.comm.group import Group
from tpquant.comm.transport import Transfer
from tpquant.formats.grid import block_count
from tpquant.kernels.interface import Backend, LinearSpec, Weight
from tpquant.kernels.memory import readable
from tpquant.kernels.reference.linear import add_bias
from tpquant.sharding import maxima
from tpquant.sharding.layout import Layout, with_local_starts
from tpquant.tensor.linear.meeting import Meeting
from tpquant.tensor.quantized import QuantizedTensor, as_weight

EXACT_AND_COMPRESSED = "compress=True rounds the ranks' sums, which an exact format forbids; use a preset such as int8"
# A mebibyte of int64. For less, the wait for one more collective costs more than its smaller size saves.
FEWEST_SCATTERED_SUMS = 1 << 17


def run(x: Tensor, weight: Weight, bias: Tensor | None, meeting: Meeting) -> Tensor:
    check_operands(x, weight.outputs, weight.inputs, bias, weight.codes, weight.scale)
    codes, scale, spec, ends, extra, packing = weight
    x, bias = readable(x), readable(bias)
    weight = Weight(readable(codes), readable(scale), spec, readable(ends), readable(extra), packing)
    weight.check()
    backend, group = kernels.backend_for(x, weight, bias), meeting.group
    if not meeting.adds_up:
        return backend.linear(x, weight, bias)
    if group.compress and spec.refuses_compress:
        raise ValueError(EXACT_AND_COMPRESSED)

    if spec.group and maxima.cuts_blocks(meeting.layout, spec.group):
        x_scales, sums = None, _accumulate_range_by_range(backend, x, weight, meeting)
    else:
        x_scales = _agreed(backend.activation_scales(x, spec), spec, meeting) if spec.activations else None
        sums = backend.accumulate(x, weight, x_scales)

    if meeting.scatter_dim is None and _finishes_in_parts(spec, sums.numel()):
        return _finish_in_parts(backend, sums, weight, bias, x_scales, x.dtype, group)
    if meeting.scatter_dim is not None and x_scales is not None:
        x_scales = x_scales.split(scattered_sizes(x, meeting), meeting.scatter_dim)[group.rank]
    return backend.finish(_added_up(sums, meeting), weight, bias, x_scales, x.dtype)


def finish_floats(sums: Tensor, bias: Tensor | None, meeting: Meeting) -> Tensor:
    """The last two stages, for this rank's product of floats. Autograd can follow them."""
    if not meeting.adds_up:
        return add_bias(sums, bias)
    if bias is not None and meeting.scatter_dim is not None:
        bias = collectives.fan_out(bias, meeting.group)
    return add_bias(_added_up(sums, meeting), bias)


def scattered_sizes(x: Tensor, meeting: Meeting) -> list[int]:
    assert meeting.scatter_dim is not None
    return chunk_sizes(x.shape[meeting.scatter_dim], meeting.group.size)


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
    """What the first rank sends for a weight `[..., outputs, inputs]` whose ranks add up their sums."""
    outputs = weight.shape[-2]
    if not isinstance(weight, QuantizedTensor):
        return [Transfer("sum", weight.dtype, tokens * outputs)]
    spec, transfers = as_weight(weight).spec, []
    if spec.activations and maxima.cuts_blocks(inputs, spec.group):
        transfers.append(Transfer("max", torch.float32, tokens * block_count(inputs.size, spec.group, 0)))
    if not _finishes_in_parts(spec, tokens * outputs):
        return [*transfers, Transfer("sum", spec.sums_dtype, tokens * outputs)]
    gathered = Transfer("all_gather", weight.dtype, tokens * chunk_sizes(outputs, len(inputs.ranges))[0])
    return [*transfers, Transfer("reduce_scatter", torch.int64, tokens * outputs), gathered]


def _agreed(own_scales: Tensor, spec: LinearSpec, meeting: Meeting) -> Tensor:
    return maxima.along_last_dim(own_scales, spec.group, meeting.layout, meeting.group)


def _added_up(sums: Tensor, meeting: Meeting) -> Tensor:
    if meeting.scatter_dim is None:
        return collectives.all_sum(sums, meeting.group)
    return collectives.reduce_scatter(sums, meeting.scatter_dim, scattered_sizes(sums, meeting), meeting.group)


def _accumulate_range_by_range(backend: Backend, x: Tensor, weight: Weight, meeting: Meeting) -> Tensor:
    """For activation groups that span ranks. Each of this rank's ranges starts somewhere else in a group."""
    pieces = []
    for (start, stop), left in with_local_starts(meeting.layout.ranges[meeting.group.rank]):
        columns = weight.columns(left, stop - start, group_offset=start % weight.spec.group)
        pieces.append((x.narrow(-1, left, stop - start), columns))
    own_scales = [backend.activation_scales(part, columns.spec) for part, columns in pieces]
    agreed = _agreed(torch.cat(own_scales, -1), weight.spec, meeting).split([own.shape[-1] for own in own_scales], -1)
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
    """Each rank adds up and finishes some of the outputs, so that these travel back as floats and not as int64."""
    sizes, last_dim = chunk_sizes(weight.outputs, group.size), sums.ndim - 1
    start, count = sum(sizes[: group.rank]), sizes[group.rank]
    own_sums = collectives.reduce_scatter(sums, last_dim, sizes, group)
    own_bias = None if bias is None else bias.narrow(0, start, count)
    own = backend.finish(own_sums, weight.rows(start, count), own_bias, x_scales, dtype)
    return collectives.all_gather(own, last_dim, sizes, group)
