"""One reader for each way that checkpoints store quantized weights.

A reader removes from `entries` each tensor that it understands, and checks each key of the config.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Stored
from tpquant.checkpoint.readers import compressed_tensors, fine_grained_fp8, fp4, gptq_and_awq, native, torchao

_READERS: dict[str, Callable[[dict[str, Entry], Mapping[str, Any]], Mapping[str, Stored]]] = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fine_grained_fp8.read,
    "mxfp8": fine_grained_fp8.read,
    "gptq": gptq_and_awq.read_gptq,
    "awq": gptq_and_awq.read_awq,
    "mxfp4": fp4.read_gpt_oss,
    "modelopt": fp4.read_modelopt,
}


def read_weights(
    entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]
) -> dict[str, Stored]:
    """Returns every tensor of a checkpoint by name, with a quantized weight in place of its parts."""
    others = dict(entries)
    try:
        weights = _read_quantized(others, metadata, scheme)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        folder = next(iter(entries.values())).file.parent
        raise ValueError(f"the description of the quantized weights in {folder} is damaged: {error!r}") from error
    return {**others, **weights}


def _read_quantized(
    entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]
) -> Mapping[str, Stored]:
    if native.is_native(metadata):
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
