"""One reader for each way that checkpoints store quantized weights.

A reader removes from `entries` each tensor that it understands, and checks each key of the config.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from tpquant.checkpoint.io.files import Entry
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Quantized, Stored
from tpquant.checkpoint.readers import compressed_tensors, fine_grained_fp8, fp4, gptq_and_awq, native, torchao
from tpquant.nn import modules
from tpquant.tensor.scales import as_bytes

_READERS: dict[str, Callable[[dict[str, Entry], Mapping[str, Any]], Mapping[str, Stored]]] = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fine_grained_fp8.read,
    "mxfp8": fine_grained_fp8.read,
    "gptq": gptq_and_awq.read_gptq,
    "awq": gptq_and_awq.read_awq,
    "mxfp4": fp4.read_gpt_oss,
    "modelopt": fp4.read_modelopt,
}
_QUANTIZATION_PARAMETER = re.compile(r"[._](scales?|scale_inv|scale_2|zero_point|qzeros|g_idx|amax)$")


def read_weights(
    entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]
) -> dict[str, Stored]:
    """Every tensor of a checkpoint by name, with a quantized weight in place of its parts."""
    others = dict(entries)
    try:
        weights = _read_quantized(others, metadata, scheme)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        folder = next(iter(entries.values())).file.parent
        raise ValueError(f"the description of the quantized weights in {folder} is damaged: {error!r}") from error
    return {**others, **weights}


def check_nothing_is_left(weights: Mapping[str, Stored], unused: Collection[str]) -> None:
    """Refuses a tensor that neither a reader nor the model has a use for, if it may bear on a weight that is used."""
    used = [name for name in weights if name not in unused]
    quantized_layers = {modules.parent_of(name) for name in used if views.quantization_of(weights[name])}
    used_modules = {module for name in used for module in _ancestors(name)}
    for name in sorted(unused) if quantized_layers else ():
        stored, owners = weights[name], _ancestors(name)
        is_in_a_layer = owners[0] in quantized_layers or not quantized_layers.isdisjoint(owners[:-1])
        is_a_parameter = _QUANTIZATION_PARAMETER.search(name) and not used_modules.isdisjoint(owners[:2])
        if isinstance(stored, Entry) and (is_in_a_layer or is_a_parameter) and not _is_a_zero_bias(stored):
            raise NotImplementedError(
                f"tpquant does not understand {stored}, which may change what a quantized layer computes. Load the "
                "float model, and quantize it with tpquant"
            )


def transposed_for_conv1d(model: nn.Module, weights: Mapping[str, Stored]) -> dict[str, Stored]:
    """The weights of GPT-2's `Conv1D` layers that were stored as an `nn.Linear`'s, with their inputs first again."""
    # A checkpoint's names and the model's can differ by the base model's prefix.
    layers = [f".{modules.plain_name(name)}" for name, module in model.named_modules() if modules.is_conv1d(module)]
    turned: dict[str, Stored] = {}
    for name, weight in weights.items() if layers else ():
        own_layer = f".{modules.parent_of(name)}"
        if not isinstance(weight, Quantized) or not any(n.endswith(own_layer) or own_layer.endswith(n) for n in layers):
            continue
        if weight.is_stored_as_linear:
            turned[name] = views.transposed(weight)
        elif weight.format.activations is not None:
            raise NotImplementedError(
                f"{weight} is a Conv1D's weight with its scales along the inputs, and has quantized activations, which "
                "tpquant does not read. Load the float model, and quantize it with tpquant"
            )
    return turned


def _ancestors(name: str) -> list[str]:
    """The modules that hold a tensor, from its own to the root."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _is_a_zero_bias(entry: Entry) -> bool:
    """GPTQ's packers give one to each layer that had none."""
    return entry.name.endswith("bias") and not as_bytes(entry.read()).any()


def _read_quantized(
    entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]
) -> Mapping[str, Stored]:
    if native.is_own(metadata):
        return native.read(entries, metadata, scheme)
    if torchao.is_torchao(metadata):
        return torchao.read(entries, metadata, scheme)
    if not scheme:
        return {}
    method = scheme.get("quant_method") or ("compressed-tensors" if "config_groups" in scheme else None)
    method = "modelopt" if "quant_algo" in scheme else method
    if method not in _READERS:
        raise NotImplementedError(
            f"this checkpoint is quantized with {method!r}, which tpquant does not read. It reads "
            f"{', '.join(_READERS)} and torchao checkpoints, and float ones"
        )
    return _READERS[method](entries, scheme)
