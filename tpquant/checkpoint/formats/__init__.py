"""One reader for each way that checkpoints store quantized weights."""

from collections.abc import Mapping
from typing import Any

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.formats import compressed_tensors, fine_grained_fp8, own, torchao
from tpquant.checkpoint.stored import Stored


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
    method = scheme.get("quant_method") or ("compressed-tensors" if "config_groups" in scheme else None)
    if own.is_own(metadata):
        return own.read(entries, metadata)
    if torchao.is_torchao(metadata):
        return torchao.read(entries, metadata)
    if method in ("fp8", "mxfp8"):
        return fine_grained_fp8.read(entries, scheme)
    if method == "compressed-tensors":
        return compressed_tensors.read(entries, scheme)
    if scheme:
        raise NotImplementedError(
            f"this checkpoint is quantized with {method!r}, which tpquant does not read. It reads fp8, "
            "compressed-tensors and torchao checkpoints with 8-bit weights, and float ones"
        )
    return {}
