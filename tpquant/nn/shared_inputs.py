"""Has attention and MLP blocks share their input in eager mode, so that a GPU quantizes it once for their layers.

This uses hooks and not the dispatcher, whose reference cycle would keep a deleted model's weights on the GPU until the
next garbage collection. kernels/cuda/shared_inputs.py does the sharing.
"""

from typing import Any

import torch
from torch import nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant.kernels.cuda import shared_inputs
from tpquant.nn import dispatch
from tpquant.nn.state import state_of
from tpquant.tensor.quantized import QuantizedTensor

_NAMES_THAT_READ_ONE_INPUT = [
    {"q_proj", "k_proj", "v_proj"},
    {"query", "key", "value"},
    {"q", "k", "v"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"wi_0", "wi_1"},
]
# Their hooks and modules do not write to a block's input between two of its layers.
_KNOWN_PACKAGES = {"tpquant", "torch", "transformers", "kernels", "peft", "accelerate"}


def share_inputs_(model: nn.Module) -> None:
    """Puts the two hooks on each block whose layers quantize one input."""
    if not torch.cuda.device_count():  # the hooks would cost a small model's decode step 3% on a CPU, for nothing
        return
    for module in model.modules():
        if _is_one_block(module) and not torch_private.has_forward_hook(module, after_block):
            module.register_forward_pre_hook(before_block, with_kwargs=True)
            module.register_forward_hook(after_block, always_call=True, prepend=True)


def before_block(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():  # a compiled graph has its layers merged instead
        shared_inputs.start_sharing(() if _may_write_unseen(module) else (*args, *kwargs.values()))


def after_block(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if not torch.compiler.is_compiling():
        shared_inputs.stop_sharing()


def _may_write_unseen(block: nn.Module) -> bool:
    """Returns whether code that runs in the block could change its input without torch counting the write.

    Hooks often write through `.data`, which is never counted. Under inference mode no write is.
    """
    pre_hooks, _ = torch_private.forward_hook_tables(block)  # its forward hooks run after the sharing has stopped
    if len(pre_hooks) > 1 and not all(map(_is_known, pre_hooks.values())):
        return True
    inner = torch_private.descendants(block)
    if any(map(_has_unknown_hook, filter(torch_private.has_hooks, inner))):
        return True
    return torch.is_inference_mode_enabled() and any(map(_has_unknown_forward, (block, *inner)))


def _is_known(code: Any) -> bool:
    return code is None or package_of(code) in _KNOWN_PACKAGES


def _has_unknown_hook(module: nn.Module) -> bool:
    hooks = *torch_private.forward_pre_hooks(module), *torch_private.forward_hooks(module)
    return not all(_is_known(hook.function) for hook in hooks)


def _has_unknown_forward(module: nn.Module) -> bool:
    if "forward" in vars(module):
        site = state_of(module).site
        if not (_is_known(dispatch.patched_forward(module)) and _is_known(site and site.style)):
            return True
    return not (_is_known(type(module)) and _is_known(type(module).forward))


def _is_one_block(module: nn.Module) -> bool:
    """Returns whether it is an attention or an MLP. One that is both may add to its input in place between the two."""
    quantizing = {name for name, child in module.named_children() if _quantizes_its_input(child)}
    return sum(names <= quantizing for names in _NAMES_THAT_READ_ONE_INPUT) == 1


def _quantizes_its_input(module: nn.Module) -> bool:
    weight = torch_private.stored_local(torch_private.own_parameters(module).get("weight"))  # type: ignore[arg-type]
    return isinstance(weight, QuantizedTensor) and weight.format.activations is not None
