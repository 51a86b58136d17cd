"""Compiles a function of fixed shapes, such as one decode step, into one graph with the least cost a call.

The function is traced, our own ops become replays of recorded native calls, and Inductor fuses what is left
between them. Weights stay where they are, so later in-place updates show.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tpquant import _torch, oplib
from tpquant.kernels import replay
from tpquant.kernels.attention import attend
from tpquant.tensor.linear import linear_op
from tpquant.tensor.summed_linear import summed_linear_op

aten = torch.ops.aten
# How many of each op's first arguments change from call to call.
_LIVE_ARGUMENTS = {linear_op: 1, summed_linear_op: 1, attend: 4}


class CompiledStep:
    """Every rank builds one at the same time, since tracing and recording run the collectives."""

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        module = _torch.trace(function, *inputs)
        self.programs = [program for nodes in _siblings(module.graph) if (program := _replace(module, nodes))]
        for node in list(module.graph.nodes):
            if node.op == "get_attr" and not node.users:
                module.graph.erase_node(node)
        # Built anew, the module holds only the constants that its graph still names.
        self._run = _torch.compile_graph(fx.GraphModule(module, module.graph), list(inputs))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._run(*inputs)


def _siblings(graph: fx.Graph) -> list[list[fx.Node]]:
    """Our ops in order, with the linear layers that read the same input together."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.target in _LIVE_ARGUMENTS:
            constants = node.args[_LIVE_ARGUMENTS[node.target] :]
            if all(arg.op == "get_attr" for arg in constants if isinstance(arg, fx.Node)):
                groups[(linear_op, node.args[0]) if node.target is linear_op else node].append(node)
    return list(groups.values())


def _replace(module: fx.GraphModule, nodes: list[fx.Node]) -> replay.Program | None:
    count = _LIVE_ARGUMENTS[nodes[0].target]
    live: Any = nodes[0].args[:count]
    constants: Any = [
        fx.node.map_arg(node.args[count:], lambda arg: functools.reduce(getattr, str(arg.target).split("."), module))
        for node in nodes
    ]
    run = oplib.IMPLEMENTATIONS[nodes[0].target]
    examples = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in (node.meta["val"] for node in live)]
    program = replay.record(lambda *inputs: [run(*inputs, *rest) for rest in constants], examples)
    if program is None:
        return None
    graph, edges = module.graph, [0, *itertools.accumulate(node.meta["val"].numel() for node in nodes)]
    with graph.inserting_before(nodes[0]):
        flat = graph.call_function(replay.replay, (list(live), program.number, edges[-1]))
        for node, (start, stop) in zip(nodes, itertools.pairwise(edges)):
            part = graph.call_function(aten.slice.Tensor, (flat, 0, start, stop))
            result = graph.call_function(aten.view.default, (part, list(node.meta["val"].shape)))
            result.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(result)
    for node in nodes:
        graph.erase_node(node)
    return program
