"""Small summaries of Python values, by which a run on one rank's shares is compared with a run on the whole width."""

import itertools
import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant._support import torch_private

_SAMPLED_ELEMENTS = 1 << 14
_MOST_ITEMS = 1024  # of one container, such as a tokenizer's vocabulary
_DEEPEST = 5
_TOLERANCE = 1e-6
_NOT_DATA = (nn.Module, type, types.ModuleType, logging.Logger)


class Checksum(NamedTuple):
    shape: tuple[int, ...]
    total: float
    magnitude: float


Snapshot = list[Checksum | int | float]


def leaves(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor | int | float]:
    """The tensors and numbers in containers, objects and closures. A transformers KV cache is meant to be per rank."""
    if isinstance(value, Tensor | int | float):
        yield value
    elif depth and not isinstance(value, _NOT_DATA) and not _is_kv_cache(value):
        for item in itertools.islice(_items(value), _MOST_ITEMS):
            yield from leaves(item, depth - 1)


def snapshot(value: Any) -> Snapshot:
    with torch_private.without_modes():  # these ops are not the model's
        return [_checksum(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves(value)]


def are_alike(one: Snapshot, other: Snapshot) -> bool:
    return len(one) == len(other) and all(map(_is_alike, one, other))


def _items(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, types.FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    return getattr(value, "__dict__", {}).values()


def _is_kv_cache(value: Any) -> bool:
    return any(cls.__module__.startswith("transformers.") and "Cache" in cls.__name__ for cls in type(value).__mro__)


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
