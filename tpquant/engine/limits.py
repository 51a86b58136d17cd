"""What a model and its device allow."""

from typing import Any

import torch
from torch import nn

from tpquant._support.resources import memory_limit
from tpquant.invariant import forwards, recognition

_SHARE_OF_MEMORY = 0.5


def language_model(model: nn.Module) -> Any:
    """Returns the transformers model inside any wrappers, such as peft's, if a paged cache can serve it. Else None."""
    found: Any = next((module for module in model.modules() if "lm_head" in dict(module.named_children())), None)
    if found is None or not recognition.family_of(found) or not _is_causal(found.config):
        return None
    attentions = [module for module in found.get_decoder().modules() if "is_causal" in vars(module)]
    return found if all(module.is_causal and recognition.family_of(module) for module in attentions) else None


def _is_causal(config: Any) -> bool:
    return getattr(config.get_text_config(), "is_causal", None) is not False


def context_length(model: Any) -> int | None:
    """Returns the most tokens in a sequence.

    Rotary scaling stretches the number of positions that the config states.
    """
    config = model.config.get_text_config()
    if not (positions := getattr(config, "max_position_embeddings", None)):
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [parameters for parameters in rope.values() if isinstance(parameters, dict)] or [rope]
    return max(positions, *(_stretched(parameters, positions) for parameters in by_layer_type))


def _stretched(rope: dict[str, Any], positions: int) -> int:
    return int((rope.get("original_max_position_embeddings") or positions) * (rope.get("factor") or 1))


def invariant_length(model: Any) -> int | None:
    """Returns the context length, or less if the rotary frequencies change before that."""
    limits = [
        forwards.rotary_limit(module, layer_type)
        for module in model.modules()
        if "rope_type" in vars(module)
        for layer_type in (module.rope_type if isinstance(module.rope_type, dict) else [None])
    ]
    return min(filter(None, [context_length(model), *limits]), default=None)


def affordable_tokens(model: Any, ranks: int) -> int:
    """Returns how many tokens' keys and values fit in half of a GPU's free memory, or of a rank's share of the RAM."""
    config, weight = model.config.get_text_config(), next(model.parameters())
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * -(-heads // ranks) * size * weight.dtype.itemsize
    if weight.is_cuda:
        unused = torch.cuda.memory_reserved(weight.device) - torch.cuda.memory_allocated(weight.device)
        memory = torch.cuda.mem_get_info(weight.device)[0] + unused
    else:
        memory = memory_limit() // ranks
    return int(memory * _SHARE_OF_MEMORY) // token_bytes
