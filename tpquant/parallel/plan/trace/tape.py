"""Records a dry run's aten ops, and which layers and parameters each tensor was computed from.

Tensors are known by their storage, so views need no rules, and a write through one is seen through all the others.
"""

import functools
import gc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.parallel.plan.trace.calls import Call
from tpquant.parallel.plan.trace.dry_run import DryRun
from tpquant.parallel.plan.trace.repeats import LayersDiffer, Repeats
from tpquant.parallel.plan.trace.replay import Replayed
from tpquant.parallel.plan.trace.snapshots import Snapshot, leaves, snapshot
from tpquant.parallel.plan.trace.watch import Watch
from tpquant.parallel.styles.heads import argument_names

_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like", "rand_like", "randn_like", "new_empty_strided"}
_SHAPE_ONLY |= {"new_empty", "new_full", "new_ones", "new_zeros"}
_INDEXING = {"index", "index_select", "gather", "embedding"}
# They hand values to Python, or gradients to a hook, with no aten op.
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.register_hook}
_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.__len__}  # type: ignore[attr-defined]
_SAMPLED_ROWS = 16


class View(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Op(NamedTuple):
    func: Any
    arguments: dict[str, Any]  # by name, with a View for each tensor
    inputs: list[View]
    outputs: list[View]
    module: str
    indices: dict[View, Tensor]  # the values that an indexing op looked up

    @property
    def name(self) -> str:
        return self.func.overloadpacket.__name__.rstrip("_")


class LayerCall(NamedTuple):
    input: View
    output: View
    sample: Tensor  # some rows of the input


class Argument(NamedTuple):
    view: View
    sample: Tensor


class Untraceable(Exception):
    pass


def sample_of(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]) if x.numel() else x.new_empty(0, x.shape[-1])
    return rows[:: len(rows) // _SAMPLED_ROWS + 1].clone()


class Trial(DryRun):
    """A dry run that records nothing, to see whether a call could be taped."""

    def works(self, name: str, call: Call) -> bool:
        try:
            with _OpHook(self._check):
                self.run(name, call)
        except Exception:
            return False
        return True

    def traces_lines(self) -> bool:
        return False

    @staticmethod
    def _check(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        for x in _tensors([*args, *kwargs.values(), result]):
            x.untyped_storage()  # by which a tape knows it. A sparse tensor has none, and raises.


class Tape(DryRun):
    """A dry run that records its ops.

    A source is a layer, a parameter, an input, or an output of a template or a repeat. Sets of them are bit masks.
    """

    def __init__(self, model: nn.Module, repeats: Repeats) -> None:
        super().__init__(model, repeats)
        self.given_to_repeats = 0  # the sources of their arguments
        self.outputs: dict[tuple[str, int], int] = defaultdict(int)  # by template and place: an output's sources
        self._watch = Watch(self.model, self.replayer)
        self.lines.on_call = self._watch.called if repeats.templates else None
        self.ops: list[Op] = []
        self.writers: dict[int, list[int]] = defaultdict(list)  # of each storage, as places in `ops`
        self.layer_calls: dict[str, list[LayerCall]] = defaultdict(list)
        self.arguments: dict[str, list[dict[str, View]]] = defaultdict(list)  # of each call of a module
        self.leaf_calls: dict[str, list[list[Argument]]] = defaultdict(list)  # of norms and the like
        self.readers: dict[str, set[tuple[str, str]]] = defaultdict(set)  # of each parameter: modules and their ops
        self.sources: dict[int, int] = defaultdict(int)  # of each storage
        self.escaped = 0  # the sources of what was returned, kept anywhere, or read by Python
        self.measurers: dict[str, set[str]] = defaultdict(set)  # of each parameter: user modules that ask for its size
        self.observed: dict[tuple[Any, ...], Snapshot] = {}
        self.source_names: list[str] = []
        self.calls_made: list[tuple[str, Call]] = []
        self._bits: dict[str, int] = {}
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._next_number = itertools.count()
        self.parameters = {name: self.view_of(parameter) for name, parameter in self.model.named_parameters()}
        self._parameter_names = {view.storage: name for name, view in self.parameters.items()}
        self.sources.update({view.storage: self.bit_of(name) for name, view in self.parameters.items()})
        self._outermost_arguments: Any = None

    def record(self, name: str, call: Call) -> None:
        with _OpHook(self._add):
            result = self.run(name, call)
        self._watch.finished()
        self.calls_made.append((name, call))
        self.escaped |= self._sources_in(result)
        self.escaped |= self._sources_in(self._outermost_arguments) & self.mask_of(self.layer_calls)
        result = self._outermost_arguments = None
        if self._kept() & ~self.escaped:
            gc.collect()  # it may be only garbage that holds them
            self.escaped |= self._kept()

    def _sources_in(self, value: Any) -> int:
        return self._sources_of(leaf for leaf in leaves(value) if isinstance(leaf, Tensor))

    def _sources_of(self, tensors: Iterable[Tensor]) -> int:
        return functools.reduce(int.__or__, (self.sources[self._storage_of(x)] for x in tensors), 0)

    def _kept(self) -> int:
        """Returns the sources of all that outlives a call, be it in an attribute, a buffer, a list or a global."""
        alive = (number for number in self._numbers.values() if number not in self._parameter_names)
        return functools.reduce(int.__or__, (self.sources[number] for number in alive), 0)

    def observe(self, key: tuple[Any, ...], value: Any) -> None:
        self.observed[key] = snapshot(value)

    def traces_lines(self) -> bool:
        return super().traces_lines() or bool(self.repeats.templates)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            self.escaped |= self._sources_in(args[0])
        elif func in _SIZES and isinstance(args[0], nn.Parameter) and self.user_modules.intersection(self.running[-1:]):
            self.measurers[self._parameter_names.get(self.view_of(args[0]).storage, "")].add(self.running[-1])
        return super().__torch_function__(func, types, args, kwargs)

    def output_bit(self, layer: str, place: int) -> int:
        """Returns the source that marks an output of a template or a repeat."""
        return self.bit_of(f"output {place} of {layer}")

    def bit_of(self, source: str) -> int:
        if source not in self._bits:
            self._bits[source] = 1 << len(self.source_names)
            self.source_names.append(source)
        return self._bits[source]

    def mask_of(self, sources: Iterable[str]) -> int:
        return sum(map(self.bit_of, set(sources)))

    def names_in(self, mask: int) -> list[str]:
        return [self.source_names[place] for place, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]

    def view_of(self, x: Tensor) -> View:
        return View(self._storage_of(x), tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)

    def _storage_of(self, x: Tensor) -> int:
        storage = x.untyped_storage()
        if storage not in self._numbers:
            self._numbers[storage] = next(self._next_number)
        return self._numbers[storage]

    def layer(self, name: str, x: Tensor, outputs: int) -> Tensor:
        with torch_private.without_modes():
            out, sample = super().layer(name, x, outputs), sample_of(x)
        call = LayerCall(self.view_of(x), self.view_of(out), sample)
        self.layer_calls[name].append(call)
        self.sources[call.output.storage] = self.bit_of(name)
        return out

    def entered(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = dict(zip(argument_names(module), args)) | kwargs if any(module.children()) else {}
        views = {key: self.view_of(x) for key, x in named.items() if isinstance(x, Tensor)}
        self.arguments[name].append(views)
        if not any(module.children()) and not modules.is_layer(module):
            self._add_leaf_call(name, torch_private.tensors_in((args, kwargs)))
        if torch_private.has_backward_hooks(module):  # they see the gradients of its inputs and outputs
            self.escaped |= self._sources_in(args) | self.bit_of(name)
        if not self.running:
            self._outermost_arguments = args, kwargs
        for key, view in views.items() if not self.running else ():
            if view.dtype.is_floating_point:  # it may have a gradient
                self.sources[view.storage] |= self.bit_of(f"{modules.join(name, 'forward')}({key})")
        super().entered(name, module, args, kwargs)
        if name in self.repeats.by_template:
            self._watch.entered(name, (args, kwargs))

    def _add_leaf_call(self, name: str, tensors: list[Tensor]) -> None:
        with torch_private.without_modes():
            are_features = all(x.is_floating_point() and x.ndim > 1 and x.shape == tensors[0].shape for x in tensors)
            self.leaf_calls[name].append([Argument(self.view_of(x), sample_of(x)) for x in tensors if are_features])

    def template_returned(self, name: str, outputs: list[Tensor]) -> None:
        self._watch.left(name)
        for place, x in enumerate(outputs):
            storage = self._storage_of(x)
            self.outputs[name, place] |= self.sources[storage]
            self.sources[storage] |= self.output_bit(name, place)

    def replayed(self, name: str, call: Replayed) -> None:
        super().replayed(name, call)
        self._watch.replayed(name)
        template = self.repeats.templates[name]
        for new, old, is_stale, _ in call.changed:
            # Activations differ from layer to layer. A mask or an index, which has no sources, must not.
            are_activations = [bool(self._sources_of([x])) for x in (new, old)]
            is_equal = not any(are_activations) and not is_stale and torch.equal(new, old)
            if not (is_equal or all(are_activations)):
                raise LayersDiffer(f"{name} gets another mask or constant than {template}")
        given = self._sources_of(call.given)
        self.given_to_repeats |= given
        self.escaped |= given  # nothing records how they are used
        for place, x in enumerate(call.outputs):
            self.sources[self._storage_of(x)] = given | self.outputs[template, place] | self.output_bit(name, place)

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = func.overloadpacket.__name__
        if name in _SHAPE_ONLY or torch_private.is_view_op(func) or name == "_unsafe_view":
            return
        arguments = torch_private.named_arguments(func, args, kwargs)
        operands = _tensors(arguments.values())
        written = _tensors(arguments[key] for key in torch_private.written_arguments(func)) or _tensors([result])
        inputs, outputs = [*map(self.view_of, operands)], [*map(self.view_of, written)]
        module, sources = self.running[-1] if self.running else "", 0
        for view in inputs:
            sources |= self.sources[view.storage]
            if view.storage in self._parameter_names:
                self.readers[self._parameter_names[view.storage]].add((module, name))
        self.escaped |= 0 if outputs or result is None else sources
        if torch_private.has_shape_from_values(func, operands):
            self.escaped |= self._sources_in(operands[name == "index" :])
        for view in outputs:
            self.sources[view.storage] |= sources
            self.writers[view.storage].append(len(self.ops))
        indices = {view: x.clone() for view, x in zip(inputs[1:], operands[1:])} if name in _INDEXING else {}
        described = {key: self._described(value) for key, value in arguments.items()}
        self.ops.append(Op(func, described, inputs, outputs, module, indices))

    def _described(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        return self.view_of(value) if isinstance(value, Tensor) else value


class _OpHook(torch_private.TorchDispatchMode):
    """Calls `after(func, args, kwargs, result)` for each aten op."""

    def __init__(self, after: Callable[..., None]) -> None:
        super().__init__()
        self._after = after

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.is_collective(func) or func.namespace == "tpquant":
            raise Untraceable(f"it calls {func}")  # the other ranks may not be here
        result = func(*args, **(kwargs or {}))
        self._after(func, args, kwargs or {}, result)
        return result


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    groups = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [x for group in groups for x in group if isinstance(x, Tensor)]
