"""One reader for each way that checkpoints store quantized weights."""

from collections.abc import Mapping
from typing import Any

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.formats import compressed_tensors, fine_grained_fp8, own, torchao
from tpquant.checkpoint.stored import Stored


def read_weights(
    entries: dict[str, Entry], metadata: Mapping[str, str], config: Mapping[str, Any]
) -> dict[str, Stored]:
    """Every tensor of a checkpoint by name, with each quantized weight's parts put together."""
    scheme = config.get("quantization_config") or config.get("compression_config") or {}
    method = scheme.get("quant_method")
    weights: Mapping[str, Stored] = {}
    if own.is_own(metadata):
        weights = own.read(entries, metadata)
    elif torchao.is_torchao(metadata):
        weights = torchao.read(entries, metadata)
    elif method in ("fp8", "mxfp8"):
        weights = fine_grained_fp8.read(entries, scheme)
    elif method == "compressed-tensors":
        weights = compressed_tensors.read(entries, scheme)
    elif scheme:
        raise NotImplementedError(
            f"this checkpoint is quantized with {method!r}, which tpquant does not read. It reads fp8, "
            "compressed-tensors and torchao checkpoints with 8-bit weights, and float ones"
        )
    return {**entries, **weights}
