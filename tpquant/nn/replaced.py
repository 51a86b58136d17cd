"""Points an optimizer at the parameters that have replaced those it was built with."""

import functools
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from tpquant._support import patches, torch_private

# For each replaced parameter that something still holds: its module, its attribute there, and its full name.
_places = WeakTensorKeyDictionary()
_count = 0


def note(parameter: Tensor, module: nn.Module, attribute: str, name: str) -> None:
    global _count
    _watch_optimizers()
    _places[parameter] = weakref.ref(module), attribute, name
    _count += 1


@functools.cache
def _watch_optimizers() -> None:
    patches.before_every_optimizer_step(follow)
    patches.before_using_an_optimizer(follow)


def follow(optimizer: Optimizer, *unused: Any) -> None:
    """Swaps the optimizer's replaced parameters for the model's. Their state goes along, still unsharded."""
    if optimizer.__dict__.get("_tpquant_followed") != (_count, len(optimizer.param_groups)):
        patches.outside_the_graph(_swap)(optimizer)


def current(parameter: Tensor) -> Tensor:
    """Returns what the model now has in this parameter's place."""
    if parameter not in _places:
        return parameter
    module, attribute, _ = _places[parameter]
    return getattr(module(), attribute, parameter)


def _swap(optimizer: Optimizer) -> None:
    lists = [group["params"] for group in optimizer.param_groups]
    stale = [(held, index, old) for held in lists for index, old in enumerate(held) if current(old) is not old]
    for _, _, old in stale:
        if old.requires_grad and _is_quantized(current(old)):
            raise RuntimeError(
                f"this optimizer holds {_places[old][2]}, which has been quantized since and cannot be trained. Build "
                "the optimizer from the parameters that require a gradient now, or use quantize_for_training_"
            )
    for held, index, old in stale:
        held[index] = current(old)
        if old in optimizer.state:
            optimizer.state[held[index]] = optimizer.state.pop(old)
        if old.requires_grad:
            old.register_hook(functools.partial(_refuse_gradient, _places[old][2]))
        optimizer.__dict__.pop("_tpquant_prepared_groups", None)
    optimizer.__dict__["_tpquant_followed"] = _count, len(lists)


def _refuse_gradient(name: str, grad: Tensor) -> None:
    raise RuntimeError(
        f"{name} was sharded, but another module still uses it whole, and the optimizer no longer trains that. "
        "Shard a module that holds all the layers that are tied"
    )


def _is_quantized(parameter: Tensor) -> bool:
    return type(torch_private.stored_local(parameter)).dequantize is not Tensor.dequantize
