"""Refuses peft's adapters that compute with a rounded layer's weight, where they would have to call the layer."""

from collections.abc import Iterable

from torch import nn

from tpquant.nn.modules import Slot

# By peft's package names. Each calls the layer, or for experts is given their rounded values.
_CALLING_THE_LAYER = {"lora", "adalora", "ia3", "loha", "lokr", "vera"}


def check_adapters(model: nn.Module, rounded: Iterable[list[Slot]], *, is_straight_through: bool = False) -> None:
    """Raises unless the adapters on these weights work once the weights are rounded.

    A quantized weight refuses by itself what it cannot do. A straight-through one would be taken for its floats.
    """
    names = {slot.module: slot.fqn for slots in rounded for slot in slots}
    for wrapper in model.modules():
        package = type(wrapper).__module__.split(".")
        if package[:2] != ["peft", "tuners"] or not hasattr(type(wrapper), "get_base_layer"):
            continue
        if (name := names.get(wrapper.get_base_layer())) is None:  # type: ignore[operator]
            continue
        if any(getattr(wrapper, "use_dora", {}).values()):
            raise refusal("DoRA", name)
        if package[2] == "trainable_tokens":
            raise refusal("trainable_token_indices", name)
        if is_straight_through and package[2] not in _CALLING_THE_LAYER:
            raise NotImplementedError(
                f"peft's {package[2]} may read {name} itself, and skip its straight-through rounding. Use LoRA, or "
                "tpquant.quantize_ for the frozen base"
            )


def refusal(method: str, weight: str) -> NotImplementedError:
    return NotImplementedError(
        f"{method} computes with {weight} as floats, so that cannot be quantized or straight-through. Use plain LoRA "
        'or modules_to_save, or keep the layer in float, with filter_fn, config="none" or --quant none'
    )
