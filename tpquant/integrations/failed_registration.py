"""Refuses the uses of a library that need tpquant's registration with it, if that has failed. The rest still works.

torchao needs nothing here: it refuses a config that was not registered. Nor does TRL: see nn/fused_heads.py.
"""

from typing import Any, NoReturn

from torch import nn

from tpquant._support import patches, torch_private
from tpquant.parallel.styles.base import site_of
from tpquant.tensor import QuantizedTensor


def refuse_uses(integration: str, library: str, cause: Exception) -> None:
    def refuse() -> NoReturn:
        raise RuntimeError(
            f"this needs tpquant's support for {library}, which does not fit the installed release ({cause!r}); "
            f"upgrade tpquant or {library}"
        ) from cause

    def before_adapting(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if type(parent).__module__.startswith("peft.") and child is not None and _is_quantized_or_sharded(child):
            refuse()

    def before_building(parent: Any, name: str, child: nn.Module | None) -> None:
        scheme = getattr(vars(parent).get("config"), "quantization_config", None)
        if isinstance(scheme, dict) and scheme.get("quant_method") == "tpquant":
            refuse()  # transformers would skip a method that it does not know, and leave the weights random

    def before_saving(save_pretrained: Any, model: nn.Module, args: Any, kwargs: Any) -> Any:
        return refuse() if _is_quantized_or_sharded(model) else save_pretrained(*args, **kwargs)

    if integration in ("peft_support", "peft_merging"):
        patches.before_adding_a_submodule(before_adapting)
    elif integration == "hf_quantizer":
        patches.before_adding_a_submodule(before_building)
    elif integration == "hf_saving":
        patches.wrap_save_pretrained(before_saving)


def _is_quantized_or_sharded(model: nn.Module) -> bool:
    weights = map(torch_private.stored_local, model.parameters())
    return any(isinstance(weight, QuantizedTensor) for weight in weights) or any(map(site_of, model.modules()))
