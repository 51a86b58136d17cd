"""Has linear layers and MLPs compute each distinct prefix of a batch once, and skip its padding.

A prompt's completions repeat it. In an invariant model those copies have the same bits in every layer, so one can stand
for all. It gets the sum of their gradients, which gives the weights the gradients that they would have had.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.origin import packages_of_hooks
from tpquant.invariant.fusion import fusible_modules
from tpquant.nn import modules

_WORTH_IT = 0.9  # of the tokens. With more of them left, picking rows costs what it saves.
_LIBRARIES = {"tpquant", "torch", "transformers", "peft", "accelerate", "trl"}


class _Rows(NamedTuple):
    distinct: Tensor  # their places among all the tokens
    source: Tensor  # `[batch, tokens]`, the distinct one that stands for each
    copies: Tensor  # the places of the others, but for padding


class SharedPrefixes:
    """Hooks on the layers of some language models, and the rows of the batch that these are running."""

    def __init__(self, *models: Any) -> None:
        self._models = models
        self._layers = [layer for model in models for layer in _layers_of(model)]
        self._rows: _Rows | None = None
        self._is_attached = self._awaits_backward = False
        self._picking: nn.Module | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Lasts for a step with its backward pass, in which activation checkpointing runs the layers again."""
        with contextlib.ExitStack() as hooks:
            # A hook of the user's may read any row, or its gradient, so it must see them all.
            for layer in () if any(map(_has_a_users_hook, self._models)) else self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._pick))
                hooks.enter_context(layer.register_forward_hook(self._spread, prepend=True))
            self._is_attached = True
            try:
                yield
            finally:
                self._rows, self._picking, self._is_attached, self._awaits_backward = None, None, False, False

    @contextlib.contextmanager
    def of(self, ids: Tensor, mask: Tensor) -> Iterator[None]:
        """Lasts for a forward pass on these tokens. If that has gradients, the rows stay for the rest of the step."""
        has_gradients = self._is_attached and torch.is_grad_enabled()
        if has_gradients and self._awaits_backward:
            raise RuntimeError("tpquant's GRPOTrainer scores one batch with gradients in a step; join the two batches")
        before, self._rows = self._rows, _distinct_rows(ids, mask) if self._is_attached else None
        yield
        if has_gradients:
            self._awaits_backward = True
        else:
            self._rows = before

    def _pick(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        if self._rows is None or len(args) != 1 or args[0].shape[:-1] != self._rows.source.shape:
            return None
        self._picking = layer
        return _Pick.apply(args[0], self._rows)

    def _spread(self, layer: nn.Module, args: tuple[Any, ...], out: Tensor) -> Tensor | None:
        if self._rows is None or self._picking is not layer:
            return None
        self._picking = None
        return _Spread.apply(out, self._rows)


class _Pick(torch.autograd.Function):
    """From `[batch, tokens, width]` to `[1, distinct, width]`. The gradient of torch's own indexing is far slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: _Rows) -> Tensor:
        ctx.rows = rows
        return x.flatten(0, 1).index_select(0, rows.distinct)[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows = ctx.rows
        whole = grad.new_zeros(rows.source.numel(), grad.shape[-1]).index_copy_(0, rows.distinct, grad[0])
        return whole.unflatten(0, rows.source.shape), None


class _Spread(torch.autograd.Function):
    """The way back, which gives each copy its distinct row."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, rows: _Rows) -> Tensor:
        ctx.rows = rows
        return F.embedding(rows.source, out[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, grad = ctx.rows, grad.flatten(0, 1)
        sources, of_copies = rows.source.flatten()[rows.copies], grad.index_select(0, rows.copies)
        return grad.index_select(0, rows.distinct).index_add_(0, sources, of_copies)[None], None


def _layers_of(model: Any) -> Iterator[nn.Module]:
    """Yields the gated MLPs, and the other linear layers with any adapter. The head gets only completions."""
    mlps = {module for module in fusible_modules(model) if any(module.children())}
    inside = set(model.get_output_embeddings().modules())
    for module in model.modules():
        base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module
        if module not in inside and (module in mlps or modules.is_plain_linear(base)):
            inside.update(module.modules())
            yield module


def _has_a_users_hook(model: nn.Module) -> bool:
    return any(
        torch_private.has_backward_hooks(module) or packages_of_hooks(module) - _LIBRARIES for module in model.modules()
    )


def _distinct_rows(ids: Tensor, mask: Tensor) -> _Rows | None:
    numbers: dict[tuple[int, int], int] = {}  # of each prefix, by that of the one before it and its last token
    distinct, source = list[int](), list[int]()
    for tokens, kept in zip(ids.tolist(), mask.tolist()):
        number = -1
        for token, is_kept in zip(tokens, kept):
            if is_kept and (number := numbers.setdefault((number, token), len(distinct))) == len(distinct):
                distinct.append(len(source))
            source.append(max(number, 0))  # nothing reads what padding gets
    if len(distinct) > _WORTH_IT * len(source):
        return None
    firsts = ids.new_tensor(distinct)
    copies = mask.flatten().bool().index_fill(0, firsts, False).nonzero()[:, 0]
    return _Rows(firsts, ids.new_tensor(source).view_as(ids), copies)
