"""Finds the blocks whose layers read one input, so that a GPU quantizes that input once in eager mode.

A model that is pickled whole names the two hooks, so they keep their names and this module's.
"""

from typing import Any

import torch
from torch import nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant.kernels.cuda import siblings
from tpquant.tensor.quantized import QuantizedTensor

_SIBLING_NAMES = [
    {"q_proj", "k_proj", "v_proj"},
    {"query", "key", "value"},
    {"q", "k", "v"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"wi_0", "wi_1"},
]


def share_inputs_(model: nn.Module) -> None:
    if not torch.cuda.device_count():  # the hooks would cost a small model's decode step 3% on a CPU, for nothing
        return
    for module in model.modules():
        if _is_block_of_siblings(module) and not torch_private.has_forward_hook(module, after_block):
            module.register_forward_pre_hook(before_block, with_kwargs=True)
            module.register_forward_hook(after_block, always_call=True)


def before_block(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():  # a compiled graph has its siblings merged instead
        return
    # Under inference mode a write in place leaves no trace, and only transformers' blocks are known to make none.
    if not torch.is_inference_mode_enabled() or package_of(type(module)) == "transformers":
        siblings.start_sharing((*args, *kwargs.values()))


def after_block(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if not torch.compiler.is_compiling():
        siblings.stop_sharing()


def _is_block_of_siblings(module: nn.Module) -> bool:
    """An attention or an MLP. A module that is both may add to its input in place between the two."""
    quantizing = {name for name, child in module.named_children() if _quantizes_its_input(child)}
    return sum(names <= quantizing for names in _SIBLING_NAMES) == 1


def _quantizes_its_input(module: nn.Module) -> bool:
    weight = torch_private.stored_local(torch_private.own_parameters(module).get("weight"))  # type: ignore[arg-type]
    return isinstance(weight, QuantizedTensor) and weight.format.activations is not None
