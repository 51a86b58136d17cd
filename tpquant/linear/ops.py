"""The stages as ops, which is how they enter a compiled graph. The one with collectives keeps its place in it."""

import functools
from typing import Any

from torch import Tensor

from tpquant._support import oplib
from tpquant.formats.nibbles import decode_packing, encode_packing
from tpquant.kernels.interface import LinearSpec, Weight
from tpquant.kernels.memory import PLAIN
from tpquant.linear import merging, stages
from tpquant.linear.context import NO_TP, TPContext, decode_tp, encode_tp

_WEIGHT = "Tensor codes, Tensor scale, int[] spec, Tensor? ends, Tensor? extra, int[] packing"
_OPERANDS = f"Tensor x, {_WEIGHT}, Tensor? bias"
_cached_decode_tp = functools.lru_cache(maxsize=4096)(decode_tp)


def run(x: Tensor, weight: Weight, bias: Tensor | None, tp: TPContext) -> Tensor:
    """Runs the stages: directly, or through an op if a compiler or a mode has to see the call."""
    if not (oplib.needs_dispatcher(x) or (bias is not None and type(bias) not in PLAIN)):
        return stages.run(x, weight, bias, tp)
    operands = _encode(weight)
    if not tp.reduces:
        return linear_op(x, *operands, bias)
    return summed_linear_op(x, *operands, bias, *encode_tp(tp))


def input_gradient(grad: Tensor, transposed_weight: Weight) -> Tensor:
    return oplib.call(input_gradient_op, grad, *_encode(transposed_weight))


def _encode(weight: Weight) -> tuple[Any, ...]:
    return weight.codes, weight.scale, weight.spec, weight.ends, weight.extra, encode_packing(weight.packing)


def _decode(
    codes: Tensor, scale: Tensor, spec: list[int], ends: Tensor | None, extra: Tensor | None, packing: list[int]
) -> Weight:
    return Weight(codes, scale, LinearSpec(*spec), ends, extra, decode_packing(packing))


def _run(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    spec: list[int],
    ends: Tensor | None,
    extra: Tensor | None,
    packing: list[int],
    bias: Tensor | None,
    tp_numbers: list[int] | None = None,
    group_name: str = "",
) -> Tensor:
    tp = NO_TP if tp_numbers is None else _cached_decode_tp(tuple(tp_numbers), group_name)
    return stages.run(x, _decode(codes, scale, spec, ends, extra, packing), bias, tp)


def _fake(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    spec: list[int],
    ends: Tensor | None,
    extra: Tensor | None,
    packing: list[int],
    bias: Tensor | None,
    tp_numbers: list[int] | None = None,
    group_name: str = "",
) -> Tensor:
    weight = _decode(codes, scale, spec, ends, extra, packing)
    stages.check_operands(x, weight.outputs, weight.inputs, bias, codes, scale)
    shape = [*x.shape[:-1], weight.outputs]
    if tp_numbers is None:
        merging.merge_if_it_gains(linear_op, x, weight)
    elif (tp := decode_tp(tp_numbers, group_name)).scatter_dim is not None:
        shape[tp.scatter_dim] = stages.scattered_sizes(x, tp)[tp.group.rank]
    return x.new_empty(shape)


linear_op = oplib.define(f"linear({_OPERANDS}) -> Tensor", _run, _fake)
summed_linear_op = oplib.define(
    f"summed_linear({_OPERANDS}, int[] tp_numbers, str group_name) -> Tensor", _run, _fake, collective=True
)
input_gradient_op = oplib.define(
    f"input_gradient(Tensor grad, {_WEIGHT}) -> Tensor",
    lambda grad, *weight: stages.input_gradient(grad, _decode(*weight)),
    lambda grad, *weight: grad.new_empty([*grad.shape[:-1], _decode(*weight).outputs]),
)
