"""A tensor that stands for a stored one, and records what is done to it instead of reading it.

transformers renames, splits, fuses and transposes weights as it loads them. Given these, it leaves each parameter as a
description from which a rank can read its own slice.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Stored

aten = torch.ops.aten


class LazyTensor(Tensor):
    stored: Stored
    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type, stored: Stored, dtype: torch.dtype) -> "LazyTensor":
        lazy = torch_private.make_wrapper_subclass(cls, stored.shape, dtype)
        lazy.stored = stored
        return lazy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({self.stored})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _RECORDERS[func](*args, **kwargs) if func in _RECORDERS else func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.overloadpacket.__name__.endswith("_like"):  # a model's initialization, which needs no values
            return func(torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        if torch_private.writes_to_first_argument(func) and isinstance(args[0], LazyTensor):
            raise NotImplementedError(f"this model changes {args[0].stored} in place as it loads, with {func}")
        # Arithmetic has no description, so it is done now, on whole tensors.
        args, kwargs = torch_private.map_tensors(LazyTensor, _read_whole, (args, kwargs))
        return func(*args, **kwargs)


def _read_whole(x: LazyTensor) -> Tensor:
    if views.quantization_of(x.stored):
        raise NotImplementedError(f"this model computes with {x.stored} as it loads, which needs a float checkpoint")
    return x.stored.read(views.everything(x.stored)).to(x.dtype).contiguous()


def _same(x: LazyTensor, dtype: torch.dtype | None = None, **placement: Any) -> LazyTensor:
    return LazyTensor(x.stored, dtype or x.dtype)


def _permute(x: LazyTensor, dims: Sequence[int]) -> LazyTensor:
    return LazyTensor(views.Permuted([x.stored], [dim % x.ndim for dim in dims]), x.dtype)


def _transpose(x: LazyTensor, one: int = 0, other: int = -1) -> LazyTensor:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return _permute(x, order)


def _reshaping(op: Any) -> Callable[..., LazyTensor]:
    def record(x: LazyTensor, *arguments: Any) -> LazyTensor:
        shape = op(torch.empty(x.shape, device="meta"), *arguments).shape
        return LazyTensor(views.Reshaped([x.stored], tuple(shape)), x.dtype)

    return record


def _slice(x: LazyTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    if step != 1:
        return NotImplemented
    kept = range(x.shape[dim])[start:stop]
    return LazyTensor(views.Sliced([x.stored], dim % x.ndim, kept.start, len(kept)), x.dtype)


def _split(x: LazyTensor, sizes: int | Sequence[int], dim: int = 0) -> list[LazyTensor]:
    pieces = torch.empty(x.shape, device="meta").split(sizes, dim)
    edges = [0, *itertools.accumulate(piece.shape[dim] for piece in pieces)]
    return [_slice(x, dim, start, stop) for start, stop in itertools.pairwise(edges)]


def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(x, LazyTensor) for x in tensors):
        return NotImplemented
    return LazyTensor(views.Joined([x.stored for x in tensors], dim % tensors[0].ndim), tensors[0].dtype)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


def _equal(one: Tensor, other: Tensor) -> Any:
    if not (isinstance(one, LazyTensor) and isinstance(other, LazyTensor)):
        return NotImplemented
    return views.have_equal_values(one.stored, other.stored)


_RESHAPING = [aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim]
_RECORDERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default], _same),
    **{op: _reshaping(op) for op in _RESHAPING},
    **dict.fromkeys([aten.transpose.int, aten.t.default], _transpose),
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _split),
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.equal.default: _equal,
}
