"""Has Inductor merge the layers of a graph that read one input, so that a GPU quantizes that input once."""

import functools
import operator
from typing import Any

from torch import Tensor, fx

from tpquant._support import oplib, patches
from tpquant.formats.nibbles import decode_packing
from tpquant.kernels import cuda
from tpquant.kernels.cuda import shared_inputs
from tpquant.kernels.interface import LinearSpec, Weight
from tpquant.linear import stages
from tpquant.linear.context import NO_TP

_SPEC_FIELDS = len(LinearSpec._fields)
_NUMBERS = _SPEC_FIELDS + 6  # and a matrix's packing, whose first number is never 0


def merge_if_it_gains(linear_op: Any, x: Tensor, weight: Weight) -> None:
    """Registers the pass if this layer could gain from it. That imports Inductor, which takes seconds."""
    if _gains(x, weight):
        _merge_from_now_on(linear_op)


def _gains(x: Tensor, weight: Weight) -> bool:
    return bool(weight.spec.activations) and weight.ends is None and cuda.backend_for(x, weight) is not None


@functools.cache
def _merge_from_now_on(linear_op: Any) -> None:
    patches.rewrite_in_inductor(linear_op, _merge_layers)


def _weight_of(layer: Any) -> Weight:
    _, codes, scale, spec, ends, extra, packing, _ = fx.map_arg(layer.args, lambda node: node.meta["val"])
    return Weight(codes, scale, LinearSpec(*spec), ends, extra, decode_packing(packing))


def _merge_layers(layer: fx.Node) -> None:
    """Replaces this layer, and the others that read its input, with one op that shares that input."""
    x: Any = layer.args[0]
    layers: list[Any] = [node for node in x.users if node.target is layer.target and node.args[0] is x]
    first, graph = min(layers), layer.graph
    # The merged call takes the first one's place, so its operands must be ready there.
    ready = [node for node in sorted(layers) if all(operand < first for operand in node.all_input_nodes)]
    nodes = [node for node in ready if _gains(x.meta["val"], _weight_of(node))]
    if len(nodes) < 2:
        return
    _, codes, scales, specs, _, extras, packings, biases = map(list, zip(*(node.args for node in nodes)))
    # A list of lists cannot be an op's argument, so each weight's numbers are padded to one length.
    padded = [
        [*spec, *packing, *[0] * (_NUMBERS - _SPEC_FIELDS - len(packing))] for spec, packing in zip(specs, packings)
    ]
    with graph.inserting_before(first):
        merged = graph.call_function(_op, (x, codes, scales, extras, biases, [n for row in padded for n in row]))
        merged.meta["val"] = [node.meta["val"] for node in nodes]
        for index, node in enumerate(nodes):
            out = graph.call_function(operator.getitem, (merged, index))
            out.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(out)
    for node in nodes:
        graph.erase_node(node)


def _weights(codes: list[Tensor], scales: list[Tensor], extras: list[Any], numbers: list[int]) -> list[Weight]:
    weights = []
    for index, (layer_codes, scale, extra) in enumerate(zip(codes, scales, extras)):
        row = numbers[index * _NUMBERS : (index + 1) * _NUMBERS]
        packing = decode_packing(row[_SPEC_FIELDS:]) if row[_SPEC_FIELDS] else None
        weights.append(Weight(layer_codes, scale, LinearSpec(*row[:_SPEC_FIELDS]), None, extra, packing))
    return weights


def _run(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], extras: list[Any], biases: list[Any], numbers: list[int]
) -> list[Tensor]:
    weights = _weights(codes, scales, extras, numbers)
    shared_inputs.start_sharing([x])
    try:
        return [stages.run(x, weight, bias, NO_TP) for weight, bias in zip(weights, biases)]
    finally:
        shared_inputs.stop_sharing()


def _fake(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], extras: list[Any], biases: list[Any], numbers: list[int]
) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.outputs)) for weight in _weights(codes, scales, extras, numbers)]


_OPERANDS = "Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] extras, Tensor?[] biases, int[] numbers"
_op = oplib.define(f"merged_linears({_OPERANDS}) -> Tensor[]", _run, _fake)
