"""Runs a transformers language model on one sequence, a token at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from tpquant._support import patches
from tpquant.engine.cuda_graph import CapturedStep
from tpquant.engine.step_compiler import CompiledStep
from tpquant.kernels.attention import attend

# Models whose attention is plain causal attention, with at most a sliding window that they pass on.
_PLAIN_ATTENTION = {"gemma", "gpt2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"}


class Decoder:
    """Call `prefill`, then `step` for each token. Both return the logits for the next one.

    Models with plain attention get a static cache of `capacity` tokens; others keep transformers' own.
    """

    def __init__(self, model: Any, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        self._is_static = model.config.model_type in _PLAIN_ATTENTION
        self._cache: Any = {}
        self._length = 0
        self._step: Callable[[Tensor, Tensor], Tensor] = self._forward

    @torch.no_grad()
    def compile(self) -> None:
        """Makes `step` one compiled graph. It overwrites the cache, so call it before `prefill`."""
        rope = (getattr(self.model.config, "rope_parameters", None) or {}).get("rope_type")
        if not self._is_static or rope in ("dynamic", "longrope"):
            raise ValueError(
                f"cannot compile the decode step of this {self.model.config.model_type} model: that needs fixed "
                f"rotary frequencies and one of {', '.join(sorted(_PLAIN_ATTENTION))}. Run it without compiling"
            )
        self.prefill([0])  # allocates the cache
        self.close()
        self._step = (CapturedStep if self.model.device.type == "cuda" else CompiledStep)(
            self._forward, self._tensor([0]), self._tensor([0])
        )

    def close(self) -> None:
        """Gives up the compiled step. On GPUs, call it before the process group is destroyed."""
        if isinstance(self._step, CapturedStep):
            self._step.close()
        self._step = self._forward

    @torch.no_grad()
    def prefill(self, prompt: list[int]) -> Tensor:
        self._length = 0
        if not self._is_static:
            self._cache = transformers.DynamicCache(config=self.model.config)
        return self._forward(self._tensor(prompt), self._take_positions(len(prompt)))

    @torch.no_grad()
    def step(self, token: int) -> Tensor:
        return self._step(self._tensor([token]), self._take_positions(1))

    def _take_positions(self, count: int) -> Tensor:
        if self._length + count > self.capacity:
            raise ValueError(f"{self._length + count} tokens do not fit in a cache of {self.capacity}")
        self._length += count
        return self._tensor(list(range(self._length - count, self._length)))

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.model.device)

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Given ids, some models look through them for padding, which cannot be traced.
        embeddings = self.model.get_input_embeddings()(tokens[None])
        inputs = {"inputs_embeds": embeddings, "position_ids": positions[None], "logits_to_keep": 1}
        if not self._is_static:
            return self.model(**inputs, cache=self._cache, use_cache=True).logits[0, -1]
        with _our_attention(self.model.config):
            return self.model(**inputs, use_cache=False, decoding=(self, positions)).logits[0, -1]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        scale: float,
        window: int,
    ) -> Tensor:
        """Takes `[heads, tokens, head_dim]`, and returns `[tokens, heads, head_dim]`."""
        if layer not in self._cache:
            self._cache[layer] = [x.new_zeros(len(x), self.capacity, x.shape[-1]) for x in (key, value)]
        keys, values = self._cache[layer]
        if len(positions) == 1:
            return attend(query[:, 0], key[:, 0], value[:, 0], positions, keys, values, scale, window)[None]
        keys[:, : len(positions)], values[:, : len(positions)] = key, value
        mask = None
        if 0 < window < len(positions):
            age = positions[:, None] - positions
            mask = (age >= 0) & (age < window)
        out = F.scaled_dot_product_attention(
            query[None], key[None], value[None], mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        return out[0].transpose(0, 1)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    (decoder, positions), scale, window = (
        options["decoding"],
        options["scaling"],
        options.get("sliding_window"),
    )
    return decoder.attend(module.layer_idx, query[0], key[0], value[0], positions, scale, window or 0)[None], None


@contextlib.contextmanager
def _our_attention(config: Any) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, "tpquant"
    try:
        yield
    finally:
        config._attn_implementation = before


patches.register_attention("tpquant", _attention)
