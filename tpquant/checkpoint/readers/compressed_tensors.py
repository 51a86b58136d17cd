"""Reads the tensors of the compressed-tensors format, which vLLM and transformers load."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Box, Nibbles, Quantized, Stored
from tpquant.checkpoint.readers.compressed_tensors_config import block_shape_of, check_scheme, element_of, groups_for
from tpquant.checkpoint.readers.parts import pop_part
from tpquant.checkpoint.readers.reordered import regrouped
from tpquant.formats.configs import PRESETS, format_of
from tpquant.formats.elements import FP4, INT4
from tpquant.formats.format import DIVISOR, ZERO_POINT, Format, float_rule
from tpquant.tensor.scales import as_bytes

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Packed:
    """int8 codes stored as `code + 128`, four to an int32."""

    words: Entry
    shape: tuple[int, ...]

    @staticmethod
    def of(entries: dict[str, Entry], words: Entry) -> "Packed":
        shape = tuple(pop_part(entries, words, words.name.removesuffix("packed") + "shape").read().tolist())
        if words.dtype != torch.int32 or words.shape != (*shape[:-1], -(-shape[-1] // 4)):
            raise ValueError(f"{words} has shape {list(words.shape)}, which does not pack 8-bit codes of {list(shape)}")
        return Packed(words, shape)

    def __str__(self) -> str:
        return str(self.words)

    def read(self, ranges: Box) -> Tensor:
        *rows, words = self.words.shape
        return self.words._replace(dtype=torch.int8, shape=(*rows, 4 * words)).read(ranges).bitwise_xor_(-128)


def packed_weight(entries: dict[str, Entry], words: Entry, block: tuple[int, int], format: Format) -> Quantized:
    """Returns the weight whose codes are stored as `weight_packed`."""

    def part(name: str) -> Entry:
        return pop_part(entries, words, words.name.removesuffix("packed") + name)

    if format.element == FP4:
        return Quantized(Nibbles(words), part("scale"), block, format, part("global_scale") if format.extra else None)
    if format.element != INT4:
        return Quantized(Packed.of(entries, words), part("scale"), block, format)
    *_, outputs, inputs = part("shape").read().tolist()
    zeros = Nibbles(part("zero_point"), dim=-2, size=outputs) if format.extra else None
    return Quantized(Nibbles(words, size=inputs), part("scale"), block, format, zeros)


def read(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    check_scheme(scheme)
    layers: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        layers[name.rpartition(".")[0]][name] = entry
    weights = {}
    # The status is no guide: published checkpoints have codes under "frozen".
    for module, parts in layers.items():
        prefix = module + "." if module else ""
        codes = parts.get(prefix + "weight_packed", parts.get(prefix + "weight"))
        if codes is not None and (codes.name.endswith("_packed") or codes.dtype in (torch.int8, E4M3)):
            weights[prefix + "weight"], left = _best_fit(parts, codes, prefix, groups_for(module, scheme))
            for name in parts.keys() - left:
                del entries[name]
        elif codes is not None and prefix + "weight_scale" in parts:
            raise _not_compressed(str(codes))
    if not weights and scheme.get("config_groups"):
        raise _not_compressed("this compressed-tensors checkpoint")
    return weights


def _not_compressed(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} still holds floats that its config says to round, and tpquant reads only codes. Save it with "
        "save_compressed=True, or for the float model remove quantization_config from its config.json"
    )


def _best_fit(
    parts: dict[str, Entry], codes: Entry, prefix: str, groups: list[Mapping[str, Any]]
) -> tuple[Quantized, set[str]]:
    """Returns the weight under the group that explains most of a layer's tensors, and the names of the rest.

    Writers have ordered overlapping targets in different ways, so the order only breaks ties.
    """
    fits, errors = [], []
    for group in groups:
        left = {name: entry for name, entry in parts.items() if entry is not codes}
        read_weight = _four_bit_weight if group["weights"].get("num_bits") == 4 else _byte_weight
        try:
            fits.append((read_weight(left, codes, prefix, group), set(left)))
        except (NotImplementedError, ValueError) as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    return min(fits, key=lambda fit: len(fit[1]))


def _byte_weight(entries: dict[str, Entry], entry: Entry, prefix: str, group: Mapping[str, Any]) -> Quantized:
    is_in_words = entry.name.endswith("_packed")
    if prefix + "weight_g_idx" in entries:
        raise NotImplementedError(f"{entry} has reordered groups (weight_g_idx), which tpquant reads only with 4 bits")
    if is_in_words and not group["weights"].get("symmetric", True):
        raise NotImplementedError(f"{entry} has zero points; tpquant reads symmetric 8-bit quantization")
    element = element_of(group["weights"])
    if (torch.int8 if is_in_words else entry.dtype) != element:
        raise ValueError(f"{entry} is {entry.dtype}, but the checkpoint's config says {element}")
    for part in ("weight_zero_point", "input_zero_point"):
        _require_symmetric(entries.pop(prefix + part, None))
    codes: Stored = Packed.of(entries, entry) if is_in_words else entry
    entries.pop(prefix + "weight_shape", None)
    scale = pop_part(entries, entry, prefix + "weight_scale")
    inputs, static = group.get("input_activations"), None
    if inputs and not inputs.get("dynamic"):
        if (calibrated := pop_part(entries, entry, prefix + "input_scale").read()).numel() != 1:
            raise NotImplementedError(f"{entry} has several static activation scales; tpquant takes one for a layer")
        static = calibrated.item()
    rule = "rceil" if scale.dtype in (torch.uint8, torch.float8_e8m0fnu) else "float"
    format = Format(element, rule, element_of(inputs) if inputs else None, static)
    weight = Quantized(codes, scale, block_shape_of(group["weights"]), format)
    weight.check_shapes()
    return weight


def _require_symmetric(zeros: Entry | None) -> None:
    """Raises unless all zero points are zero. Older writers store them under a symmetric scheme too."""
    if zeros is not None and as_bytes(zeros.read()).any():
        raise NotImplementedError(
            f"{zeros} has non-zero zero points; tpquant reads those only for int4 weights that are not symmetric"
        )


def _four_bit_weight(entries: dict[str, Entry], entry: Entry, prefix: str, group: Mapping[str, Any]) -> Quantized:
    args, block = group["weights"], block_shape_of(group["weights"])
    scale_dtype = pop_part(dict(entries), entry, prefix + "weight_scale").dtype
    if not entry.name.endswith("_packed") or block[0] != 1:
        raise NotImplementedError(f"{entry} has 4-bit codes that are not packed or share scales between rows")
    if args.get("type") != "float":
        format = Format(INT4, float_rule(scale_dtype), None, extra=None if args.get("symmetric", True) else ZERO_POINT)
    elif not args.get("symmetric", True):
        raise NotImplementedError(f"{entry} is FP4 with zero points, which tpquant does not read")
    elif scale_dtype == E4M3:
        format = Format(FP4, "e4m3", None, extra=DIVISOR)
    else:
        format = Format(FP4, format_of(PRESETS["mxfp4"]).scale_rule, None)
    if entry.dtype != (torch.int32 if format.element == INT4 else torch.uint8):
        raise ValueError(f"{entry} is {entry.dtype}, which does not pack the config's 4-bit {args.get('type', 'int')}s")
    weight = packed_weight(entries, entry, block, format)
    weight.check_shapes()
    _require_symmetric(entries.pop(prefix + "weight_zero_point", None))
    for part in ("scale", "zero_point", "global_scale") if group.get("input_activations") else ():
        entries.pop(f"{prefix}input_{part}", None)  # its inputs stay in float
    if args.get("actorder") in ("group", "dynamic", True) and prefix + "weight_g_idx" not in entries:
        raise ValueError(f"{entry} has reordered groups (actorder), but the checkpoint has no {prefix}weight_g_idx")
    return regrouped(weight, entries.pop(prefix + "weight_g_idx", None))
