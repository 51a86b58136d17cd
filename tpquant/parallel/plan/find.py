"""The steps that find styles for the layers that have none, from how the data flows between them."""

import dataclasses
from collections import defaultdict

import torch
from torch import nn

from tpquant.nn import modules
from tpquant.parallel.plan.common import GATHERED_COLWISE, WHOLE_ROWWISE
from tpquant.parallel.plan.trace.graph import Graph, has_computed_weights
from tpquant.parallel.plan.trace.needs import is_depthwise
from tpquant.parallel.plan.trace.pairs import Pair
from tpquant.parallel.plan.values import Plan
from tpquant.parallel.styles.attention import MultiheadAttention, is_stock_attention
from tpquant.parallel.styles.layers import Colwise, LayerStyle, Rowwise

# A layer that has no partner costs a collective of its own, so only as many are split as it takes to reach this.
_ENOUGH = 0.95
_LARGE_EMBEDDING = 0.05  # of all weights


def find_pairs(plan: Plan) -> Plan:
    """Adds a colwise style for the layers that feed only one other, and a rowwise style for that one."""
    if plan.graph is None or not plan.request.finds:
        return plan
    finder = _Finder(plan.graph, plan)
    finder.drop_what_cannot_be_split()
    with torch.device("cpu"):
        finder.add_pairs()
    return dataclasses.replace(plan, styles=finder.styles)


def find_single_layers(plan: Plan) -> Plan:
    """Adds styles for large layers that have no partner, and for large embeddings if the spec had no pairs."""
    if plan.graph is None or not plan.request.finds:
        return plan
    finder = _Finder(plan.graph, plan)
    finder.add_single_layers()
    if not plan.names_pairs:
        finder.add_embeddings()
    return dataclasses.replace(plan, styles=finder.styles)


class _Finder:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, self._modules, self._slots, self.styles = graph, plan.modules, plan.slots, dict(plan.styles)
        self._world_size = plan.request.world_size
        self._sharing = {slot.fqn: slots for slots in plan.slots if len(slots) > 1 for slot in slots}

    def drop_what_cannot_be_split(self) -> None:
        """Drops the entries of a model's own plan that are out of date."""
        for name, style in list(self.styles.items()):
            is_traced = self._graph.repeats.traced_name(name) == name  # a repeat will follow its template
            if is_traced and isinstance(style, LayerStyle) and not all(map(self._may_split, self._holders(name))):
                del self.styles[name]

    def add_pairs(self) -> None:
        styles, graph = self.styles, self._graph
        self._add_pairs_with_convolutions()
        candidates = []
        for consumer in graph.feeds:
            producers = [name for name in graph.private_producers(consumer) if self._is_free(name, alone=True)]
            if producers and (self._is_free(consumer, alone=True) or styles.get(consumer) == Rowwise()):
                candidates.append(graph.pair(producers, [consumer]))
        # A layer can have only one role, and the pairs within a module come before those across modules.
        for pair in sorted(candidates, key=lambda pair: -len(pair.block.split(".")) if pair.block else 0):
            (consumer,) = pair.consumers
            if any(name in styles for name in pair.producers) or styles.get(consumer, Rowwise()) != Rowwise():
                continue
            if consumer in styles or self._can_stay_split(pair):
                styles |= dict.fromkeys(pair.producers, Colwise()) | {consumer: Rowwise()}
        for name, module in self._modules.items():
            if is_stock_attention(module) and not any(map(has_computed_weights, module.modules())):
                styles.setdefault(name, MultiheadAttention())

    def _add_pairs_with_convolutions(self) -> None:
        """Adds those first, since they keep a state for each head. transformers' plans gather all of their layers."""
        graph = self._graph
        for consumer in graph.feeds if any(map(is_depthwise, graph.tape.ops)) else ():
            producers = graph.private_producers(consumer)
            layers = [*producers, consumer]
            is_open = all(self.styles.get(name) in (None, GATHERED_COLWISE) for name in layers)
            if is_open and producers and all(self._can_take_a_style(name, alone=True) for name in layers):
                pair = graph.pair(producers, [consumer], self._world_size)
                if pair.convolves and self._can_stay_split(pair):
                    self.styles |= dict.fromkeys(producers, Colwise()) | {consumer: Rowwise()}

    def _can_stay_split(self, pair: Pair) -> bool:
        return not any(name in self._graph.feeds for name in pair.others) and pair.shape.head < pair.shape.width

    def add_single_layers(self) -> None:
        sizes, kinds, left = self._sizes(), defaultdict[str, list[str]](list), 0
        for name, size in sizes.items():
            if not self._is_split(name):
                left += size
                kinds[modules.kind_of(name)] += [name] if self._is_free(name) else []
        for names in sorted(kinds.values(), key=lambda names: -sum(sizes[name] for name in names)):
            for name in names if left > (1 - _ENOUGH) * sum(sizes.values()) else ():
                if not self._is_split(name):
                    self.styles[name] = WHOLE_ROWWISE if self._has_tied_bias(name) else GATHERED_COLWISE
                left -= sizes[name]

    def add_embeddings(self) -> None:
        total = sum(slot.get().numel() for slot, *_ in self._slots)
        for name, module in self._modules.items():
            is_large = isinstance(module, nn.Embedding) and module.weight.numel() > _LARGE_EMBEDDING * total
            # Splitting its rows would also split the bias of a head that is tied to it.
            can_split = is_large and not any(map(self._has_tied_bias, self._holders(name)))
            if can_split and not self._is_split(name) and self._is_free(name):
                self.styles[name] = Rowwise()

    def _has_tied_bias(self, name: str) -> bool:
        return len(self._sharing.get(modules.join(name, "bias"), ())) > 1

    def _sizes(self) -> dict[str, int]:
        """Returns the size of each module that does a matmul."""
        sizes: dict[str, int] = {}
        for name, module in self._modules.items():
            if (traced := self._graph.repeats.traced_name(name)) != name:
                sizes |= {name: sizes[traced]} if traced in sizes else {}
            elif modules.is_linear(module) or modules.is_experts(module) or is_stock_attention(module):
                sizes[name] = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        return {name: size for name, size in sizes.items() if not modules.is_adapter_part(name)}

    def _is_split(self, name: str) -> bool:
        styles = self.styles
        is_part = isinstance(styles.get(modules.parent_of(name)), MultiheadAttention)
        return is_part or any(holder in styles for holder in self._holders(name))

    def _is_free(self, name: str, alone: bool = False) -> bool:
        return name not in self.styles and self._can_take_a_style(name, alone)

    def _can_take_a_style(self, name: str, alone: bool) -> bool:
        """`alone` rules out a layer that shares a parameter."""
        holders, bias = self._holders(name), self._sharing.get(modules.join(name, "bias"), ())
        if self._graph.is_router(name) or (alone and max(len(holders), len(bias)) > 1):
            return False
        return self._graph.can_split(name) and all(map(self._may_split, holders))

    def _may_split(self, name: str) -> bool:
        module = self._modules[name]
        is_layer = modules.is_layer(module) and not has_computed_weights(module)
        return is_layer and (self._graph.can_split(name) or not self._graph.has_seen(name))

    def _holders(self, name: str) -> list[str]:
        """Returns the modules that have this one's weight."""
        return [modules.parent_of(slot.fqn) for slot in self._sharing.get(modules.join(name, "weight"), ())] or [name]
