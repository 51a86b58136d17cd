"""Records how an adapter's base was quantized, and quantizes a base in that way again.

An adapter learns to correct the very weights that it sees, rounding errors included. The record is in the metadata of
the adapter's own weights file, so no copy leaves it behind. docs/saving.md specifies it.
"""

import contextlib
import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from tpquant._support import torch_private
from tpquant.checkpoint.hf import adapter, file_choice, matching, model_config
from tpquant.checkpoint.hf.matching import Match
from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.io.json_files import parse_json
from tpquant.checkpoint.io.safetensors_reader import Entry, read_headers
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.writers.native import layout_of
from tpquant.formats.configs import Config, block_of, config_of, format_of
from tpquant.formats.elements import dtype_name
from tpquant.formats.format import Format
from tpquant.nn import modules
from tpquant.nn.adapted import check_adapters
from tpquant.nn.modules import Slot
from tpquant.nn.state import state_of
from tpquant.nn.weights import quantize_weights_
from tpquant.tensor import QuantizedTensor
from tpquant.training.straight_through import straight_through_config

MERGED = "tpquant_merged_adapter"  # in the config of a model whose floats are a quantized base plus an adapter
_KEY = "tpquant_base"
_OVERRIDE = "To use the adapter on other weights all the same, name a preset, or none"


class Quantization(NamedTuple):
    """How one weight was quantized."""

    format: Format
    block: tuple[int, int]
    dtype: torch.dtype  # of the floats that were rounded
    is_calibrated: bool


Record = dict[str, Quantization]  # by `name_of` each weight


def name_of(slot: Slot) -> str:
    """Returns a weight's name in the base model. A copy in `modules_to_save` keeps that part, without its adapter."""
    return re.sub(r"\bmodules_to_save\.[^.]+", "modules_to_save", adapter.name_in_base(modules.plain_name(slot.fqn)))


def metadata_for(base: nn.Module) -> dict[str, str]:
    """Returns the record for an adapter's file, or nothing for a float base. It needs no other rank."""
    names: dict[Quantization, list[str]] = defaultdict(list)
    for slots in modules.slots_by_parameter(base):
        if not modules.is_adapter_part(slots[0].fqn) and (quantization := _quantization_of(slots)):
            names[quantization] += map(name_of, slots)
    groups = [_fields(quantization) | {"weights": weights} for quantization, weights in names.items()]
    return {_KEY: json.dumps(groups)} if groups else {}


def _quantization_of(slots: list[Slot]) -> Quantization | None:
    weight = torch_private.stored_local(slots[0].get())
    if isinstance(weight, QuantizedTensor):
        is_calibrated = any(state_of(slot.module).is_calibrated for slot in slots)
        return Quantization(weight.format.as_configured(), layout_of(weight)[0], weight.dtype, is_calibrated)
    if (config := straight_through_config(slots[0])) is None:
        return None
    return Quantization(format_of(config), block_of(config), weight.dtype, is_calibrated=False)


def _fields(quantization: Quantization) -> dict[str, Any]:
    format = quantization.format
    return {
        "element": dtype_name(format.element),
        "scale_rule": format.scale_rule,
        "activations": dtype_name(format.activations),
        "static_scale": format.static_scale,
        "extra": format.extra,
        "block": quantization.block,
        "dtype": dtype_name(quantization.dtype),
        "calibrated": quantization.is_calibrated,
    }


def read(adapter_files: Sequence[Path]) -> Record:
    """Returns the record among an adapter's config and weights. It is empty for no adapter, or a float base."""
    if not adapter_files or (text := read_headers(adapter_files[-1])[1].get(_KEY)) is None:
        return {}
    where = f"the metadata {_KEY} of {adapter_files[-1]}"
    try:
        return {name: found for group in parse_json(text, where) for name, found in _parsed(**group).items()}
    except (AttributeError, TypeError) as error:
        raise ValueError(f"this tpquant cannot read {where} ({error}); upgrade it. {_OVERRIDE}") from error


def has_merged_floats(repository: Repository) -> bool:
    """Whether quantizing its model would round away part of an adapter, which was merged into a quantized base."""
    base = file_choice.base_of(repository)
    fields = file_choice.config_fields(base, is_needed=False)
    return bool(fields.get(MERGED)) and not model_config.quantization_scheme(base.folder, fields)


def trained_dtype(adapter_files: Sequence[Path]) -> torch.dtype | None:
    """Returns the dtype that most of the base had in training, if that is recorded."""
    with contextlib.suppress(ValueError):  # a named config is the way past a record that cannot be read
        for dtype, _ in Counter(quantization.dtype for quantization in read(adapter_files).values()).most_common(1):
            return dtype
    return None


def _parsed(
    weights: list[str],
    element: str,
    activations: str | None,
    block: list[int],
    dtype: str,
    calibrated: bool,
    **rest: Any,
) -> Record:
    format = Format(getattr(torch, element), activations=activations and getattr(torch, activations), **rest)  # type: ignore[arg-type]
    rows, cols = block
    return dict.fromkeys(weights, Quantization(format, (rows, cols), getattr(torch, dtype), calibrated))


def without_record(file: Path) -> bytes:
    """Returns the contents of one of an adapter's files, for a copy that goes beside other base weights.

    The record is left there, empty, so that the adapter still keeps its dtype.
    """
    metadata = dict(read_headers(file)[1]) if file.suffix == ".safetensors" else {}
    if _KEY not in metadata:
        return file.read_bytes()
    return safetensors.torch.save(safetensors.torch.load_file(file), metadata | {_KEY: "[]"})


def has_int16_activations(record: Record) -> bool:
    """Whether a quantized checkpoint would have been loaded with `exact=True` to give this base."""
    return {quantization.format.activations for quantization in record.values()} == {torch.int16}


def add_adapter(match: Match, record: Record) -> Match:
    """Does `matching.add_adapter`, but reads each quantized weight from the base, and keeps the adapter's dtype.

    peft stores an adapted head's or embedding's weight beside the adapter, as floats that were rounded already.
    """
    if not (files := match.checkpoint.adapter_files):
        return match
    base = {slot.fqn: match.source_of(slots) for slots in modules.stored_slots(match.model) for slot in slots}
    match = matching.add_adapter(match)
    holders = modules.stored_slots(match.model)
    kept = {
        slot.fqn: base[name]
        for slots in holders
        for slot in slots
        if (name := name_of(slot)) in record and name in base
    }
    match = match._replace(sources=match.sources | kept)
    check_adapters(match.model, [slots for slots in holders if views.quantization_of(match.source_of(slots))])
    for slots in holders if _KEY in read_headers(files[-1])[1] else ():
        if name_of(slots[0]) not in base and "modules_to_save" not in slots[0].fqn.split("."):
            _keep_precision(slots, match)
    return match


def _keep_precision(slots: list[Slot], match: Match) -> None:
    """Widens one of an adapter's own weights to its stored dtype. peft trains them in float32 on any base."""
    old = slots[0].get()
    stored = [part.dtype for part in views.leaves(match.source_of(slots)) if isinstance(part, Entry)]
    if isinstance(old, nn.Parameter) and old.is_floating_point():
        dtype = functools.reduce(torch.promote_types, stored, old.dtype)
        modules.replace(slots, nn.Parameter(old.detach().to(dtype), old.requires_grad))


def still_to_quantize(match: Match, record: Record) -> Record:
    """Returns the record of the weights that are stored as floats. Raises if the others are not as recorded."""
    left = dict(record)
    for slots in modules.stored_slots(match.model) if record else ():
        stored, wanted = views.quantization_of(match.source_of(slots)), record.get(name_of(slots[0]))
        if stored is None or wanted is None:
            continue
        if (stored.format.element, stored.format.activations) != (wanted.format.element, wanted.format.activations):
            raise ValueError(
                f"the adapter was trained on {name_of(slots[0])} in {_spelled(wanted.format)}, but {stored} is in "
                f"{_spelled(stored.format)}. {_OVERRIDE}"
            )
        for slot in slots:
            left.pop(name_of(slot), None)
    return left


def configs_of(record: Record) -> dict[str, Config]:
    """Returns the config that quantizes each float weight as recorded, or raises."""
    configs: dict[str, Config] = {}
    for name, quantization in record.items():
        if quantization.is_calibrated or (config := config_of(quantization.format, quantization.block)) is None:
            how = "calibrated" if quantization.is_calibrated else "another library's"
            raise ValueError(
                f"the adapter was trained on {how} codes for {name}, which its float base does not give again. Save "
                f"the quantized base with tpquant.save, and name that as base_model_name_or_path. {_OVERRIDE}"
            )
        configs[name] = config
    return configs


def quantize_as_recorded_(model: nn.Module, configs: Mapping[str, Config]) -> None:
    """Quantizes a model's weights, with or without the adapter in it."""
    chosen: dict[Config, list[list[Slot]]] = defaultdict(list)
    unused = {name for name in configs if "modules_to_save" not in name.split(".")}  # those may be another adapter's
    for slots in modules.slots_by_parameter(model):
        unused -= set(map(name_of, slots))
        if config := next(filter(None, map(configs.get, map(name_of, slots))), None):
            chosen[config].append(slots)
    if unused:
        raise ValueError(
            f"the adapter was trained on a base with {min(unused)}, which this {type(model).__name__} lacks"
        )
    for config, holders in chosen.items():
        quantize_weights_(model, holders, config)


def _spelled(format: Format) -> str:
    return f"{dtype_name(format.element)} with {dtype_name(format.activations) or 'float'} activations"
