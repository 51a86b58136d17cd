"""A pair is layers that feed others through a width that might be split: the producers, and the consumers."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant.nn import modules
from tpquant.parallel.plan.trace.needs import UNNEEDED, Needs, is_depthwise
from tpquant.parallel.plan.trace.tape import Op, Tape, View
from tpquant.sharding.layout import Layout, Range, Ranges

_MOST_RANGES = 64  # on a rank. A width that takes more is too finely interleaved to be worth splitting.


class Shape:
    """What all pairs with the same ops have in common, such as the attention of every layer. It is worked out once.

    Attributes:
        head: How many of the consumers' inputs belong together. In an MLP, one.
        group: How many of them share what the producers give, such as a KV head. A multiple of `head`.
    """

    def __init__(self, ops: list[Op], wanted: list[View], produced: list[tuple[View, ...]]) -> None:
        self.needs = Needs(ops, wanted)
        self.width = self.needs.width
        first, last = torch.cat([self.along(views, -1) for views in produced], 1)
        first, last = first[first < UNNEEDED], -last[first < UNNEEDED]
        lengths = last - first + 1
        aligned = lengths[(lengths > 1) & (first % lengths == 0) & (self.width % lengths == 0)]
        smallest = int(aligned.min()) if len(aligned) else 1
        units = (unit for unit in range(smallest, self.width + 1, smallest) if self.width % unit == 0)
        self.group = next(unit for unit in units if (first // unit == last // unit).all())
        self.head = smallest if smallest > 1 else self.group
        self._layouts: dict[Any, Layout | None] = {}
        self._varying_dims: dict[View, int | None] = {}

    def layout(self, views: tuple[View, ...], dim: int, shares: tuple[Range, ...], repeats: bool) -> Layout | None:
        """Returns the indices that each share of the inputs needs. With `repeats`, of the shortest period."""
        key = views, dim, shares, repeats
        if key not in self._layouts:
            self._layouts[key] = self._layout(*key)
        return self._layouts[key]

    def varying_dim(self, view: View) -> int | None:
        """Returns the dim along which other elements go to other inputs, as with a slope for each head."""
        if view not in self._varying_dims:
            self._varying_dims[view] = self._varying_dim(view)
        return self._varying_dims[view]

    def along(self, views: Iterable[View], dim: int) -> Tensor:
        """Returns the need of each index of one dim, as `[2, size]`."""
        needs = [self.needs.of(view).movedim(dim % len(view.shape) + 1, 1) for view in views]
        return torch.cat([need.reshape(2, need.shape[1], -1) for need in needs], 2).amin(2)

    def _varying_dim(self, view: View) -> int | None:
        if not all(view.shape) or not any(view.stride):
            return None
        need = self.needs.of(view)
        for dim, size in enumerate(view.shape):
            first = need[0].movedim(dim, 0).reshape(size, -1).amin(1)
            if len(first[first < UNNEEDED].unique()) > 1:
                return dim
        return None

    def _layout(self, views: tuple[View, ...], dim: int, shares: tuple[Range, ...], repeats: bool) -> Layout | None:
        need = self.along(views, dim)
        size = need.shape[1]
        if repeats:
            periods = (period for period in range(1, size + 1) if size % period == 0)
            size = next(period for period in periods if torch.equal(need, need[:, :period].repeat(1, size // period)))
        first, last = need[0, :size], -need[1, :size]
        # Which heads of a group need a shared element may depend on the input's size, so all of them get it.
        is_shared = (first < UNNEEDED) & (first // self.head != last // self.head)
        first = torch.where(is_shared, first // self.group * self.group, first)
        last = torch.where(is_shared, (last // self.group + 1) * self.group - 1, last)
        ranges = tuple(
            _runs((first < stop) & (last >= start) & (stop > start) | (first == UNNEEDED)) for start, stop in shares
        )
        return Layout(dim, size, ranges) if max(map(len, ranges)) <= _MOST_RANGES else None


class Pair:
    """Producers and consumers, with the ops between them.

    Attributes:
        block: The innermost module whose call holds all of it.
        others: What else the consumers' inputs are computed from: parameters, inputs, and other layers.
        gatherer: A module that makes the consumer's input, and is given the whole width. The pair ends before it.
    """

    def __init__(
        self,
        tape: Tape,
        producers: Sequence[str],
        consumers: Sequence[str],
        shapes: dict[Any, Shape],
        gatherer: str | None = None,
    ) -> None:
        self.tape, self.producers, self.consumers, self._shapes = tape, tuple(producers), tuple(consumers), shapes
        self.block = modules.common_ancestor(map(modules.parent_of, (*producers, *consumers)))
        while self.block and self.block not in tape.arguments:
            self.block = modules.parent_of(self.block)
        self._wanted = [call.input for name in consumers for call in tape.layer_calls[name]]
        self.gatherer = gatherer
        if gatherer:
            self._wanted = [argument.view for call in tape.leaf_calls[gatherer] for argument in call]
        sources = functools.reduce(int.__or__, (tape.sources[view.storage] for view in self._wanted), 0)
        self.others = tape.names_in(sources & ~tape.mask_of(producers))
        self._numbers: dict[int, int] = {}

    @functools.cached_property
    def ops(self) -> list[Op]:
        storages, places = [view.storage for view in self._wanted], set[int]()
        seen = set(storages)
        for storage in storages:
            for place in set(self.tape.writers.get(storage, ())) - places:
                places.add(place)
                storages += (new := {view.storage for view in self.tape.ops[place].inputs} - seen)
                seen |= new
        return [self.tape.ops[place] for place in sorted(places)]

    @functools.cached_property
    def convolves(self) -> bool:
        """Whether the split width passes through a depthwise convolution."""
        produced = self.tape.mask_of(self.producers)
        return any(is_depthwise(op) and self.tape.sources[op.inputs[0].storage] & produced for op in self.ops)

    @property
    def attends(self) -> bool:
        return any("softmax" in op.name or "attention" in op.name for op in self.ops)

    @property
    def last_module(self) -> str | None:
        """The module that does nothing but make the one consumer's input from tensors of that width, if any does."""
        tape = self.tape
        writers = {tape.ops[place].module for view in self._wanted for place in tape.writers.get(view.storage, ())}
        name = writers.pop() if len(writers) == len(self.consumers) == 1 else ""
        calls = tape.leaf_calls.get(name, [])
        widths = [call[0].view.shape[-1] if call else None for call in calls]
        is_inside = bool(name) and modules.is_within(name, self.block)
        return name if is_inside and widths == [view.shape[-1] for view in self._wanted] else None

    @property
    def modules_between(self) -> list[str]:
        """The modules whose code sees the split width."""
        produced = self.tape.mask_of(self.producers)
        computing = (op.module for op in self.ops if self.tape.sources[op.outputs[0].storage] & produced)
        return list(dict.fromkeys([*map(caller_of, self.producers), *computing, *map(caller_of, self.consumers)]))

    @functools.cached_property
    def shape(self) -> Shape:
        ops, wanted = [self._renumbered(op) for op in self.ops], self._renumbered(self._wanted)
        produced = [self._outputs_of(name) for name in self.producers]
        key = repr([(op.func, op.arguments, op.outputs, [x.tolist() for x in op.indices.values()]) for op in ops])
        key += repr((wanted, produced))
        if key not in self._shapes:
            self._shapes[key] = Shape(ops, wanted, produced)
        return self._shapes[key]

    def producer_layout(self, name: str, shares: Sequence[Range]) -> Layout | None:
        return self.shape.layout(self._outputs_of(name), -1, tuple(shares), False)

    def term_layout(self, view: View, shares: Sequence[Range], repeats: bool = False) -> Layout | None:
        """Returns the layout of a parameter or argument that has a part for each head. Heads may repeat in a batch."""
        shape = self.shape
        if view.storage not in self._numbers or (dim := shape.varying_dim(self._renumbered(view))) is None:
            return None
        return shape.layout((self._renumbered(view),), dim, tuple(shares), repeats)

    def _outputs_of(self, producer: str) -> tuple[View, ...]:
        return tuple(self._renumbered(call.output) for call in self.tape.layer_calls[producer])

    def _renumbered(self, value: Any) -> Any:
        """Returns the value with storages counted from the pair's start, so that equal pairs look equal."""
        if isinstance(value, View):
            return value._replace(storage=self._numbers.setdefault(value.storage, len(self._numbers)))
        if isinstance(value, Op):
            inputs, outputs = self._renumbered(value.inputs), self._renumbered(value.outputs)
            arguments = {key: self._renumbered(item) for key, item in value.arguments.items()}
            indices = {self._renumbered(view): x for view, x in value.indices.items()}
            return Op(value.func, arguments, inputs, outputs, value.module, indices)
        return [self._renumbered(item) for item in value] if isinstance(value, list) else value


def caller_of(layer: str) -> str:
    return modules.parent_of(layer.removesuffix(".base_layer"))


def _runs(is_held: Tensor) -> Ranges:
    edges = torch.nn.functional.pad(is_held.int(), (1, 1)).diff().nonzero().flatten().tolist()
    return tuple(zip(edges[::2], edges[1::2])) or ((len(is_held), len(is_held)),)
