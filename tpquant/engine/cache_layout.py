"""Learns what a model needs cached, by running it once on a few tokens."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpquant._support import op_mode, torch_private
from tpquant.engine import limits
from tpquant.engine.model_copy import ModelCopy
from tpquant.engine.windows import MaskFunction, Window, causal
from tpquant.invariant import context
from tpquant.invariant.attention import CannotPage
from tpquant.kernels.attention import head_bytes
from tpquant.kernels.functions import Action

_TOKENS = 11  # a number that no other dim is likely to have
_LONGEST_CHECKED = 1 << 20


class Layer(NamedTuple):
    """One call of attention in a step. A model may repeat a module, so they go by their order."""

    pool: int  # the layers with one window share a pool of pages
    source: int  # the layer that stores its keys and values, which is usually itself
    heads: int  # that it stores
    features: int  # of a head's key and value together
    dtype: torch.dtype


class CacheLayout(NamedTuple):
    windows: tuple[Window, ...] = ()  # of each pool
    layers: tuple[Layer, ...] = ()
    state_bytes: tuple[int, ...] = ()  # of each convolution and recurrence, for one request
    kv_dtype: torch.dtype | None = None  # that the cache holds, in place of each layer's dtype

    def token_bytes(self, pool: int) -> int:
        layers = (layer for layer in self.layers if layer.pool == pool)
        return sum(layer.heads * head_bytes(layer.features, self.kv_dtype or layer.dtype) for layer in layers)


def learn(model: ModelCopy) -> CacheLayout:
    """Returns the layout, or raises `CannotPage`."""
    longest = min(limits.context_length(model.language_model) or _LONGEST_CHECKED, _LONGEST_CHECKED)
    positions = torch.arange(min(_TOKENS, longest), device=model.device)[None]
    tokens, probe = model.sample_tokens(positions.shape[1]), _Probe(positions.shape[1], longest, model.device)
    with context.running(context.Call(probe.make_mask, probe, model=model.module)), _WatchForIndices() as watch:
        model.run(
            input_ids=tokens,
            position_ids=positions,
            use_cache=False,
            tpquant_cache=probe,
        )
    if not (probe.layers or probe.state_bytes):
        raise CannotPage("its attention does not go through transformers' attention interface")
    if watch.has_numbered_the_row:  # what it does with that may show only in long sequences
        raise CannotPage("it counts positions itself, and not by position_ids")
    return CacheLayout(tuple(probe.windows), tuple(probe.layers), tuple(probe.state_bytes))


class _Probe:
    """Takes the place of a `StepCache`, and notes what it is asked for."""

    def __init__(self, tokens: int, longest: int, device: torch.device) -> None:
        self.windows: list[Window] = []
        self.layers: list[Layer] = []
        self.state_bytes: list[int] = []
        self.updates = torch.tensor([[0, Action.RESTART]] * tokens, device=device)
        self._longest, self._device = longest, device
        self._masks: list[tuple[Tensor | None, MaskFunction]] = [(None, causal)]
        self._pools: dict[MaskFunction, int] = {}
        self._stored: list[tuple[Tensor, Tensor]] = []

    def make_mask(self, mask_function: MaskFunction = causal, **unused: Any) -> Tensor:
        mask = no_mask(self._device)
        self._masks.append((mask, mask_function))
        return mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scores: Any) -> Tensor:
        whole = mask if mask is None else torch_private.viewed(mask)  # Gemma 4 slices out the queries that it needs
        function = next((function for made, function in self._masks if made is whole), None)
        if function is None or (mask is None and not is_causal) or key.shape[2] != query.shape[2]:
            raise CannotPage("its attention changes the mask, or the number of keys")
        if function not in self._pools:
            self._pools[function] = self._pool_for(function)
        pool, index = self._pools[function], len(self.layers)
        same = (
            at for at, (k, v) in enumerate(self._stored) if k is key and v is value and self.layers[at].pool == pool
        )
        source = next(same, index)
        heads = key.shape[1] if source == index else 0
        self.layers.append(Layer(pool, source, heads, key.shape[3] + value.shape[3], value.dtype))
        self._stored.append((key, value))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def state(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.state_bytes.append(math.prod(shape) * dtype.itemsize)
        return torch.empty(1, *shape, dtype=dtype, device=self._device)

    @op_mode.outside
    def _pool_for(self, function: MaskFunction) -> int:
        window = Window(function, self._longest, self._device)
        signatures = [known.signature for known in self.windows]
        if window.signature in signatures:
            return signatures.index(window.signature)
        self.windows.append(window)
        return len(signatures)


def no_mask(device: torch.device) -> Tensor:
    """Returns an empty mask. transformers leaves one of four dims alone, where it would otherwise build one."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


class _WatchForIndices(TorchFunctionMode):
    has_numbered_the_row = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        self.has_numbered_the_row |= func is torch.arange and len(out) == _TOKENS
        return out
