"""Finds the plan that a model brings with it."""

from typing import Any

from torch import nn

from tpquant.nn import modules

# For transformers models whose plan gathers where it could split, or whose shards must stay as they are in the files
# that ranks have saved. By class name.
_PLANS: dict[str, dict[str, str]] = {
    "GPT2Attention": {"c_attn": "packed_colwise", "c_proj": "rowwise"},
    "GPT2MLP": {"c_fc": "colwise", "c_proj": "rowwise"},
    "GPT2Model": {"wte": "embedding_rowwise"},
    "GPT2LMHeadModel": {"lm_head": "colwise_rep"},
    "Phi3Attention": {"qkv_proj": "packed_colwise", "o_proj": "rowwise"},
    "Phi3MLP": {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"},
}


def declared_plan(model: nn.Module) -> dict[str, Any]:
    """Returns the entries of every submodule, with full names. Where two name the same module, the first holds."""
    better: dict[str, Any] = {}
    declared: dict[str, Any] = {}
    for prefix, module in model.named_modules():
        better |= {modules.join(prefix, key): style for key, style in _PLANS.get(type(module).__name__, {}).items()}
        for key, style in _declared_by(module).items():
            declared.setdefault(modules.join(prefix, key), style)
    return {**better, **{key: style for key, style in declared.items() if key not in better}}


def _declared_by(module: nn.Module) -> dict[str, Any]:
    plan = getattr(module, "tp_plan", None) or getattr(module, "_tp_plan", None) or {}
    # A transformers config describes the base model that was built from it, wherever that sits.
    if getattr(module, "base_model", None) is module:
        return {**(getattr(getattr(module, "config", None), "base_model_tp_plan", None) or {}), **plan}
    return dict(plan)
