"""The setting that has attention round its keys and values, as a narrower KV cache does."""

from typing import Any

import torch
from torch import nn

from tpquant.invariant import attention
from tpquant.kernels.functions import KV_DTYPES
from tpquant.nn.state import state_of, update_state


def check_kv_dtype(model: nn.Module, kv_dtype: Any) -> None:
    """Raises unless it is None, or a type to which this model's keys and values can be rounded."""
    if kv_dtype is None:
        return
    if not isinstance(kv_dtype, torch.dtype) or kv_dtype not in KV_DTYPES:
        error = ValueError if isinstance(kv_dtype, torch.dtype) else TypeError
        raise error(f"kv_dtype must be torch.float16, torch.bfloat16, torch.int8 or None; got {kv_dtype!r}")
    if reason := why_not_rounded(model):
        raise ValueError(f"kv_dtype cannot apply to this {type(model).__name__}, since {reason}. Leave it out")


def why_not_rounded(model: nn.Module) -> str | None:
    """Says why some of the model's keys would escape the setting, or returns None if none would."""
    ours = {*attention.replaceable(model), *filter(_runs_our_attention, model.modules())}
    for name, module in model.named_modules():
        if module not in ours and _attends_to_a_cache(module):
            return f"{name or 'it'} ({type(module).__name__}) computes attention with code of its own"
    return None if ours else "it has no attention that goes through transformers' attention interface"


def set_kv_dtype(model: nn.Module, kv_dtype: torch.dtype | None) -> None:
    for module in model.modules():
        if state_of(module).kv_dtype != kv_dtype:
            update_state(module, kv_dtype=kv_dtype)


def kv_dtype_for(model: nn.Module, wanted: torch.dtype | None) -> torch.dtype | None:
    """Returns the type for a cache: the one that is wanted, or else the model's. It raises if they differ."""
    causal = (x for x in model.modules() if attention.uses_the_interface(x) and getattr(x, "is_causal", True))
    found, *others = {state_of(module).kv_dtype for module in causal} or {None}
    if others:
        raise ValueError("a Generator needs one kv_dtype for all layers. Call invariant_ on the whole model")
    if wanted and found and wanted != found:
        raise ValueError(f"kv_dtype is {wanted}, but the model has had invariant_ with {found}. Pass that, or None")
    return wanted or found


def _runs_our_attention(module: Any) -> bool:
    return attention.uses_the_interface(module) and getattr(module.config, "_attn_implementation", "") == attention.NAME


def _attends_to_a_cache(module: nn.Module) -> bool:
    names = set(attention.names_used_by(module))
    return "update" in names and bool(names & {"ALL_ATTENTION_FUNCTIONS", "softmax", "scaled_dot_product_attention"})
