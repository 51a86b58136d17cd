"""What modules run in place of their own `forward`. Pickled models name these functions."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.invariant import functions
from tpquant.kernels.functions import Function
from tpquant.parallel.styles.routing import sum_in_order

# Past the length that the model was trained on, these change their frequencies for every token in the batch.
_CHANGING_ROPE = ("dynamic", "longrope")


def torch_norm(module: Any, input: Tensor) -> Tensor:
    """`nn.LayerNorm` and `nn.RMSNorm`."""
    gain, bias = (None if own is None else own.flatten() for own in (module.weight, getattr(module, "bias", None)))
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
    return module.down_proj(functions.elementwise(module.gate_proj(x), function, module.up_proj(x)))


def fused_gated_mlp(function: Function, module: Any, hidden_states: Tensor) -> Tensor:
    gate, up = module.gate_up_proj(hidden_states).chunk(2, -1)
    return module.down_proj(functions.elementwise(gate, function, up))


def router(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the chosen experts' weights, and those experts. Of equal ones, the first is chosen."""
    logits = functions.row_products(hidden_states.reshape(-1, module.hidden_dim), module.weight)
    weights, chosen = (x[:, : module.top_k] for x in functions.softmax(logits).sort(stable=True, descending=True))
    if getattr(module, "norm_topk_prob", True):
        weights = weights / sum_in_order(weights, -1).unsqueeze(-1)
    return logits, weights, chosen


def rotary(module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, Tensor]:
    prefix = f"{layer_type}_" if layer_type else ""
    if limit := rotary_limit(module):
        message = f"this model's rotary frequencies change after {limit} tokens, so it is invariant only up to there"
        torch_private.assert_on_device((position_ids < limit).all(), message)
    frequencies = _frequencies(module, prefix + ("original_inv_freq" if limit else "inv_freq"))
    angles = position_ids[..., None].float() * frequencies.to(x.device)
    if not type(module).__name__.startswith("GptOss"):  # which turns both halves of a head with one table
        angles = torch.cat([angles, angles], -1)
    cos, sin = (functions.elementwise(angles, function) for function in (Function.COS, Function.SIN))
    if (scaling := getattr(module, f"{prefix}attention_scaling")) != 1:
        cos, sin = cos * scaling, sin * scaling
    return cos.to(x.dtype), sin.to(x.dtype)


def rotary_limit(module: Any) -> int | None:
    """The length up to which its frequencies are fixed, if there is one."""
    kinds = module.rope_type.values() if isinstance(module.rope_type, dict) else [module.rope_type]
    if not any(kind in _CHANGING_ROPE for kind in kinds):
        return None
    trained = module.config.rope_parameters.get("original_max_position_embeddings") if "longrope" in kinds else None
    return trained or module.original_max_seq_len


def _frequencies(module: Any, name: str) -> Tensor:
    """`model.bfloat16()` rounds them and loading in bfloat16 does not, which would set a trainer apart."""
    held = getattr(module, name)
    if held.dtype == torch.float32:
        return held
    kept = module.__dict__.get("_tpquant_frequencies", {}).get((name, held.device))
    return _unrounded(module, name) if kept is None else kept


def _unrounded(module: Any, name: str) -> Tensor:
    held = getattr(module, name)
    with torch.device("cpu"), torch.inference_mode(False):
        fresh = getattr(type(module)(module.config), name).to(held.device)
        frequencies = fresh if torch.equal(fresh.to(held.dtype), held) else held.float()
    module.__dict__.setdefault("_tpquant_frequencies", {})[name, held.device] = frequencies
    return frequencies


def positioned(module: Any, *args: Any, **kwargs: Any) -> Any:
    """A base model that counts positions without the padding, as `generate` has it do."""
    if args:
        kwargs |= dict(zip(list(inspect.signature(type(module).forward).parameters)[1:], args))
    mask = kwargs.get("attention_mask")
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if kwargs.get("position_ids") is None and isinstance(mask, Tensor) and mask.ndim == 2 and inputs is not None:
        kwargs["position_ids"] = ((mask != 0).cumsum(-1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
    return type(module).forward(module, **kwargs)


def soft_capped(module: Any, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> Any:
    """A language model that caps its logits. It has no module for that, so it is told not to and we do."""
    config, as_dict = module.config.get_text_config(), kwargs.pop("return_dict", None)
    cap, config.final_logit_softcapping = config.final_logit_softcapping, None
    try:
        out = type(module).forward(module, *args, return_dict=True, **kwargs)
    finally:
        config.final_logit_softcapping = cap
    logits = functions.elementwise(out.logits, Function.SOFT_CAP, cap=cap) if cap else out.logits
    loss = None if labels is None else module.loss_function(logits, labels, config.vocab_size, **kwargs)
    out = type(out)(**{**out, "logits": logits, "loss": loss})
    return out if (module.config.return_dict if as_dict is None else as_dict) else out.to_tuple()
