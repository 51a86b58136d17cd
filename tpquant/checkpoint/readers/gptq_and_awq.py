"""GPTQ and AWQ checkpoints. Both store `qweight`, `qzeros` and `scales` with the inputs first."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Box, Nibbles, Quantized
from tpquant.checkpoint.lazy.views import Permuted, Reshaped, transposed
from tpquant.checkpoint.readers.keys import AUTO_ROUND_NOTES, EVERY_NAME, GPTQ_FAMILY_NOTES, any_of, check_keys
from tpquant.checkpoint.readers.parts import pop_part
from tpquant.checkpoint.readers.reordered import regrouped
from tpquant.formats.elements import INT4
from tpquant.formats.format import ZERO_POINT, Format, float_rule

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_ONE_IN_EACH_NIBBLE = 0x11111111
_LAST_CHECKED_GPTQMODEL = (7, 7)  # every release up to this one subtracts from whole words
_LAYER_KEYS = {
    **GPTQ_FAMILY_NOTES,
    **AUTO_ROUND_NOTES,
    **any_of("bits w_bit wbits group_size q_group_size zero_point"),  # the stored shapes are checked against these
    "data_type": ("int", "int_sym", "int_asym"),
    "pack_dtype": ("int32", "torch.int32"),
}
_KEYS = {
    **_LAYER_KEYS,
    **any_of("checkpoint_format format version is_marlin_format"),
    "dynamic": {EVERY_NAME: {**_LAYER_KEYS, **any_of("fallback failsafe gptaq foem hessian")}},
}


def read_gptq(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    layout = str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()
    if scheme.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise NotImplementedError(f"this GPTQ checkpoint has the layout {layout!r}; tpquant reads gptq and gptq_v2")
    meta = scheme.get("meta") or {}
    if meta.get("rotation") or scheme.get("rotation") or scheme.get("adapter"):
        raise NotImplementedError("this GPTQ checkpoint has a rotation or an adapter, which tpquant does not read")
    check_keys(scheme, _KEYS)
    release = re.search(r"gptqmodel:(\d+)\.(\d+)", str(meta.get("quantizer")).lower())
    has_borrows = release is not None and tuple(map(int, release.groups())) <= _LAST_CHECKED_GPTQMODEL

    def unpack(words: Entry, zeros: Entry, outputs: int) -> tuple[Nibbles, Nibbles]:
        restore = functools.partial(_version_1_zeros, zeros, has_borrows) if layout == "gptq" else None
        return Nibbles(words, dim=0), Nibbles(zeros, size=outputs, restore=restore)

    if (bits := scheme.get("bits")) not in (4, 8, None):
        raise NotImplementedError(f"this GPTQ checkpoint has {bits}-bit weights; tpquant reads those of 4 and 8 bits")
    return _read(entries, scheme.get("group_size"), unpack, byte_zero_point=127 if layout == "gptq" else 128)


def read_awq(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    layout = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
    if layout != "gemm" or scheme.get("backend") == "llm-awq":
        raise NotImplementedError(f"this AWQ checkpoint has the layout {layout!r} or is llm-awq's; tpquant reads gemm")
    if scaled := next((entry for name, entry in entries.items() if name.endswith(".act.scales")), None):
        raise NotImplementedError(f"{scaled} rescales an activation function, which tpquant does not read")
    check_keys(scheme, _KEYS)

    def unpack(words: Entry, zeros: Entry, outputs: int) -> tuple[Nibbles, Nibbles]:
        return Nibbles(words, size=outputs, places=_AWQ_PLACES), Nibbles(zeros, size=outputs, places=_AWQ_PLACES)

    if (bits := scheme.get("bits", scheme.get("w_bit"))) not in (4, None):
        raise NotImplementedError(f"this AWQ checkpoint has {bits}-bit weights; tpquant reads 4-bit ones")
    return _read(entries, scheme.get("group_size", scheme.get("q_group_size")), unpack)


def _read(
    entries: dict[str, Entry],
    group_size: int | None,
    unpack: Callable[[Entry, Entry, int], tuple[Nibbles, Nibbles]],
    byte_zero_point: int | None = None,
) -> dict[str, Quantized]:
    """Returns the weights. `byte_zero_point` is what a symmetric 8-bit layer stores, if the method has such layers."""
    weights = {}
    for name in [name for name in entries if name.rpartition(".")[2] == "qweight"]:
        words, prefix = entries.pop(name), name.removesuffix("qweight")
        zeros, scales = (pop_part(entries, words, prefix + part) for part in ("qzeros", "scales"))
        (groups, outputs), order = scales.shape, entries.pop(prefix + "g_idx", None)
        # A layer can have its own width, which shows in how many words its zero points take.
        if words.dtype == torch.int32 and zeros.shape == (groups, -(-outputs // 8)):
            codes, zero_points = map(transposed, unpack(words, zeros, outputs))
            format = Format(INT4, float_rule(scales.dtype), None, extra=ZERO_POINT)
            block = _block(codes.shape[-1], groups, group_size)
            weight = Quantized(codes, transposed(scales), block, format, zero_points, is_stored_as_linear=True)
            weights[prefix + "weight"] = regrouped(weight, order)
        elif words.dtype == torch.int32 and zeros.shape == (groups, -(-outputs // 4)) and byte_zero_point:
            if (zeros.read().view(torch.uint8)[:, :outputs] != byte_zero_point).any():
                raise NotImplementedError(f"{words} has zero points; tpquant reads symmetric 8-bit quantization")
            weights[prefix + "weight"] = _byte_weight(words, scales, order, group_size)
        else:
            raise NotImplementedError(
                f"{words} is not packed as eight 4-bit codes to an int32 (or GPTQ's four bytes), which tpquant reads"
            )
    return weights


def _block(inputs: int, groups: int, group_size: int | None) -> tuple[int, int]:
    size = group_size if group_size and group_size > 0 and -(-inputs // group_size) == groups else inputs // groups
    return 1, size if groups > 1 else 0


def _byte_weight(words: Entry, scales: Entry, order: Entry | None, group_size: int | None) -> Quantized:
    codes, format = _Bytes(words), Format(torch.int8, "float", None)
    block = _block(codes.shape[-1], scales.shape[0], group_size)
    weight = Quantized(codes, transposed(scales), block, format, is_stored_as_linear=True)
    if regrouped(weight, order) is not weight:
        raise NotImplementedError(f"{words} has reordered groups (desc_act), which tpquant reads only with 4 bits")
    return weight


@dataclass(frozen=True)
class _Bytes:
    """int8 codes `[outputs, inputs]`, stored as `code + 128` in int32 words `[inputs / 4, outputs]`."""

    words: Entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[1], 4 * self.words.shape[0]

    def __str__(self) -> str:
        return str(self.words)

    def read(self, ranges: Box) -> Tensor:
        stored = self.words._replace(dtype=torch.int8, shape=(*self.words.shape, 4))
        return Reshaped([Permuted([stored], (1, 0, 2))], self.shape).read(ranges) ^ -128


def _version_1_zeros(zeros: Entry, has_borrows: bool, words: Tensor) -> Tensor:
    """Returns the true zero points of GPTQ v1, which stores each less one.

    A zero point of 0 becomes 15. GPTQModel then borrows from the next one in the word, AutoGPTQ overwrites all later
    ones, and others do neither.
    """
    is_fifteen = words & words >> 1 & words >> 2 & words >> 3
    if not has_borrows and (is_fifteen & _ONE_IN_EACH_NIBBLE >> 4).any():  # the last of a word has no next one
        raise ValueError(
            f"{zeros} has a zero point of 0, beside which writers of GPTQ v1 change or destroy other zero points, and "
            "meta.quantizer in its config names no writer that tpquant knows. Use a symmetric or a gptq_v2 checkpoint"
        )
    return words + _ONE_IN_EACH_NIBBLE
