"""Stands in for the repeated layers in a dry run. Each returns what its template did, given arguments of that kind.

The code around the layers still runs in full, so whatever it does for one index alone is traced.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.parallel.plan.trace.repeats import LayersDiffer, Repeats
from tpquant.parallel.plan.trace.snapshots import MODULE_INTERNALS, Contents, leaves, versions_of

_BLANK = vars(nn.Module().eval())
_TABLES = ("_modules", "_parameters", "_buffers")


class Swap(NamedTuple):
    """A tensor that a repeat is given, and the one that its template was."""

    new: Tensor
    old: Tensor
    is_stale: bool  # whether the old one has been written to since
    is_handed_on: bool  # whether the new one is just what the repeat before returned


class Replayed(NamedTuple):
    """One call of a repeat."""

    result: Any
    given: list[Tensor]
    changed: list[Swap]  # where the template got another tensor
    outputs: list[Tensor]  # without arguments that were handed back


class _Call(NamedTuple):
    arguments: Contents
    result: Any  # with a copy of each new tensor


class Replayer:
    def __init__(self, model: nn.Module, repeats: Repeats) -> None:
        self.repeats = repeats
        self.calls = Counter[str]()  # of each repeat, in the latest run
        self._originals = {name: model.get_submodule(name) for name in repeats.templates}
        # They keep their class and their plain attributes, which the code around them may ask for.
        self.stand_ins = {name: object.__new__(type(layer)) for name, layer in self._originals.items()}
        self._recorded: dict[str, list[_Call]] = defaultdict(list)  # by template
        self._entered: dict[str, Contents] = {}  # the arguments of each template that is running
        self._latest: dict[int, tuple[Tensor, int]] = {}  # by id: the last replay's outputs, with versions
        self._roots: list[str] = []  # the module that is being run, if any
        for name, layer in self._originals.items():
            state = vars(self.stand_ins[name])
            state.update(
                {key: value.copy() if isinstance(value, (dict, set)) else value for key, value in _BLANK.items()}
            )
            state.update({key: _Missing(name, vars(layer)[key].keys(), self._roots) for key in _TABLES})

    def known_copies(self) -> dict[int, Any]:
        """Returns a memo with which `deepcopy` puts the stand-ins in place."""
        return {id(layer): self.stand_ins[name] for name, layer in self._originals.items()}

    def copy_attributes(self, copy: nn.Module) -> None:
        """Gives each stand-in its template's attributes in this copy of the model, but its own index."""
        for template, layers in self.repeats.by_template.items():
            attributes = vars(copy.get_submodule(template))
            shared = {key: attributes[key] for key in attributes.keys() - MODULE_INTERNALS - {"forward"}}
            for name in layers:
                original = vars(self._originals[name])
                indices = {key: original[key] for key in self.repeats.index_attributes[template] & original.keys()}
                vars(self.stand_ins[name]).update(shared | indices)

    @contextlib.contextmanager
    def running(self, root: str) -> Iterator[None]:
        self.calls.clear()
        self._roots.append(root)
        try:
            yield
            for name, template in self.repeats.templates.items():
                if modules.is_within(name, root) and self.calls[name] != len(self._recorded[template]):
                    raise LayersDiffer(f"{name} is not called as often as {template}")
        finally:
            for held in (self._roots, self._recorded, self._entered, self._latest):
                held.clear()

    def entered(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Takes note of the call of any module but a repeat."""
        template = self.repeats.template_around(name)
        if template == name:
            self._entered[name] = Contents((args, kwargs))
        elif template and template not in self._entered and not modules.is_within(self._roots[0], template):
            raise LayersDiffer(f"{name} is called from outside {template}")

    def left(self, template: str, result: Any) -> tuple[Any, list[Tensor]]:
        """Records a template's call. Returns its result with a copy of each new tensor, and those copies."""
        arguments, tensors = self._entered.pop(template), torch_private.tensors_in(result)
        given = {id(x): x for x in arguments.tensors}
        with torch_private.without_modes():
            if versions_of(arguments.tensors) != arguments.versions:
                raise LayersDiffer(f"{template} writes to an argument")
            if len(tensors) != sum(isinstance(leaf, Tensor) for leaf in leaves(result)):
                raise LayersDiffer(f"{template} returns tensors in an object that cannot be rebuilt")
            storages = {x.untyped_storage() for x in arguments.tensors}
            if any(id(x) not in given and x.untyped_storage() in storages for x in tensors):
                raise LayersDiffer(f"{template} returns a view of an argument")
            self._recorded[template].append(_Call(arguments, _rebuilt(result, given)[0]))
        return _rebuilt(result, given)

    def replay(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replayed:
        template = self.repeats.templates[name]
        self.calls[name] += 1
        if self.calls[name] > len(self._recorded[template]):
            raise LayersDiffer(f"{name} is called before {template}, or more often")
        (old, recorded), new = self._recorded[template][self.calls[name] - 1], Contents((args, kwargs))
        if not new.is_like(old) or _described(new.tensors) != _described(old.tensors):
            raise LayersDiffer(f"{name} gets other arguments than {template}")
        changed = [
            Swap(x, before, is_stale=version != now, is_handed_on=self._latest.get(id(x), (None, -1))[1] == x_version)
            for x, x_version, before, version, now in zip(
                new.tensors, new.versions, old.tensors, old.versions, versions_of(old.tensors)
            )
            if x is not before or version != now
        ]
        result, outputs = _rebuilt(recorded, dict(zip(map(id, old.tensors), new.tensors)))
        self._latest = dict(zip(map(id, outputs), zip(outputs, versions_of(outputs))))
        return Replayed(result, new.tensors, changed, outputs)


def _rebuilt(result: Any, known: dict[int, Tensor]) -> tuple[Any, list[Tensor]]:
    """Returns the result with the known tensors swapped and the others copied, and those copies."""
    copies: dict[int, Tensor] = {}

    def swapped(x: Tensor) -> Tensor:
        if id(x) not in known and id(x) not in copies:
            copies[id(x)] = x.clone()
        return (known if id(x) in known else copies)[id(x)]

    rebuilt = swapped(result) if isinstance(result, Tensor) else torch_private.map_tensors(Tensor, swapped, result)
    return rebuilt, list(copies.values())


def _described(tensors: list[Tensor]) -> list[Any]:
    """Returns their shapes and types, and which of them are one tensor."""
    firsts: dict[int, int] = {}
    return [(firsts.setdefault(id(x), place), x.shape, x.dtype, x.layout) for place, x in enumerate(tensors)]


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: "_Missing", *key: str) -> Any:
        if self.roots and (key[0] in self.names if key else self.names):
            raise LayersDiffer(f"other code reaches into {self.layer}")
        return method(self, *key)

    return guarded


class _Missing(dict[str, Any]):
    """A stand-in's empty table of children, parameters or buffers. It raises if a run looks for an entry."""

    def __init__(self, layer: str, names: Collection[str], roots: list[str]) -> None:
        self.layer, self.names, self.roots = layer, names, roots

    __contains__, __getitem__ = _guarded(dict.__contains__), _guarded(dict.__getitem__)
    __iter__, __len__, get = _guarded(dict.__iter__), _guarded(dict.__len__), _guarded(dict.get)
    keys, values, items = _guarded(dict.keys), _guarded(dict.values), _guarded(dict.items)
