"""Refuses a fused loss, such as TRL's, on a head whose `weight` is not what the head computes with.

Such a loss multiplies by `lm_head.weight` itself. It would skip a recipe's rounding, or take a shard for the whole.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from tpquant._support import patches, torch_private
from tpquant.linear import linear
from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.nn.shards import marked_slots


def guard(model: nn.Module) -> None:
    """Hooks each language model in `model` whose head needs it, and peft's wrappers around one."""
    for module in model.modules():
        if _problem(_head_of(module)) and not torch_private.has_forward_hook(module, check_logits):
            module.register_forward_hook(check_logits)


def _head_of(module: Any) -> nn.Module | None:
    is_language_model = hasattr(module, "generate") and modules.is_transformers_model(module)
    return module.get_output_embeddings() if is_language_model else None


def _problem(head: nn.Module | None) -> str | None:
    if head is None or not modules.is_linear(head):
        return None
    if linear_fn_of(head) is not linear:
        return "skip its rounding. Leave the head out with filter_fn"
    return "take this rank's shard for all of it. Leave the head out of the plan" if marked_slots(head) else None


@patches.never_compiled_alone
def check_logits(module: nn.Module, args: Any, output: Any) -> None:
    if isinstance(output, Mapping) and "logits" not in output and (problem := _problem(_head_of(module))):
        raise NotImplementedError(
            f"this call of the model gave no logits, so a fused loss has read the head's weight, and would {problem}, "
            "or compute the loss from the logits"
        )
