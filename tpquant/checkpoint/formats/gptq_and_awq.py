"""GPTQ and AWQ checkpoints. Both store `qweight`, `qzeros` and `scales` with the inputs first."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.formats.reordered import regrouped
from tpquant.checkpoint.stored import Box, Nibbles, Quantized, companion
from tpquant.checkpoint.views import transposed
from tpquant.formats.elements import INT4
from tpquant.formats.format import ZERO_POINT, Format, float_rule

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read_gptq(entries: Mapping[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    layout = str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()
    if scheme.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise NotImplementedError(f"this GPTQ checkpoint has the layout {layout!r}; tpquant reads gptq and gptq_v2")
    if (scheme.get("meta") or {}).get("rotation") or scheme.get("rotation") or scheme.get("adapter"):
        raise NotImplementedError("this GPTQ checkpoint has a rotation or an adapter, which tpquant does not read")

    def unpack(words: Entry, zeros: Entry, outputs: int) -> tuple[Nibbles, Nibbles]:
        own_zeros = _ZerosLessOne(zeros, size=outputs, added=1) if layout == "gptq" else Nibbles(zeros, size=outputs)
        return Nibbles(words, dim=0), own_zeros

    return _read(entries, "GPTQ", scheme.get("bits"), scheme.get("group_size"), unpack)


def read_awq(entries: Mapping[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    layout = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
    if layout != "gemm" or scheme.get("backend") == "llm-awq":
        raise NotImplementedError(f"this AWQ checkpoint has the layout {layout!r} or is llm-awq's; tpquant reads gemm")
    if scaled := next((entry for name, entry in entries.items() if name.endswith(".act.scales")), None):
        raise NotImplementedError(f"{scaled} rescales an activation function, which tpquant does not read")

    def unpack(words: Entry, zeros: Entry, outputs: int) -> tuple[Nibbles, Nibbles]:
        return Nibbles(words, size=outputs, places=_AWQ_PLACES), Nibbles(zeros, size=outputs, places=_AWQ_PLACES)

    bits, group_size = scheme.get("bits", scheme.get("w_bit")), scheme.get("group_size", scheme.get("q_group_size"))
    return _read(entries, "AWQ", bits, group_size, unpack)


def _read(
    entries: Mapping[str, Entry],
    method: str,
    bits: int | None,
    group_size: int | None,
    unpack: Callable[[Entry, Entry, int], tuple[Nibbles, Nibbles]],
) -> dict[str, Quantized]:
    if bits not in (4, None):
        raise NotImplementedError(f"this {method} checkpoint has {bits}-bit weights; tpquant reads 4-bit ones")
    weights = {}
    for name, words in entries.items():
        if name.rpartition(".")[2] != "qweight":
            continue
        prefix = name.removesuffix("qweight")
        zeros, scales = (companion(entries, words, prefix + part) for part in ("qzeros", "scales"))
        groups, outputs = scales.shape
        if words.dtype != torch.int32 or zeros.shape != (groups, -(-outputs // 8)):  # a layer can have its own width
            raise NotImplementedError(f"{words} is not packed as eight 4-bit codes to an int32, which tpquant reads")
        codes, zero_points = unpack(words, zeros, outputs)
        inputs = codes.shape[0]
        size = group_size if group_size and group_size > 0 and -(-inputs // group_size) == groups else inputs // groups
        format = Format(INT4, float_rule(scales.dtype), None, extra=ZERO_POINT)
        weight = Quantized(
            transposed(codes), transposed(scales), (1, size if groups > 1 else 0), format, transposed(zero_points)
        )
        weights[prefix + "weight"] = regrouped(weight, entries.get(prefix + "g_idx"))
    return weights


class _ZerosLessOne(Nibbles):
    """Version 1 stores each zero point less one."""

    def read(self, ranges: Box) -> Tensor:
        zeros = super().read(ranges)
        if not zeros.all():
            warnings.warn(
                "this GPTQ v1 checkpoint has zero points of 0. Some packers, AutoGPTQ among them, damaged the "
                "neighbouring zero points when they wrote one, so check this model's quality",
                stacklevel=1,  # one place, so that it is shown once
            )
        return zeros
