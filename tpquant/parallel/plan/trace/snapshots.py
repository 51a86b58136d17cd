"""Summaries of Python values, to compare them.

A snapshot compares a run on one rank's shares with a run on the whole width. `Contents` compare two moments of one run.
"""

import enum
import functools
import itertools
import logging
import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.nn import state

_SAMPLED_ELEMENTS = 1 << 14
_MOST_ITEMS = 1024  # of one container, such as a tokenizer's vocabulary
_DEEPEST = 5
_TOLERANCE = 1e-6
_NOT_DATA = (nn.Module, type, types.ModuleType, logging.Logger)
CONSTANTS = (type(None), int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, torch.device)
MODULE_INTERNALS = frozenset(vars(nn.Module()))
_NOT_ATTRIBUTES = MODULE_INTERNALS | {"forward", state.ATTRIBUTE}


class Checksum(NamedTuple):
    shape: tuple[int, ...]
    total: float
    magnitude: float


Snapshot = list[Checksum | int | float]


class Contents:
    """All that a value is made of at one moment, with the type, the size and the keys of each container."""

    def __init__(self, value: Any) -> None:
        self.others: list[Any] = []  # with `Tensor` in the place of each
        self.tensors: list[Tensor] = []
        self._add([value], _DEEPEST + 1)
        self.versions = versions_of(self.tensors)

    def is_like(self, other: "Contents") -> bool:
        """Whether they are the same but for their tensors."""
        pairs = zip(self.others, other.others)
        return len(self.others) == len(other.others) and all(a is b or _are_equal_constants(a, b) for a, b in pairs)

    def is_same(self, other: "Contents") -> bool:
        are_same_tensors = all(map(operator.is_, self.tensors, other.tensors)) and self.versions == other.versions
        return are_same_tensors and self.is_like(other)

    def _add(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            kind = _kind_of(value)
            if kind is _Kind.TENSOR:
                self.tensors.append(value)
                self.others.append(Tensor)
            elif kind is _Kind.LEAF or not depth:
                self.others.append(value)
            else:
                items = _items(value)
                # The fields of a function, or of an object that has none, do not say all about it.
                is_opaque = kind is _Kind.OBJECT and (not items or callable(value))
                self.others += value if is_opaque else type(value), len(items)
                self._add(itertools.islice(value, _MOST_ITEMS) if kind is _Kind.MAPPING else (), depth - 1)
                self._add(itertools.islice(items, _MOST_ITEMS), depth - 1)


class _Kind(enum.Enum):
    TENSOR = enum.auto()
    LEAF = enum.auto()
    MAPPING = enum.auto()
    COLLECTION = enum.auto()
    OBJECT = enum.auto()


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Returns numbers that change when a tensor is written to."""
    with torch_private.without_torch_functions():
        return [torch_private.version_of(x) for x in tensors]


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Returns a module's buffers, and the attributes that neither torch nor tpquant has put there."""
    attributes = {name: value for name, value in vars(module).items() if name not in _NOT_ATTRIBUTES}
    return attributes | torch_private.own_buffers(module)


def leaves(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor | int | float]:
    """Yields the tensors and numbers in containers, objects and closures, but not in a KV cache, which is per rank."""
    if isinstance(value, Tensor | int | float):
        yield value
    elif depth and _kind_of(value) is not _Kind.LEAF:
        for item in itertools.islice(_items(value), _MOST_ITEMS):
            yield from leaves(item, depth - 1)


def snapshot(value: Any) -> Snapshot:
    with torch_private.without_modes():  # these ops are not the model's
        return [_checksum(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves(value)]


def are_alike(one: Snapshot, other: Snapshot) -> bool:
    return len(one) == len(other) and all(map(_is_alike, one, other))


def _kind_of(value: Any) -> _Kind:
    cls: Any = type(value)
    return _kind_of_class(cls)


@functools.lru_cache(256)
def _kind_of_class(cls: Any) -> _Kind:
    is_kv_cache = any(base.__module__.startswith("transformers.") and "Cache" in base.__name__ for base in cls.__mro__)
    if issubclass(cls, Tensor):
        return _Kind.TENSOR
    if is_kv_cache or issubclass(cls, (*CONSTANTS, *_NOT_DATA)):
        return _Kind.LEAF
    if issubclass(cls, Mapping):
        return _Kind.MAPPING
    return _Kind.COLLECTION if issubclass(cls, list | tuple | set | deque) else _Kind.OBJECT


def _are_equal_constants(one: Any, other: Any) -> bool:
    return type(one) is type(other) and isinstance(one, CONSTANTS) and one == other


def _items(value: Any) -> Any:
    kind = _kind_of(value)
    if kind is not _Kind.OBJECT:
        return value.values() if kind is _Kind.MAPPING else value
    if isinstance(value, types.FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    return getattr(value, "__dict__", {}).values()


def _checksum(x: Tensor) -> Checksum:
    if x.is_meta or x.layout is not torch.strided or isinstance(x, nn.Parameter):
        return Checksum(tuple(x.shape), 0, 0)
    flat = (x.abs() if x.is_complex() else x).flatten()
    sample = flat[:: len(flat) // _SAMPLED_ELEMENTS * 2 + 1].double().nan_to_num(0, 0, 0)
    weights = torch.linspace(1, 2, len(sample), dtype=torch.float64)  # so that the order counts
    return Checksum(tuple(x.shape), float(sample @ weights), float(sample.abs().sum()))


def _is_alike(one: Any, other: Any) -> bool:
    if not (isinstance(one, Checksum) and isinstance(other, Checksum)):
        return repr(one) == repr(other)  # which holds for NaN too
    error = max(abs(one.total - other.total), abs(one.magnitude - other.magnitude))
    return one.shape == other.shape and error <= _TOLERANCE * one.magnitude
