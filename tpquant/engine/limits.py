"""What a model allows."""

import itertools
from typing import Any

from torch import nn

from tpquant.invariant import rotary

_PIECE = 1 << 16  # in characters


def language_model(model: nn.Module) -> Any:
    """Returns the transformers model inside any wrappers, such as peft's, if it generates from a decoder alone."""
    found: Any = next((module for module in model.modules() if hasattr(type(module), "can_generate")), None)
    return found if found is not None and found.can_generate() and not found.config.is_encoder_decoder else None


def vocabulary(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def stop_tokens(model: Any) -> list[int]:
    """Returns the end tokens in its generation config. A small model's may be left from a larger vocabulary."""
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
    return [token for token in stops if 0 <= token < vocabulary(model)]


def context_length(model: Any) -> int | None:
    """Returns the most tokens in a sequence.

    Rotary scaling stretches the number of positions that the config states.
    """
    config = model.config.get_text_config()
    stated = (
        getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "max_target_positions")
    )
    if (positions := next(filter(None, stated), 0)) <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [parameters for parameters in rope.values() if isinstance(parameters, dict)] or [rope]
    return max(positions, *(_stretched(parameters, positions) for parameters in by_layer_type))


def _stretched(rope: dict[str, Any], positions: int) -> int:
    return int((rope.get("original_max_position_embeddings") or positions) * (rope.get("factor") or 1))


def invariant_length(model: Any) -> int | None:
    """Returns the context length, or less if the rotary frequencies change before that."""
    embeddings = filter(rotary.is_rotary, model.modules())
    limits = [rotary.fixed_length(module, kind) for module in embeddings for kind in rotary.layer_types(module)]
    return min(filter(None, [context_length(model), *limits]), default=None)


def has_more_tokens(tokenizer: Any, text: str, most: int) -> bool:
    """Finds a far too long text by counting it in pieces. A tokenizer takes hundreds of bytes for each character."""
    starts = range(0, len(text), _PIECE) if len(text) > _PIECE else ()
    counts = (len(tokenizer(text[start : start + _PIECE])["input_ids"]) for start in starts)
    return any(total > most for total in itertools.accumulate(counts))
