"""What `load(exact=True)` does to a checkpoint: its integer weights keep their codes, and get int16 activations.

Each decision is made from whole stored tensors, before the model is sharded, so it is the same on every rank and at
every world size.
"""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant.checkpoint.hf import model_config
from tpquant.checkpoint.hf.checkpoint import Checkpoint
from tpquant.checkpoint.hf.matching import Match
from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Quantized, Stored
from tpquant.checkpoint.readers import reordered
from tpquant.formats import casts, units
from tpquant.formats.configs import PRESETS, Config, block_of, format_of, resolve
from tpquant.formats.elements import FP4, INT4, element_of
from tpquant.formats.format import OFFSET, Format
from tpquant.formats.grid import weight_grid
from tpquant.kernels.interface import linear_spec
from tpquant.nn import modules
from tpquant.parallel.styles import Rowwise, name_of
from tpquant.parallel.styles.base import site_of
from tpquant.parallel.styles.blocks import Gather
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.queries import is_exact

_ACTIVATION_PARAMETERS = ("input_scale", "input_zero_point", "input_global_scale")
_REMEDY = "Load it without exact, or load the float model with an exact preset such as int8-exact"


def has_exact_sums(format: Format, block: tuple[int, int]) -> bool:
    return linear_spec(weight_grid(2, block), format).exact


def check_config(config: str | Config, source: str = "") -> None:
    """Raises unless this config makes exact layers. `source` says where it came from, if not from the caller."""

    def is_exact_config(config: Config) -> bool:
        return has_exact_sums(format_of(config), block_of(config))

    if not is_exact_config(resolve(config)):
        presets = ", ".join(name for name, preset in PRESETS.items() if is_exact_config(preset))
        subject = f"{source}{config!r}, which" if source else repr(config)
        raise ValueError(f"{subject} sums in floats, so it cannot be exact. The exact presets are {presets}")


def without_activations(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a compressed-tensors checkpoint as a weight-only one, so that it is not refused for its activations."""
    scheme = model_config.quantization_scheme(checkpoint.folder, checkpoint.config)
    if checkpoint.is_native or not isinstance(groups := scheme.get("config_groups"), Mapping):
        return checkpoint
    groups = {
        name: {**group, "input_activations": None} if isinstance(group, Mapping) else group
        for name, group in groups.items()
    }
    layers = [name.removesuffix("weight_scale") for name in checkpoint.entries if name.endswith("weight_scale")]
    dropped = {layer + name for layer in layers for name in _ACTIVATION_PARAMETERS}
    return checkpoint._replace(
        config=checkpoint.config | {"quantization_config": {**scheme, "config_groups": groups}},
        entries={name: entry for name, entry in checkpoint.entries.items() if name not in dropped},
    )


def with_exact_weights(match: Match) -> Match:
    """Returns the match with each quantized weight in an exact format, or raises. It reads no codes."""
    sources = {slots[0].fqn: match.source_of(slots) for slots in modules.stored_slots(match.model)}
    converted = {
        id(part): _exact_weight(part, match.checkpoint.is_native)
        for source in sources.values()
        for part in _quantized_parts(source)
    }
    exact_sources = {name: _with_parts(source, converted) for name, source in match.sources.items()}
    changes = {name: _checked_rounding(name, _with_parts(source, converted)) for name, source in sources.items()}
    if rounded := {name: change for name, change in changes.items() if change}:
        message = "exact sums round the scales of %d weights, which moves no value by more than %.2g"
        logger.info(message, len(rounded), max(rounded.values()))
    return match._replace(sources=exact_sources, quantized=list(converted.values()))


def check_has_quantized_weights(match: Match) -> None:
    """Raises if a checkpoint that is loaded with no config would stay in float."""
    if not match.quantized and not any(_quantized_layers(match.model)):
        raise floats_error(match.checkpoint.base)


def floats_error(repository: Repository) -> ValueError:
    return ValueError(
        f"{repository} holds floats, and only quantized layers are exact. Name an exact preset, such as int8-exact. "
        "For floats that are only batch-invariant, call tpquant.invariant_"
    )


def check_styles(model: nn.Module) -> None:
    """Raises if a sharded model's plan has the ranks round their parts of a sum before they add them."""
    for site in filter(None, map(site_of, model.modules())):
        if type(site.style) is Gather or (isinstance(site.style, Rowwise) and site.style.local):
            raise ValueError(
                f"the plan gives {site.name or 'the model'} the style {name_of(site.style)}, which adds floats across "
                "the ranks, so it cannot be exact. Use colwise and rowwise"
            )


def check_layers(model: nn.Module) -> None:
    """Raises if a loaded model has a quantized layer that sums in floats after all."""
    for slot, weight in _quantized_layers(model):
        if not weight.grid.axes[-2 if modules.stores_transposed(slot.module) else -1].is_input:
            raise ValueError(f"{slot.fqn} cannot be exact: it was quantized as its own transpose. {_REMEDY}")
        if not is_exact(weight):
            raise ValueError(f"{slot.fqn} cannot be exact: {weight} sums in floats. {_REMEDY}")


def _quantized_layers(model: nn.Module) -> Iterator[tuple[modules.Slot, QuantizedTensor]]:
    for slot in (slot for slots in modules.slots_by_parameter(model) for slot in slots):
        weight = torch_private.stored_local(slot.get())
        if isinstance(weight, QuantizedTensor) and not isinstance(slot.module, nn.Embedding):
            yield slot, weight


def _quantized_parts(source: Stored) -> list[Quantized]:
    return [leaf for leaf in views.leaves(source) if isinstance(leaf, Quantized)]


def _with_parts(source: Stored, converted: Mapping[int, Quantized]) -> Stored:
    if isinstance(source, views.View):
        return dataclasses.replace(source, parts=[_with_parts(part, converted) for part in source.parts])
    return converted.get(id(source), source)


def _exact_weight(weight: Quantized, is_native: bool) -> Quantized:
    if is_native and has_exact_sums(weight.format, weight.block):
        return weight  # it goes on giving the bits that it gave before it was saved
    if obstacle := _obstacle(weight.format):
        raise ValueError(f"{weight} is {obstacle}, which cannot be exact: only sums of integers are. {_REMEDY}")
    format = weight.format._replace(activations=torch.int16, static_scale=None)
    if format.element != INT4:
        format = format._replace(scale_rule="float")  # which holds powers of two as well
    return dataclasses.replace(weight, format=format, unit_bits=units.unit_bits(format, weight.block[1]))


def _obstacle(format: Format) -> str | None:
    """Returns the name of a format whose values are not integers times a scale."""
    if format.element == FP4:
        return "NVFP4" if format.extra else "MXFP4"
    if not element_of(format.element).is_integer:
        return "FP8" if format.scale_rule == "float" else "MXFP8"
    return "int4 with float offsets" if format.extra == OFFSET else None


def _checked_rounding(name: str, source: Stored) -> float:
    """Returns the most that rounding its scales to whole units moves a value of this weight. Raises if that matters.

    A stack is judged as a whole, so that an expert with almost nothing in it does not count.
    """
    parts = [part for part in _quantized_parts(source) if part.unit_bits]
    if not parts:
        return 0.0
    element, bits, inputs = parts[0].format.element, parts[0].unit_bits, max(part.shape[-1] for part in parts)
    largest, error = torch.stack([_largest_scale_and_error(part) for part in parts]).amax(0)
    steps = 15 if element == INT4 else 128  # the most that a code can lie from its zero point
    peak, limit = steps * largest.item(), units.largest_weight(bits, inputs)
    if peak >= limit:
        raise ValueError(
            f"{name} cannot be exact: its scales allow weights of {peak:.3g}, and exact sums over groups hold those "
            f"below {limit:.3g}. {_REMEDY}"
        )
    # Below this, the int8 weight would sum in floats once it is saved and loaded again.
    is_tiny = element != INT4 and 0 < element_of(element).largest * largest < units.smallest_weight(bits, element)
    if is_tiny or not units.are_close(largest.double() + error, largest.double()):
        raise ValueError(
            f"{name} cannot be exact: its scales are at most {largest:.3g}, which is too fine for exact sums over "
            f"groups. Those count them in units of 2^-{bits}. {_REMEDY}"
        )
    return steps * error.item()


def _largest_scale_and_error(weight: Quantized) -> Tensor:
    stored = reordered.by_group(weight.scale)
    scale = stored.read(views.everything(stored))
    scale = casts.scale_values(scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale)
    if not scale.isfinite().all():
        raise ValueError(f"{stored} holds NaN or infinity")
    if not scale.numel():
        return scale.new_zeros(2)
    return torch.stack([scale.abs().max(), (units.nearest(scale, weight.unit_bits) - scale).abs().max()])
