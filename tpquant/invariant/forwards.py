"""What modules run in place of their own `forward`."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant._support.checks import require
from tpquant._support.gradients import with_gradient_of
from tpquant.invariant import attention, functions, packing
from tpquant.kernels.functions import Function
from tpquant.nn import dispatch
from tpquant.nn.experts import sum_in_order
from tpquant.nn.state import state_of, update_state


def torch_norm(module: Any, input: Tensor) -> Tensor:
    """Computes `nn.LayerNorm` or `nn.RMSNorm`."""
    gain, bias = (
        None if parameter is None else parameter.flatten()
        for parameter in (module.weight, getattr(module, "bias", None))
    )
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if module.eps is None else module.eps
    rows = input.flatten(-len(module.normalized_shape))
    return functions.normalize(rows, gain, bias, eps, centers=isinstance(module, torch.nn.LayerNorm)).view(input.shape)


def rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states.to(torch.promote_types(hidden_states.dtype, module.weight.dtype))
    return functions.normalize(x, module.weight, None, module.variance_epsilon)


def gemma_norm(module: Any, x: Tensor) -> Tensor:
    return functions.normalize(x, module.weight, None, module.eps, adds_one=True)


def activation(function: Function, module: Any, input: Tensor) -> Tensor:
    return functions.elementwise(input, function)


def gated_mlp(function: Function, module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_gated(module.act_fn, function, module.gate_proj(x), module.up_proj(x)))


def fused_gated_mlp(function: Function, module: Any, hidden_states: Tensor) -> Tensor:
    gate, up = module.gate_up_proj(hidden_states).chunk(2, -1)
    return module.down_proj(_gated(module.activation_fn, function, gate, up))


def _gated(act_fn: Any, function: Function, gate: Tensor, up: Tensor) -> Tensor:
    """Returns `act_fn(gate) * up`, rounded only once, also under a hook that just looks at the activation."""
    if _can_fuse(act_fn, function):
        return functions.elementwise(gate, function, up)
    plain, fused = (functions.elementwise(gate.detach(), function, factor) for factor in (None, up.detach()))
    activated = act_fn(gate)
    gated = activated * up
    return with_gradient_of(gated, torch.where(activated == plain, fused, gated.detach()))


def _can_fuse(act_fn: Any, function: Function) -> bool:
    """Whether calling this activation would compute `function` and do nothing else."""
    if not isinstance(act_fn, torch.nn.Module) or torch_private.has_hooks(act_fn) or dispatch.patched_forward(act_fn):
        return False
    installed = state_of(act_fn).forward
    return isinstance(installed, functools.partial) and installed.args[0] == function


def router(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits, the chosen experts' weights, and those experts. Of equal ones, the first is chosen."""
    logits = functions.ordered_matmul(hidden_states.reshape(-1, module.hidden_dim), module.weight)
    weights, chosen = (x[:, : module.top_k] for x in functions.softmax(logits).sort(stable=True, descending=True))
    if getattr(module, "norm_topk_prob", True):
        weights = weights / sum_in_order(weights, -1).unsqueeze(-1)
    return logits, weights, chosen


def rotary(module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, Tensor]:
    prefix = f"{layer_type}_" if layer_type else ""
    if limit := rotary_limit(module, layer_type):
        message = f"this model's rotary frequencies change after {limit} tokens, so it is invariant only up to there"
        require((position_ids < limit).all(), message)
    frequencies = _frequencies(module, prefix + ("original_inv_freq" if limit else "inv_freq"))
    angles = position_ids[..., None].float() * frequencies.to(x.device)
    if not type(module).__name__.startswith("GptOss"):  # which turns both halves of a head with one table
        angles = torch.cat([angles, angles], -1)
    cos, sin = (functions.elementwise(angles, function) for function in (Function.COS, Function.SIN))
    if (scaling := getattr(module, f"{prefix}attention_scaling")) != 1:
        cos, sin = cos * scaling, sin * scaling
    return cos.to(x.dtype), sin.to(x.dtype)


def rotary_limit(module: Any, layer_type: str | None) -> int | None:
    """Returns the length up to which the frequencies of this kind of layer are fixed, if there is one."""
    kind, parameters = module.rope_type, module.config.rope_parameters
    if layer_type:
        kind, parameters = kind[layer_type], parameters[layer_type]
    if kind == "longrope":
        return parameters["original_max_position_embeddings"]
    return module.original_max_seq_len if "dynamic" in kind else None


def _frequencies(module: Any, name: str) -> Tensor:
    """Returns a rotary embedding's frequencies as they were in float32.

    `model.bfloat16()` rounds them and loading in bfloat16 does not, which would set a trainer apart.
    """
    held = getattr(module, name)
    if held.dtype == torch.float32:
        return held
    fresh = state_of(module).frequencies.get((name, held.device))
    fresh = _unrounded(module, name) if fresh is None else fresh
    return torch.where((fresh.to(held.dtype) == held).all(), fresh, held)  # a user may have set others


def _unrounded(module: Any, name: str) -> Tensor:
    device = getattr(module, name).device
    with torch.device("cpu"), torch.inference_mode(False):
        fresh = getattr(type(module)(module.config), name).to(device)
    update_state(module, frequencies={**state_of(module).frequencies, (name, device): fresh})
    return fresh


def positioned(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a base model with positions that skip the padding, as `generate`'s do, and with packed sequences apart."""
    kwargs = _by_name(module, args, kwargs)
    if kwargs.get("output_attentions", module.config.output_attentions):
        raise ValueError("invariant attention has no weights to output; ask a model that has not had invariant_")
    mask = kwargs.get("attention_mask")
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
        if inputs is not None:
            kwargs |= _placement(module, inputs.shape[1], mask, kwargs)
    elif "tpquant_cache" not in kwargs:
        for given in mask.values() if isinstance(mask, dict) else [mask]:
            if isinstance(given, Tensor) and given.ndim == 4 and given.is_cuda:
                attention.check_mask(given)
    return type(module).forward(module, **kwargs)


def _placement(module: Any, tokens: int, mask: Tensor | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that say where each token is in its own sequence."""
    cache = kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]
    cached = 0 if cache is None else cache.get_seq_length()
    if mask is not None and getattr(cache, "is_compileable", False):  # such a cache's mask may cover all its room
        places = torch.arange(-mask.shape[1], 0, device=mask.device) + cached + tokens
        mask = mask[:, places.clamp(0, mask.shape[1] - 1)] * (places >= 0)
    if mask is not None and (window := _sliding_window(module.config.get_text_config())) and mask.shape[1] > window:
        _check_window(mask != 0, window)
    positions = kwargs.get("position_ids")
    if positions is None:
        positions = packing.positions_from_boundaries(tokens, kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx"))
    if positions is None:
        return {} if mask is None else {"position_ids": ((mask != 0).cumsum(-1) - 1).clamp(min=0)[:, -tokens:]}
    rows = positions.reshape(-1, positions.shape[-1])
    return {"position_ids": positions, "tpquant_packing": packing.packing_of(rows, mask, cached)}


def _sliding_window(config: Any) -> int | None:
    has_such_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return getattr(config, "sliding_window", None) if has_such_layers else None


def _check_window(kept: Tensor, window: int) -> None:
    spanned = ((kept.cumsum(-1) > 0) & (kept.flip(-1).cumsum(-1).flip(-1) > 0)).sum(-1)
    require(
        ((spanned <= window) | (spanned == kept.sum(-1))).all(),
        "transformers counts padding in the middle of a sequence as part of its sliding window, so the result would "
        "depend on that padding. Pad only at the ends",
    )


def soft_capped(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a language model that caps its logits. It has no module for that, so we hide its cap and apply it."""
    kwargs = _by_name(module, args, kwargs)
    config, labels, as_dict = module.config, kwargs.pop("labels", None), kwargs.pop("return_dict", None)
    uncapped = _Overridden(module, config=_Overridden(config, final_logit_softcapping=None))
    out = type(module).forward(uncapped, return_dict=True, **kwargs)
    cap = config.final_logit_softcapping
    logits = functions.elementwise(out.logits, Function.SOFT_CAP, cap=cap) if cap else out.logits
    loss = None if labels is None else module.loss_function(logits, labels, config.vocab_size, **kwargs)
    out = type(out)(**{**out, "logits": logits, "loss": loss})
    return out if (config.return_dict if as_dict is None else as_dict) else out.to_tuple()


class _Overridden:
    """An object with some attributes replaced, which leaves the object itself alone."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        self._original, self._attributes = original, attributes

    def __getattr__(self, name: str) -> Any:
        return self._attributes[name] if name in self._attributes else getattr(self._original, name)


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    return kwargs | dict(zip(list(inspect.signature(type(module).forward).parameters)[1:], args))
