"""Has peft treat a quantized or sharded base model as it treats a float one."""

from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import patches, torch_private
from tpquant.integrations import adapter_files
from tpquant.nn import fused_heads
from tpquant.nn.weights import dequantize_weights_
from tpquant.parallel.hooks import calls
from tpquant.parallel.state import adapters
from tpquant.parallel.state.held_shard import HeldShard, gathered
from tpquant.tensor import QuantizedTensor


def _as_floats(tensor: Tensor) -> Tensor:
    if isinstance(tensor, HeldShard):
        return gathered(HeldShard(_as_floats(tensor.local), tensor.region))
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def _inject_adapter(inject: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    result = inject(*args, **kwargs)
    adapters.follow_at_first_use(tuner.model)
    calls.install_on_wrapper(tuner, tuner.model)
    fused_heads.guard(tuner)
    return result


def _copy_a_module_to_train(update: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    """Dequantizes peft's copy of a module in `modules_to_save`, since training takes floats."""
    update(*args, **kwargs)
    dequantize_weights_(wrapper.modules_to_save)


def _adapter_state(get_state: Any, instance: None, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns an adapter's state as whole floats.

    peft stores the base weight of a head or an embedding beside its adapter. It gathers only DTensors.
    """
    return {name: _as_floats(value) for name, value in get_state(*args, **kwargs).items()}


def _forward_with_a_changed_parameter(forward: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Runs peft's wrapper of a stack of experts on a dequantized stack, since peft adapts it by adding to it."""
    table, name = torch_private.own_parameters(wrapper.get_base_layer()), wrapper.parameter_name
    stack = table.get(name)
    if not isinstance(stack, QuantizedTensor) or wrapper.disable_adapters:
        return forward(*args, **kwargs)
    with torch.no_grad():
        table[name] = nn.Parameter(stack.dequantize(), requires_grad=False)
    try:
        return forward(*args, **kwargs)
    finally:
        table[name] = stack


def _save_pretrained(save_pretrained: Any, model: Any, args: Any, kwargs: Any) -> Any:
    with adapter_files.recording(model.get_base_model()):
        return save_pretrained(*args, **kwargs)


patches.wrap_peft(
    inject_adapter=_inject_adapter,
    copy_module=_copy_a_module_to_train,
    adapter_state=_adapter_state,
    adapted_parameter=_forward_with_a_changed_parameter,
    save_pretrained=_save_pretrained,
)
patches.wrap_saving_a_file("peft.peft_model", adapter_files.save_file)
