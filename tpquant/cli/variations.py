"""Other ways to compute one sequence's logits. For an exact, invariant model each gives the bits of a plain pass."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.engine.generator import Generator
from tpquant.engine.sequence_runner import cache_in
from tpquant.invariant.positions import takes_positions

DECODED = 4  # the last tokens go through a cache one at a time
_PADDING = 3
Logits = tuple[slice, Tensor]  # which tokens they are for, and theirs


def in_a_batch(model: Any, tokens: Tensor) -> Logits:
    """Runs it with padding on the right, beside a longer sequence."""
    return slice(None), _padded(model, tokens, 0, _PADDING)


def padded_on_the_left(model: Any, tokens: Tensor) -> Logits:
    return slice(None), _padded(model, tokens, _PADDING, 0)


def on_a_prefix(model: Any, tokens: Tensor) -> Logits:
    length = tokens.shape[1] * 2 // 3
    return slice(length), model(tokens[:, :length]).logits[0]


def with_its_cache(model: Any, tokens: Tensor) -> Logits | None:
    """Runs a prefill, and then a token at a time. Returns None if the model has no cache."""
    steps = [model(tokens[:, :-DECODED], use_cache=True)]
    if not cache_in(steps[0]):
        return None
    for at in range(tokens.shape[1] - DECODED, tokens.shape[1]):
        # As `generate` does. Without them, Bamba would start from 0 again.
        positions = {"position_ids": tokens.new_tensor([[at]])} if takes_positions(model) else {}
        steps.append(model(tokens[:, at : at + 1], **positions, **cache_in(steps[-1]), use_cache=True))
    return slice(None), torch.cat([step.logits[0] for step in steps])


def in_a_generator(model: Any, tokens: Tensor) -> Logits:
    sequence = tokens[0].tolist()
    with contextlib.closing(Generator(model)) as generator:
        _, logits = generator._forced_logits([sequence[::-2], sequence], DECODED)
    return slice(-len(logits), None), logits


VARIATIONS: dict[str, Callable[[Any, Tensor], Logits | None]] = {
    "batch": in_a_batch,
    "left_padding": padded_on_the_left,
    "prefix": on_a_prefix,
    "phase": with_its_cache,
    "generator": in_a_generator,
}


def _padded(model: Any, tokens: Tensor, left: int, right: int) -> Tensor:
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids = F.pad(torch.cat([tokens.flip(1), tokens]), (left, right), value=max(pad or 0, 0))
    mask = F.pad(torch.ones_like(tokens), (left, right))
    logits = model(ids, attention_mask=torch.cat([torch.ones_like(mask), mask])).logits
    return logits[1, left : left + tokens.shape[1]]
