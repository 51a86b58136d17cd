"""Has peft treat a quantized or sharded base model as it treats a float one."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import patches, torch_private
from tpquant.checkpoint.hf.adapter import PREFIX
from tpquant.integrations import adapter_files
from tpquant.nn import adapted, fused_heads, modules, state
from tpquant.nn.modules import Slot
from tpquant.nn.rollback import restoring_on_error
from tpquant.nn.weights import dequantize_weights_, is_quantized
from tpquant.parallel.hooks import calls
from tpquant.parallel.state import adapters
from tpquant.parallel.state.held_shard import HeldShard, gathered
from tpquant.parallel.state.state_dict import gather_slot
from tpquant.parallel.styles.base import site_of
from tpquant.tensor import QuantizedTensor
from tpquant.training.convert import remove_recipes_, round_weights_
from tpquant.training.straight_through import straight_through_config


def _as_floats(tensor: Tensor) -> Tensor:
    if isinstance(tensor, HeldShard):
        return gathered(HeldShard(_as_floats(tensor.local), tensor.region))
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def _is_rounded(slot: Slot) -> bool:
    return is_quantized(slot.get()) or straight_through_config(slot) is not None


def _is_split(module: nn.Module) -> bool:
    return (site := site_of(module)) is not None and bool(site.layouts) and site.group.size > 1


def _rounded(slot: Slot, whole: Tensor) -> Tensor:
    """Returns the whole of a quantized or straight-through weight as the `QuantizedTensor` that it computes with."""
    if isinstance(whole, QuantizedTensor):
        return whole
    quantized = state.state_of(slot.module).linear_fn.quantized
    return quantized(whole.mT).mT if modules.stores_transposed(slot.module) else quantized(whole)


def _start_dora(update_layer: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Refuses before DoRA takes its first norms of the weight."""
    layer = kwargs["base_layer"]
    if _is_rounded(Slot(layer, "weight", "weight")):
        raise adapted.refusal("DoRA", f"the weight of {layer}")
    return update_layer(*args, **kwargs)


def _inject_adapter(inject: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    model = tuner.model
    is_ours = any(_is_rounded(slots[0]) or site_of(slots[0].module) for slots in modules.slots_by_parameter(model))
    with restoring_on_error(model) if is_ours else contextlib.nullcontext():  # only peft knows which layers it takes
        result = inject(*args, **kwargs)
        holders = modules.slots_by_parameter(model)
        adapted.check_adapters(model, [slots for slots in holders if is_quantized(slots[0].get())])
        in_training = [slots for slots in holders if straight_through_config(slots[0])]
        adapted.check_adapters(model, in_training, is_straight_through=True)
        adapters.check_adapted_parameters(model, _is_split)
    adapters.follow_at_first_use(tuner.model)
    calls.install_on_wrapper(tuner, tuner.model)
    fused_heads.guard(tuner)
    return result


def _copy_a_module_to_train(update: Any, wrapper: Any, args: Any, kwargs: Any) -> None:
    """Makes peft's copy of a module in `modules_to_save` a float one, which starts from the rounded values."""
    update(*args, **kwargs)
    for copy in wrapper.modules_to_save.values():
        if any(straight_through_config(slots[0]) for slots in modules.slots_by_parameter(copy)):
            is_trained = any(parameter.requires_grad for parameter in copy.parameters())
            round_weights_(copy)
            dequantize_weights_(copy, is_trained)
            remove_recipes_(copy)
    dequantize_weights_(wrapper.modules_to_save)


def _adapter_state(get_state: Any, instance: None, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns an adapter's state as whole floats.

    peft stores the base weight of a head or an embedding beside its adapter. It gathers only DTensors.
    """
    return {name: _as_floats(value) for name, value in get_state(*args, **kwargs).items()}


def _set_adapter_state(set_state: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Passes over a stored base weight that has the rounded values already. A second rounding could change them."""
    call = inspect.signature(set_state).bind(*args, **kwargs)
    holders, given = modules.slots_by_parameter(call.arguments["model"]), call.arguments["peft_model_state_dict"]
    slots = {modules.plain_name(slot.fqn).removeprefix(PREFIX): slot for tied in holders for slot in tied}

    def is_held(name: str, value: Tensor) -> bool:
        slot = slots.get(name.removeprefix(PREFIX))
        if slot is None or not _is_rounded(slot) or type(value) is not Tensor or slot.get().is_meta:
            return False
        with torch.no_grad():
            return torch.equal(_as_floats(_rounded(slot, gather_slot(slot))).to(value), value)

    call.arguments["peft_model_state_dict"] = {name: x for name, x in given.items() if not is_held(name, x)}
    return set_state(*call.args, **call.kwargs)


@contextlib.contextmanager
def _as_if_quantized(layer: nn.Module) -> Iterator[None]:
    """Gives a straight-through module its quantized weights meanwhile, in place of its recipe."""
    table, recipe = torch_private.own_parameters(layer), state.state_of(layer).linear_fn
    slots = [Slot(layer, name, name) for name in modules.weight_names(layer)]
    originals = {slot.attribute: slot.get() for slot in slots}
    if any(weight.requires_grad for weight in originals.values()):
        raise NotImplementedError(f"this straight-through {type(layer).__name__} has an adapter; freeze its weights")
    table.update({slot.attribute: nn.Parameter(_rounded(slot, slot.get()), requires_grad=False) for slot in slots})
    state.update_state(layer, linear_fn=None)
    try:
        yield
    finally:
        table.update(originals)
        state.update_state(layer, linear_fn=recipe)


def _forward_with_a_changed_parameter(forward: Any, wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Runs peft's wrapper of a stack of experts on a dequantized stack, since peft adapts it by adding to it."""
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    if not wrapper.disable_adapters and straight_through_config(Slot(layer, name, name)):
        with _as_if_quantized(layer):
            return _forward_with_a_changed_parameter(forward, wrapper, args, kwargs)
    table = torch_private.own_parameters(layer)
    stack = table.get(name)
    is_on_one_rank = isinstance(stack, DTensor) and stack.device_mesh.size() == 1 and not stack.requires_grad
    if stack is None or not (isinstance(stack, QuantizedTensor) or is_on_one_rank) or wrapper.disable_adapters:
        return forward(*args, **kwargs)
    with torch.no_grad():
        table[name] = nn.Parameter(_as_floats(torch_private.local_tensor(stack)), requires_grad=False)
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
    set_adapter_state=_set_adapter_state,
    start_dora=_start_dora,
    adapted_parameter=_forward_with_a_changed_parameter,
    save_pretrained=_save_pretrained,
)
patches.wrap_saving_a_file("peft.peft_model", adapter_files.save_file)
