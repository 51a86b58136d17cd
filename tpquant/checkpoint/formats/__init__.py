"""One reader for each way that checkpoints store quantized weights."""

from collections.abc import Callable, Mapping
from typing import Any

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.formats import compressed_tensors, fine_grained_fp8, fp4, gptq_and_awq, own, torchao
from tpquant.checkpoint.stored import Stored

_READERS: dict[str, Callable[[Mapping[str, Entry], Mapping[str, Any]], Mapping[str, Stored]]] = {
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
    """Every tensor of a checkpoint by name, with each quantized weight's parts put together."""
    try:
        weights = _read_quantized(entries, metadata, scheme)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        folder = next(iter(entries.values())).file.parent
        raise ValueError(f"the description of the quantized weights in {folder} is damaged: {error!r}") from error
    return {**entries, **weights}


def _read_quantized(
    entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]
) -> Mapping[str, Stored]:
    if own.is_own(metadata):
        return own.read(entries, metadata)
    if torchao.is_torchao(metadata):
        return torchao.read(entries, metadata)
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
