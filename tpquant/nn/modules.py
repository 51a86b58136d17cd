"""Recognizes the kinds of module that hold weights, without importing the libraries that define them."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.nn import replaced

# What transformers' models call their cache, in their arguments and their output.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


class Slot(NamedTuple):
    """One place where a parameter is held."""

    module: nn.Module
    attribute: str
    fqn: str

    def get(self) -> nn.Parameter:
        return getattr(self.module, self.attribute)


def slots_by_parameter(model: nn.Module) -> list[list[Slot]]:
    """Returns, for each parameter, every place that holds it. Tied weights have several."""
    slots: dict[int, list[Slot]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for attribute, parameter in torch_private.own_parameters(module).items():
            if parameter is not None:
                slots[id(parameter)].append(Slot(module, attribute, join(prefix, attribute)))
    return list(slots.values())


def replace(slots: list[Slot], value: Tensor) -> None:
    """Puts `value` in these places. An optimizer that holds the parameter that was there follows."""
    if isinstance(old := slots[0].get(), nn.Parameter):
        replaced.note(old, *slots[0])
    for slot in slots:
        setattr(slot.module, slot.attribute, value)


def with_attributes_of(old: Tensor, new: Tensor) -> Tensor:
    """Gives a new parameter what a user has set on the one that it stands for, such as `no_weight_decay`."""
    for name, value in vars(old).items() if type(old) is nn.Parameter else ():
        setattr(new, name, value)
    return new


def stored_slots(model: nn.Module) -> list[list[Slot]]:
    """Returns the parameters and buffers that belong in a checkpoint, under the names that they have there."""
    saved = set(map(plain_name, model.state_dict(keep_vars=True)))
    buffers = [[slot_named(model, fqn)] for fqn, _ in model.named_buffers() if plain_name(fqn) in saved]
    holders = slots_by_parameter(model) + buffers
    return [[slot._replace(fqn=plain_name(slot.fqn)) for slot in slots] for slots in holders]


def plain_name(fqn: str) -> str:
    """Returns a name without the parts that `torch.compile` and activation checkpointing add by wrapping a module."""
    return ".".join(part for part in fqn.split(".") if part not in torch_private.WRAPPED_MODULE_NAMES)


def is_adapter_part(fqn: str) -> bool:
    """Whether this names one of the two small layers of peft's LoRA."""
    return not {"lora_A", "lora_B"}.isdisjoint(fqn.split("."))


def has_peft_layers(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def slot_named(model: nn.Module, fqn: str) -> Slot:
    owner, _, attribute = fqn.rpartition(".")
    return Slot(model.get_submodule(owner), attribute, fqn)


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module inside any wrappers of `torch.compile` and activation checkpointing."""
    inner = [child for name, child in module.named_children() if name in torch_private.WRAPPED_MODULE_NAMES]
    return unwrapped(inner[0]) if inner else module


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def common_ancestor(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".") for name in names))
    return ".".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels))


def kind_of(name: str) -> str:
    """Returns a name with `*` for each index, which is what repeated layers have in common."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(module, "base_model_prefix") and hasattr(module, "config")


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer."""
    return hasattr(module, "nf") and any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its class computes a matmul and adds a bias, and nothing more."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ in ("Conv1D", "FalconLinear")


def author_of(module: nn.Module) -> type:
    """Returns the class whose `forward` runs. FSDP and parametrizations make subclasses that have none."""
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def forward_signature(module: nn.Module) -> inspect.Signature:
    """Returns the signature of its class's `forward`, without `self`, whatever has been set on the instance."""
    forward: Any = type(module).forward
    return inspect.signature(forward.__get__(module) if hasattr(forward, "__get__") else forward)


def is_layer(module: nn.Module | None) -> bool:
    return module is not None and (is_linear(module) or isinstance(module, nn.Embedding))


def is_experts(module: nn.Module) -> bool:
    """Whether it is one of transformers' stacks of experts."""
    is_stack = getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    return is_stack and (hasattr(module, "is_transposed") or takes_every_token(module))


def takes_every_token(experts: nn.Module) -> bool:
    """Whether each expert gets all tokens, already weighted, with zeros for those not routed to it, as in Llama 4."""
    return type(experts).__name__ == "Llama4TextExperts"


def is_gated_experts(module: nn.Module) -> bool:
    """Experts of the usual kind: `gate_up_proj` is all gate rows and then all up rows, with no bias."""
    usual = {"has_gate": True, "is_concatenated": True, "has_bias": False, "has_post_expert_norm": False}
    return (
        is_experts(module)
        and not stores_transposed(module)
        and all(getattr(module, flag, value) == value for flag, value in usual.items())
    )


def stores_transposed(module: nn.Module) -> bool:
    """Whether weights are `[..., inputs, outputs]`."""
    return is_conv1d(module) or (is_experts(module) and bool(getattr(module, "is_transposed", True)))


def weight_names(module: nn.Module) -> list[str]:
    """Returns the names of the module's parameters that can be quantized: a layer's weight, or stacks of weights."""
    if is_linear(module) or isinstance(module, nn.Embedding):
        return ["weight"]
    if hasattr(module, "kernel_size"):
        return []  # a convolution's three dims are no stack
    return [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
