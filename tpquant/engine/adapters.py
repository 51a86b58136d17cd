"""Refuses peft's adapters that a `Generator` cannot run. A step lays tokens of many requests in one row."""

from typing import Any

from torch import nn

# Each changes a layer's output for a token from that token alone.
_PER_TOKEN = {
    *("ADALORA", "ADAMSS", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA"),
    *("HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF", "PACA", "PEANUT", "PSOFT", "PVERA"),
    *(
        "RANDLORA",
        "ROAD",
        "SHIRA",
        "SUPERTUNING",
        "TINYLORA",
        "TRAINABLE_TOKENS",
        "UNILORA",
        "VBLORA",
        "VERA",
        "WAVEFT",
    ),
}


def check_adapters(model: nn.Module) -> None:
    """Raises for one that adds tokens or looks at a whole sequence, as prompt tuning does."""
    module: Any
    for module in model.modules():
        if "peft_config" not in vars(module) and not hasattr(type(module), "peft_config"):
            continue
        for name, config in module.peft_config.items():
            if config.peft_type.value not in _PER_TOKEN:
                kind = config.peft_type.value
            elif getattr(config, "alora_invocation_tokens", None) and _is_active(model, name):
                kind = "activated LoRA"
            else:
                continue
            raise ValueError(
                f"a Generator takes adapters that treat each token alone, such as LoRA, but {name!r} is {kind}. "
                "Call the model's own generate"
            )


def _is_active(model: nn.Module, name: str) -> bool:
    layers: list[Any] = [module for module in model.modules() if "lora_variant" in vars(module)]
    return any(name in layer.active_adapters for layer in layers)
