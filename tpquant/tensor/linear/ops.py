"""The stages as ops, which is how they enter a compiled graph. The one with collectives keeps its place in it."""

import functools

from torch import Tensor

from tpquant._support import oplib
from tpquant.formats.nibbles import decode_packing, encode_packing
from tpquant.kernels.interface import LinearSpec, Weight
from tpquant.kernels.memory import PLAIN
from tpquant.sharding.op_arguments import decode_split, encode_split
from tpquant.tensor.linear import sibling_merging, stages
from tpquant.tensor.linear.meeting import ALONE, Meeting

_OPERANDS = "Tensor x, Tensor codes, Tensor scale, int[] spec, Tensor? ends, Tensor? extra, int[] packing, Tensor? bias"


def run(x: Tensor, weight: Weight, bias: Tensor | None, meeting: Meeting) -> Tensor:
    if not (oplib.needs_dispatcher(x) or (bias is not None and type(bias) not in PLAIN)):
        return stages.run(x, weight, bias, meeting)
    operands = weight.codes, weight.scale, weight.spec, weight.ends, weight.extra, encode_packing(weight.packing)
    if not meeting.adds_up:
        return linear_op(x, *operands, bias)
    split, group = encode_split(meeting.group, meeting.layout)
    return summed_linear_op(x, *operands, bias, split, group, meeting.scatter_dim)


@functools.lru_cache(maxsize=4096)
def _decoded_meeting(split: tuple[int, ...], group: str, scatter_dim: int | None) -> Meeting:
    return Meeting(*decode_split(split, group), splits_inputs=True, adds_up=True, scatter_dim=scatter_dim)


def _run(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    spec: list[int],
    ends: Tensor | None,
    extra: Tensor | None,
    packing: list[int],
    bias: Tensor | None,
    split: list[int] | None = None,
    group: str = "",
    scatter_dim: int | None = None,
) -> Tensor:
    meeting = ALONE if split is None else _decoded_meeting(tuple(split), group, scatter_dim)
    return stages.run(x, Weight(codes, scale, LinearSpec(*spec), ends, extra, decode_packing(packing)), bias, meeting)


def _fake(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    spec: list[int],
    ends: Tensor | None,
    extra: Tensor | None,
    packing: list[int],
    bias: Tensor | None,
    split: list[int] | None = None,
    group: str = "",
    scatter_dim: int | None = None,
) -> Tensor:
    weight = Weight(codes, scale, LinearSpec(*spec), ends, extra, decode_packing(packing))
    stages.check_operands(x, weight.outputs, weight.inputs, bias, codes, scale)
    shape = [*x.shape[:-1], weight.outputs]
    if split is None:
        sibling_merging.merge_if_it_gains(linear_op, x, weight)
    elif scatter_dim is not None:
        meeting = _decoded_meeting(tuple(split), group, scatter_dim)
        shape[scatter_dim] = stages.scattered_sizes(x, meeting)[meeting.group.rank]
    return x.new_empty(shape)


linear_op = oplib.define(f"linear({_OPERANDS}) -> Tensor", _run, _fake)
summed_linear_op = oplib.define(
    f"summed_linear({_OPERANDS}, int[] split, str group, int? scatter_dim) -> Tensor", _run, _fake, collective=True
)
