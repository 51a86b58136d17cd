"""Finds the layers of a model that need no trace, since they repeat an earlier one: their template.

A repeat has its template's classes, attributes, buffers, shapes and styles, and neighbours like its template's. That is
all that can be seen before the model runs. `replay` and `watch` check the rest as it does.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.nn import dispatch, modules
from tpquant.nn.state import state_of
from tpquant.parallel.plan.trace.snapshots import CONSTANTS, attributes_of

_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_DEEPEST = 5


class LayersDiffer(BaseException):
    """Says that a template does not stand for its repeats after all, so that every layer must be traced.

    It is raised inside the model's code. As a `BaseException` it gets past that code's handlers, and the dry runs'.
    """


@dataclass(frozen=True)
class Repeats:
    templates: dict[str, str] = field(default_factory=dict)  # by repeat
    # By template: the attributes in it that count up from layer to layer, such as `layer_idx`.
    index_attributes: dict[str, set[str]] = field(default_factory=dict)
    skipped_ids: set[int] = field(default_factory=set)  # of the modules and parameters inside the repeats

    @functools.cached_property
    def by_template(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for layer, template in self.templates.items():
            found[template].append(layer)
        return dict(found)

    def template_around(self, name: str) -> str | None:
        return _enclosing(name, self.by_template)

    def layers_like(self, name: str) -> list[str]:
        """Returns the repeats of the template that holds this name, if one does."""
        template = self.template_around(name)
        return [] if template is None else self.by_template[template]

    def moved(self, name: str, layer: str) -> str:
        """Returns the name in this repeat for a name in its template. Any other name stays."""
        template = self.templates[layer]
        return layer + name[len(template) :] if modules.is_within(name, template) else name

    def traced_name(self, name: str) -> str:
        """Returns the name in the template for a name in a repeat. Any other name stays."""
        layer = _enclosing(name, self.templates)
        return name if layer is None else self.templates[layer] + name[len(layer) :]


def find_repeats(model: nn.Module, styles: Mapping[str, Any]) -> Repeats:
    """`styles` has what the plan says so far, by the name of a module or a parameter."""
    finder = _Finder(model, styles)
    finder.search("", model)
    return finder.repeats


def _enclosing(name: str, layers: Mapping[str, Any]) -> str | None:
    while layers and name:
        if name in layers:
            return name
        name = modules.parent_of(name)
    return None


class _Layer(NamedTuple):
    name: str
    module: nn.Module
    description: dict[tuple[str, str], Any]  # by the relative name of a module in it, and an attribute
    inner_ids: list[int]


class _Finder:
    def __init__(self, model: nn.Module, styles: Mapping[str, Any]) -> None:
        self.repeats, self._styles = Repeats(), styles
        self._distinct_styles: list[Any] = []
        self._style_numbers: dict[int, int] = {}  # by id
        everywhere = [module for _, module in model.named_modules(remove_duplicate=False)]
        self._uses = Counter(map(id, everywhere))
        self._uses.update(id(x) for module in everywhere for x in torch_private.own_parameters(module).values())

    def search(self, name: str, module: nn.Module) -> None:
        if isinstance(module, _STACKS):
            inner = self._search_stack([self._described(*member) for member in _members(name, module)])
        else:
            inner = [(modules.join(name, key), child) for key, child in module.named_children()]
        for inner_name, child in inner:
            if self._uses[id(child)] == 1:
                self.search(inner_name, child)

    def _search_stack(self, layers: list[_Layer]) -> list[tuple[str, nn.Module]]:
        """Notes the repeats among these. Returns the layers that are like no other, which may hold stacks."""
        indices, numbers = _index_attributes(layers), dict[Any, int]()
        descriptions = (tuple(item for item in layer.description.items() if item[0] not in indices) for layer in layers)
        kinds = [numbers.setdefault(description, len(numbers)) for description in descriptions]
        # The last of a kind is traced too, since a KV cache may be asked about that one.
        last, counts = {kind: place for place, kind in enumerate(kinds)}, Counter(kinds)
        first: dict[Any, _Layer] = {}
        are_blocks = {kind: _is_block(layers[place].module) for kind, place in last.items()}
        for place, context in enumerate(zip([None, *kinds], kinds, [*kinds[1:], None])):
            layer = layers[place]
            template = first.setdefault(context, layer)
            if template is not layer and place != last[kinds[place]] and are_blocks[kinds[place]]:
                self.repeats.templates[layer.name] = template.name
                self.repeats.index_attributes[template.name] = {attribute for _, attribute in indices}
                self.repeats.skipped_ids.update(layer.inner_ids)
        return [(layer.name, layer.module) for layer, kind in zip(layers, kinds) if counts[kind] == 1]

    def _described(self, name: str, layer: nn.Module) -> _Layer:
        description: dict[tuple[str, str], Any] = {}
        inner_ids = []
        for inner, module in layer.named_modules(remove_duplicate=False):
            fqn, is_shared = modules.join(name, inner), self._uses[id(module)] > 1
            address = id(module) if is_shared or _is_patched(module) else None
            description[inner, ""] = type(module), self._style_number(fqn), address
            inner_ids += [id(module)] if inner and not is_shared else []
            for key, value in attributes_of(module).items():
                description[inner, key] = value if type(value) is int else _fingerprint(value)
            for key, parameter in torch_private.own_parameters(module).items():
                if parameter is not None:
                    description[inner, key] = self._described_parameter(modules.join(fqn, key), parameter)
                    inner_ids.append(id(parameter))
        return _Layer(name, layer, description, inner_ids)

    def _described_parameter(self, name: str, parameter: Tensor) -> Any:
        if self._uses[id(parameter)] > 1:
            return name  # a layer that shares a weight is like no other
        # A dry run never sees the values of a float parameter.
        seen = parameter.shape if parameter.is_floating_point() else _Values(parameter)
        tags = {key: value for key, value in vars(parameter).items() if isinstance(value, CONSTANTS)}
        return self._style_number(name), isinstance(parameter, DTensor), seen, repr(tags)

    def _style_number(self, name: str) -> int | None:
        """Returns a number that is the same for equal styles, which need not be hashable."""
        if (style := self._styles.get(name)) is None:
            return None
        if id(style) not in self._style_numbers:
            if style not in self._distinct_styles:
                self._distinct_styles.append(style)
            self._style_numbers[id(style)] = self._distinct_styles.index(style)
        return self._style_numbers[id(style)]


def _members(name: str, stack: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules of a stack, and of the lists in it, which cannot be called themselves."""
    for key, child in stack.named_children():
        if isinstance(child, _STACKS) and type(child).forward is nn.Module.forward:
            yield from _members(modules.join(name, key), child)
        else:
            yield modules.join(name, key), child


def _is_patched(module: nn.Module) -> bool:
    """Whether it has a hook, a `forward` or a style of its own, any of which may tell one layer from another."""
    is_wrapped = "forward" in vars(module) and (dispatch.patched_forward(module) or state_of(module).site)
    return torch_private.has_hooks(module) or bool(is_wrapped)


def _is_block(module: nn.Module) -> bool:
    return not modules.is_linear(module) and any(map(modules.is_linear, module.modules()))


def _index_attributes(layers: list[_Layer]) -> set[tuple[str, str]]:
    """Returns the integer attributes that are a layer's place in its stack, plus some constant."""
    offsets = defaultdict(list)
    for place, layer in enumerate(layers):
        for key, value in layer.description.items():
            if type(value) is int:
                offsets[key].append(value - place)
    return {key for key, found in offsets.items() if len(found) > 1 and len(set(found)) == 1}


def _fingerprint(value: Any, depth: int = _DEEPEST) -> Any:
    """Returns what is equal for two attributes only if code cannot tell them apart. An object goes by its address."""
    if isinstance(value, CONSTANTS):
        return type(value), repr(value)
    if isinstance(value, Tensor):
        return _Values(value)
    if depth and type(value) in (list, tuple, set, frozenset, dict, torch.Size):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *(_fingerprint(item, depth - 1) for item in items)
    if depth and type(value) is functools.partial:
        return functools.partial, _fingerprint((value.func, value.args, value.keywords), depth - 1)
    if type(value) is FunctionType and not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
        # A lambda is made anew for each layer.
        return FunctionType, id(value.__code__), id(value.__globals__), _fingerprint(vars(value), 1)
    if isinstance(value, nn.Module) and _is_mere_function(value):
        return type(value)  # the `kernels` library gives each attention such modules, in a dict
    return object, id(value)


def _is_mere_function(module: nn.Module) -> bool:
    has_state = any((attributes_of(module), [*module.children()], [*module.parameters()]))
    return not (has_state or torch_private.has_hooks(module) or "forward" in vars(module))


class _Values:
    """A tensor that compares by its values, since a buffer may hold indices or a mask."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.kind = tensor, (type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.layout)

    def __hash__(self) -> int:
        return hash(self.kind)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Values) or self.kind != other.kind:
            return False
        x = self.tensor
        is_comparable = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
        return x is other.tensor or (is_comparable and (x.is_meta or torch.equal(x, other.tensor)))
