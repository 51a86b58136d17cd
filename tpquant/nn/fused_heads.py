"""Fused losses, such as TRL's, which multiply by `lm_head.weight` themselves and never call the head.

That is right for a quantized head. It would skip a recipe's rounding, or take a shard for the whole, so such a loss is
refused unless it has read the weight within `rounded_weight`.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import patches, torch_private
from tpquant.linear import linear
from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.nn.shards import marked_slots

# For each head that `rounded_weight` has served: the output of that call of its model, or None until there is one.
_served: "weakref.WeakKeyDictionary[nn.Module, weakref.ref | None]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def rounded_weight(head: nn.Module, *, vouches: bool = True) -> Iterator[None]:
    """Gives a straight-through head its whole, quantized weight meanwhile. The gradient goes to the float one.

    Args:
        vouches: Whether the model's current call then counts as served.
    """
    layer = _layer_of(head)
    if layer is None or not hasattr(recipe := linear_fn_of(layer), "quantized") or marked_slots(layer):
        yield
        return
    table = torch_private.own_parameters(layer)
    originals = dict(table)
    table.update({name: _whole(value) for name, value in originals.items()})
    table["weight"] = recipe.quantized(table["weight"])
    try:
        yield
    finally:
        table.update(originals)
    if vouches:
        _served[layer] = None


def _whole(parameter: Tensor) -> Tensor:
    return parameter.full_tensor() if isinstance(parameter, DTensor) else parameter


def guard(model: nn.Module) -> None:
    """Hooks each language model in `model` whose head needs it, and peft's wrappers around one."""
    for module in model.modules():
        if _problem(_head_of(module)) and not torch_private.has_forward_hook(module, check_logits):
            module.register_forward_hook(check_logits)


def _head_of(module: Any) -> nn.Module | None:
    is_language_model = hasattr(module, "generate") and modules.is_transformers_model(module)
    return _layer_of(module.get_output_embeddings()) if is_language_model else None


def _layer_of(head: nn.Module | None) -> nn.Module | None:
    """Returns the linear layer whose weight `head.weight` is. peft's wrappers have one inside, or several copies."""
    if head is None or modules.is_linear(head):
        return head
    layers = [module for module in head.modules() if modules.is_linear(module) and hasattr(module, "weight")]
    return next((layer for layer in layers if layer.weight is getattr(head, "weight", None)), None)


def _problem(head: nn.Module | None) -> str | None:
    if head is None:
        return None
    if marked_slots(head):
        return "take this rank's shard for all of it. Leave the head out of the plan"
    return "skip its rounding. Leave the head out with filter_fn" if linear_fn_of(head) is not linear else None


@patches.never_compiled_alone
def check_logits(module: nn.Module, args: Any, output: Any) -> None:
    if not isinstance(output, Mapping) or "logits" in output or (head := _head_of(module)) is None:
        return
    if head in _served and ((seen := _served[head]) is None or seen() is output):
        _served[head] = weakref.ref(output)  # peft's wrapper sees the same output next
    elif problem := _problem(head):
        raise NotImplementedError(
            f"this call of the model gave no logits, so a fused loss has read the head's weight, and would {problem}, "
            "or compute the loss from the logits"
        )
