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

from tpquant._support import oplib, patches, torch_private
from tpquant.kernels.cpu import replay
from tpquant.tensor.linear.ops import linear_op

aten = torch.ops.aten


class CompiledStep:
    """Every rank builds one at the same time, since tracing and recording run the collectives.

    Each collective of the function must depend on the one before it, as those of a transformer do.
    """

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        module = torch_private.trace(function, *inputs)
        self.programs = [_replace(module, nodes) for nodes in _siblings(module.graph)]
        for node in list(module.graph.nodes):
            if node.op == "get_attr" and not node.users:
                module.graph.erase_node(node)
        # Built anew, the module holds only the constants that its graph still names.
        self._run = torch_private.compile_graph(fx.GraphModule(module, module.graph), list(inputs))

    def __call__(self, *inputs: Tensor) -> Tensor:
        with patches.without_dispatcher(replay.replay, replay.run):
            return self._run(*inputs).clone()  # it may lie in a program's buffer


def _live_arguments(node: fx.Node) -> tuple[fx.Node, ...]:
    """Those that change from call to call."""
    return tuple(arg for arg in node.args if isinstance(arg, fx.Node) and arg.op != "get_attr")


def _siblings(graph: fx.Graph) -> list[list[fx.Node]]:
    """Our ops in order, with the linear layers that read the same input together."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.target in oplib.IMPLEMENTATIONS:
            groups[_live_arguments(node) if node.target is linear_op else node].append(node)
    return list(groups.values())


def _replace(module: fx.GraphModule, nodes: list[fx.Node]) -> replay.Program:
    live, graph = _live_arguments(nodes[0]), module.graph
    examples = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in (node.meta["val"] for node in live)]
    program = replay.Program(_bound(module, nodes, live), examples)
    edges = [0, *itertools.accumulate(node.meta["val"].numel() for node in nodes)]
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


def _bound(module: fx.GraphModule, nodes: list[fx.Node], live: tuple[fx.Node, ...]) -> replay.Function:
    """The nodes as a function of their live arguments alone."""
    run, calls = oplib.IMPLEMENTATIONS[nodes[0].target], [node.args for node in nodes]
    constants = {
        arg: functools.reduce(getattr, str(arg.target).split("."), module)
        for node in nodes
        for arg in node.all_input_nodes
        if arg not in live
    }

    def function(*inputs: Tensor) -> list[Tensor]:
        values: dict[fx.Node, Any] = {**constants, **dict(zip(live, inputs))}
        return [run(*(values[arg] if isinstance(arg, fx.Node) else arg for arg in args)) for args in calls]

    return function
