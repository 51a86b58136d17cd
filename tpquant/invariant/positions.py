"""Tells a transformers model where each token is in its own sequence, whatever the padding and the packing."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import patches, torch_private
from tpquant._support.checks import require
from tpquant.invariant import attention, context, masks, packing, recurrent
from tpquant.invariant.overridden import Overridden
from tpquant.kernels.functions import Action
from tpquant.nn import modules

_BOUNDARIES = "position_ids", "cu_seq_lens_q", "seq_idx"


def forward_for(module: Any) -> Any:
    """Returns what a base model of text should run, or a layer that depends on positions. None for any other."""
    if (with_states := recurrent.forward_for(module)) is not None:
        return functools.partial(with_actions, with_states)
    if _scales_queries(module):
        return scaled_by_position
    if not modules.is_transformers_model(module) or not hasattr(type(module), "base_model"):
        return None
    if module.base_model is not module:
        return None if module.config.is_encoder_decoder else with_boundaries
    names = modules.forward_signature(module).parameters
    if not {"input_ids", "attention_mask"} <= names.keys() or "decoder_input_ids" in names:
        return None
    wanted = {
        "position_ids": takes_positions(module),
        "tpquant_actions": any(map(recurrent.uses_states, module.modules())),
        "tpquant_positions": any(map(_scales_queries, module.modules())),
    }
    return functools.partial(positioned, tuple(name for name, is_wanted in wanted.items() if is_wanted))


def with_boundaries(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a model with a head. Some do not tell their base model where packed sequences start."""
    boundaries = {name: kwargs[name] for name in _BOUNDARIES if kwargs.get(name) is not None}
    with context.running(context.current()._replace(boundaries=boundaries)):
        return type(module).forward(module, *args, **kwargs)


def takes_positions(model: nn.Module) -> bool:
    """Whether it takes `position_ids` that count its tokens from 0."""
    names = modules.forward_signature(model).parameters
    return "position_ids" in names and not any(map(_counts_in_its_own_way, model.modules()))


def positioned(wanted: tuple[str, ...], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a base model with positions that skip the padding, as `generate`'s do, and with packed sequences apart.

    `wanted` names the arguments that the model or its layers need from here.
    """
    kwargs = _by_name(module, args, kwargs)
    mask, packed = kwargs.get("attention_mask"), None
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    has_our_attention = module.config.get_text_config()._attn_implementation == attention.NAME
    if has_our_attention and kwargs.get("output_attentions", module.config.output_attentions):
        raise ValueError("invariant attention has no weights to output; ask a model that has not had invariant_")
    if "tpquant_positions" in wanted:
        kwargs["tpquant_positions"] = kwargs.get("position_ids")
    if "tpquant_cache" in kwargs or context.current().is_a_step_of(module):  # a Generator has placed the tokens
        return type(module).forward(module, **kwargs)
    if inputs is not None and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        found, packed = _placement(module, inputs, mask, _with_dropped(kwargs, inputs))
        kwargs |= {name: found[name] for name in wanted if found[name] is not None}
    else:
        for given in mask.values() if isinstance(mask, dict) else [mask]:
            if has_our_attention and isinstance(given, Tensor) and given.ndim == 4 and given.is_cuda:
                attention.check_mask(given)
    if packed is not None and "tpquant_actions" not in wanted and (not has_our_attention or _has_other_mixers(module)):
        require(packed.is_one_sequence(), f"{type(module).__name__} cannot keep packed sequences apart")
    make_mask = None if packed is None else functools.partial(masks.packed_mask, packed)
    if kwargs.get("tpquant_actions") is not None and module.training and not torch.compiler.is_compiling():
        patches.wrap_gradient_checkpointing(module, context.checkpoint_with_context)
    with context.running(context.Call(make_mask, actions=kwargs.get("tpquant_actions"))):
        return type(module).forward(module, **kwargs)


def with_actions(forward: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a recurrent layer's `forward`, with the arguments that the layer around it may have dropped."""
    call = context.current()
    if call.cache is not None:
        kwargs["tpquant_cache"] = call.cache
    elif call.actions is not None and "tpquant_actions" not in kwargs:
        kwargs["tpquant_actions"] = call.actions
    return forward(module, *args, **kwargs)


def _with_dropped(kwargs: dict[str, Any], inputs: Tensor) -> dict[str, Any]:
    """Returns the arguments, with the boundaries that the head was given if they are for these tokens."""
    given = context.current().boundaries
    fitting = {name: x for name, x in given.items() if name == "cu_seq_lens_q" or x.shape[-1] == inputs.shape[1]}
    return kwargs if any(kwargs.get(name) is not None for name in _BOUNDARIES) else kwargs | fitting


def _placement(module: Any, inputs: Tensor, mask: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Returns all the arguments that could be wanted, and the `Packing` if a row may hold several sequences."""
    tokens, config = inputs.shape[1], module.config.get_text_config()
    cache: Any = kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    if mask is not None and getattr(cache, "is_compileable", False) and not all(getattr(cache, "is_linear", [False])):
        places = (
            torch.arange(-mask.shape[1], 0, device=mask.device) + cached + tokens
        )  # its mask may cover all its room
        mask = mask[:, places.clamp(0, mask.shape[1] - 1)] * (places >= 0)
    if mask is not None and (window := _window(config)) and mask.shape[1] > window:
        _check_window(mask != 0, window)
    given, packed, starts = kwargs.get("position_ids"), None, None
    if given is None:
        given = packing.positions_from_boundaries(tokens, kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx"))
    if given is None and mask is not None and mask.shape[1] >= tokens and _may_have_gaps(mask):
        # Padding keeps its index, so that padding on the right changes nothing at all.
        index = torch.arange(mask.shape[1], device=mask.device)
        given = torch.where(mask != 0, (mask != 0).cumsum(-1) - 1, index)[:, -tokens:]
    elif given is not None and (in_text := _text_positions(given, tokens)) is not None:
        packed = packing.packing_of(in_text, mask, cached)
        starts = None if packed is None else in_text == 0
    actions = None
    if mask is not None or starts is not None:
        actions = torch.full(inputs.shape[:2], int(Action.CONTINUE), device=inputs.device)
        actions = actions if starts is None else actions.masked_fill(starts, int(Action.RESTART))
        actions = actions if mask is None else actions.masked_fill(mask[:, -tokens:] == 0, int(Action.SKIP))
    return {"position_ids": given, "tpquant_positions": given, "tpquant_actions": actions}, packed


def _may_have_gaps(mask: Tensor) -> bool:
    """Whether padding may come before a token. Otherwise the model's own positions are right."""
    return not (mask.is_cpu and torch_private.is_plain_eager()) or bool(
        ((mask[:, :-1] == 0) & (mask[:, 1:] != 0)).any()
    )


def _text_positions(positions: Tensor, tokens: int) -> Tensor | None:
    """Returns `[batch or 1, tokens]`. Multimodal rotary positions have three more rows, or only those three."""
    if positions.shape[-1] != tokens or (positions.ndim == 3 and positions.shape[0] != 4):
        return None
    return positions[0] if positions.ndim == 3 else positions.reshape(-1, tokens)


def _counts_in_its_own_way(module: nn.Module) -> bool:
    """Whether it finds positions itself, and not from 0: after a padding index as RoBERTa does, or in images."""
    holders = module, sys.modules.get(type(module).__module__)
    pads_by_itself = hasattr(module, "_pad_to_mult_of_chunk_length")  # Reformer then fails on any that it is given
    return (
        pads_by_itself
        or hasattr(module, "get_rope_index")
        or any(hasattr(x, "create_position_ids_from_input_ids") for x in holders)
    )


def _has_other_mixers(model: Any) -> bool:
    """Whether its config names layers that mix tokens by other means than attention."""
    config = model.config.get_text_config()
    kinds = [kind for name in ("layer_types", "layers_block_type") for kind in getattr(config, name, None) or ()]
    return any(word in kind for kind in kinds for word in ("linear", "mamba", "conv", "hybrid", "recurrent"))


def _window(config: Any) -> int | None:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if "chunked_attention" in kinds:
        return config.attention_chunk_size
    return getattr(config, "sliding_window", None) if any("sliding" in kind for kind in kinds) else None


def _check_window(kept: Tensor, window: int) -> None:
    spanned = ((kept.cumsum(-1) > 0) & (kept.flip(-1).cumsum(-1).flip(-1) > 0)).sum(-1)
    require(
        ((spanned <= window) | (spanned == kept.sum(-1))).all(),
        "transformers counts padding in the middle of a sequence as part of its sliding window, so the result would "
        "depend on that padding. Pad only at the ends",
    )


def _scales_queries(module: Any) -> bool:
    return bool(vars(module).get("attn_temperature_tuning")) and not getattr(module, "use_rope", True)


def scaled_by_position(module: Any, *args: Any, tpquant_positions: Tensor | None = None, **kwargs: Any) -> Any:
    """Runs Llama 4's attention, which would scale a query by its index in the row and not by its position."""
    if tpquant_positions is None:
        return type(module).forward(module, *args, **kwargs)
    scales = ((tpquant_positions.float() + 1.0) / module.floor_scale).floor().log1p() * module.attn_scale + 1.0

    def scaled_queries(x: Tensor) -> Tensor:
        queries = module.q_proj(x)
        return (queries * scales[..., None]).to(queries.dtype)

    return type(module).forward(
        Overridden(module, attn_temperature_tuning=False, q_proj=scaled_queries), *args, **kwargs
    )


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    return kwargs | dict(zip(list(inspect.signature(type(module).forward).parameters)[1:], args))
