"""Runs the recurrent kernels on a layer's states, wherever those are kept: in a Generator, in a cache, or nowhere."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.invariant import recurrence
from tpquant.kernels import recurrent as kernels


class States:
    """The states for one call of a layer, whose `forward` gets this in place of its cache.

    Operands are `[batch, tokens, ...]`. The first three methods are all that such a `forward` asks of a cache, and they
    have it hand this object on to its recurrence.
    """

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> "States":
        self.place = layer_idx, state_idx
        return self

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def update_recurrent_state(self, state: None, layer_idx: int, state_idx: int = 0) -> None:
        """Does nothing, since `recur` has stored the state."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, layer_idx: int, state_idx: int) -> Tensor:
        raise NotImplementedError

    def recur(
        self, *operands: Tensor | None, scale: float = 1.0, normalizes: bool = False, layout: str = "hkv"
    ) -> Tensor:
        """Takes the query, key, value, log decay and beta. `layout` is the dims of a row's state in a cache."""
        raise NotImplementedError


class GeneratorStates(States):
    """A slot for each request, which the kernels change in place."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, layer_idx: int, state_idx: int) -> Tensor:
        states = self._cache.state((weight.shape[-1] - 1, x.shape[-1]), x.dtype).mT
        return kernels.convolve(x[0], weight[0] if weight.ndim > 2 else weight, bias, states, self._cache.updates, 1)[
            None
        ]

    def recur(self, *operands: Any, scale: float = 1.0, normalizes: bool = False, layout: str = "hkv") -> Tensor:
        states = self._cache.state(_state_shape(*operands), torch.float32)
        return kernels.recur(*recurrence.end_to_end(*operands), states, self._cache.updates, scale, normalizes)[None]


class CachedStates(States):
    """A state for each row of the batch, in transformers' cache. Without a cache, each starts as zeros."""

    def __init__(self, cache: Any, actions: Tensor | None) -> None:
        self._cache, self._actions = cache, actions

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, layer_idx: int, state_idx: int) -> Tensor:
        (batch, tokens, channels), taps, cache = x.shape, weight.shape[-1], self._cache
        before = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
        before = x.new_zeros(batch, channels, 0) if before is None else before.to(x.dtype)
        # For assisted decoding the cache keeps every input, until it is cropped.
        is_recording = cache is not None and cache.is_recording_past(layer_idx)
        width = max(taps, before.shape[-1] + tokens * is_recording)
        before = F.pad(before, (width - before.shape[-1], 0))
        out, after = recurrence.convolve(x, weight, bias, before, self._actions_for(x))
        if cache is not None:
            # The cache counts the tokens, but would keep the inputs of padding and of an earlier packed sequence.
            cache.update_conv_state(x.new_zeros(batch, channels, tokens), layer_idx, state_idx, conv_kernel_size=taps)
            kept = cache.get_conv_state(layer_idx, state_idx=state_idx)
            kept.copy_(after[..., -kept.shape[-1] :])
        return out

    def recur(self, *operands: Any, scale: float = 1.0, normalizes: bool = False, layout: str = "hkv") -> Tensor:
        value, cache, (layer_idx, state_idx) = operands[2], self._cache, self.place
        (batch, tokens), actions = value.shape[:2], self._actions_for(value)
        state = None if cache is None else cache.get_recurrent_state(layer_idx, state_idx=state_idx)
        if state is None:
            state = value.new_zeros(batch, *_state_shape(*operands), dtype=torch.float32)
        else:
            state = {"hkv": state, "hvk": state.mT, "vk": state.mT[:, None]}[layout].float()
            state = state.clone() if torch.is_grad_enabled() else state  # the cache overwrites it
        # For assisted decoding the cache also wants the state before each of the last tokens.
        recorded = 0 if cache is None else min(cache.get_recurrent_states_to_keep(layer_idx), tokens - 1)
        outs, history, start = [], [], 0
        for stop in [tokens - later for later in range(recorded, -1, -1)]:
            pieces: list[Any] = [None if x is None else x[:, start:stop] for x in (*operands, actions)]
            query, key, values, log_decay, beta, their_actions = pieces
            out, state = recurrence.recur(query, key, values, log_decay, beta, state, their_actions, scale, normalizes)
            outs.append(out)
            history.append({"hkv": state, "hvk": state.mT, "vk": state.mT[:, 0]}[layout])
            start = stop
        if cache is not None:
            cache.update_recurrent_state(history if recorded else history[0], layer_idx, state_idx)
        return torch.cat(outs, 1) if recorded else outs[0]

    def _actions_for(self, x: Tensor) -> Tensor | None:
        if self._actions is not None and self._actions.shape != x.shape[:2]:
            raise ValueError(
                f"a recurrent layer got rows of shape {list(x.shape[:2])}, but the attention mask or the position ids "
                f"describe {list(self._actions.shape)}"
            )
        return None if self._actions is None else self._actions.to(x.device)


def _state_shape(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> tuple[int, int, int]:
    return value.shape[2], key.shape[3], value.shape[3]
