"""Matches a checkpoint to a model: finds the stored tensor that each parameter and buffer comes from.

All names and shapes are checked here. No weight is read, except to see whether tied ones are equal.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpquant.checkpoint import readers
from tpquant.checkpoint.hf import adapter, checks, model_config, origin, skeleton
from tpquant.checkpoint.hf.checkpoint import Checkpoint
from tpquant.checkpoint.hf.skeleton import Skeleton
from tpquant.checkpoint.io.file_names import GENERATION_CONFIG
from tpquant.checkpoint.io.json_files import read_json
from tpquant.checkpoint.io.safetensors_reader import Entry, read_headers
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Quantized, Stored
from tpquant.checkpoint.readers import native
from tpquant.nn import modules
from tpquant.nn.modules import Slot

_CUSTOM_GENERATE = "custom_generate/generate.py"


class Match(NamedTuple):
    """A model, and where its values are stored."""

    checkpoint: Checkpoint
    model: Any
    sources: dict[str, Stored]  # by the model's names
    quantized: list[Quantized]  # the weights that are stored quantized

    def source_of(self, slots: list[Slot]) -> Stored:
        return checks.source_of(slots, self.sources, self.checkpoint.folder)


def build_model(checkpoint: Checkpoint, dtype: torch.dtype | None, trust_remote_code: bool = False) -> Match:
    """Has transformers build the checkpoint's model on the meta device, and matches it."""
    fields = native.retied(checkpoint.config, checkpoint.metadata)
    config, model_class = model_config.parse(checkpoint.base, fields, trust_remote_code)
    entries = dict(checkpoint.entries)
    for file in filter(None, map(checkpoint.base.file, type(config).extra_files)):
        entries |= read_headers(file)[0]
    on_disk = _stored_weights(checkpoint, entries)
    built = skeleton.build(model_class, config, on_disk, dtype)
    if transposed := _transposed_for_conv1d(built.model, on_disk):  # only the model tells which they are
        on_disk |= transposed
        built = skeleton.build(model_class, config, on_disk, dtype)
    _tie(built.model, native.tied_names(checkpoint.metadata))
    _set_up_generation(built.model, checkpoint, trust_remote_code)
    if not checkpoint.is_native:
        return _checked_match(checkpoint, built.model, on_disk, built)
    # Our files have the model's names and layouts, which transformers may take for old ones and convert.
    _untie_where_stored_apart(built.model, on_disk)
    return _checked_match(checkpoint, built.model, on_disk, None)


def match_model(checkpoint: Checkpoint, model: nn.Module, dtype: torch.dtype | None) -> Match:
    """Matches a model that the user built, and casts it to `dtype`."""
    on_disk = _stored_weights(checkpoint, checkpoint.entries)
    on_disk |= _transposed_for_conv1d(model, on_disk)
    converted = None if checkpoint.is_native else skeleton.build_like(model, on_disk)
    _untie_where_stored_apart(model, _sources(on_disk, converted))
    match = _checked_match(checkpoint, model, on_disk, converted)
    if dtype is not None:
        model.to(dtype)
    return match


def match_shapes(checkpoint: Checkpoint, model: nn.Module) -> Match:
    """Matches a model to ones that take no memory, for a checkpoint whose weights were not downloaded."""
    slots = (slot for tied in modules.stored_slots(model) for slot in tied)
    ones = {slot.fqn: torch.ones((), dtype=slot.get().dtype).expand(slot.get().shape) for slot in slots}
    return Match(checkpoint, model, {name: views.InMemory(tensor, name) for name, tensor in ones.items()}, [])


def add_adapter(match: Match) -> Match:
    """Injects the checkpoint's peft adapter into the model, if it has one."""
    if not match.checkpoint.adapter_files:
        return match
    sources = adapter.add(match.model, match.sources, *match.checkpoint.adapter_files)
    checks.check_complete(match.model, sources, {}, match.checkpoint.folder)
    return match._replace(sources=sources)


def _stored_weights(checkpoint: Checkpoint, entries: dict[str, Entry]) -> dict[str, Stored]:
    scheme = model_config.quantization_scheme(checkpoint.folder, checkpoint.config)
    return readers.read_weights(entries, checkpoint.metadata, scheme)


def _sources(on_disk: dict[str, Stored], converted: Skeleton | None) -> dict[str, Stored]:
    return on_disk | converted.sources if converted else on_disk


def _checked_match(checkpoint: Checkpoint, model: Any, on_disk: dict[str, Stored], converted: Skeleton | None) -> Match:
    """Checks that model and checkpoint fit, and records the model's origin.

    Args:
        converted: transformers' renamings and fusions of the tensors on disk, if they apply.
    """
    sources = _sources(on_disk, converted)
    checks.check_complete(model, sources, converted.misshapen if converted else {}, checkpoint.folder)
    checks.check_all_used(model, sources, on_disk, converted.unexpected if converted else None, checkpoint.folder)
    if repository := checkpoint.tokenizer_repository:
        origin.remember(model, repository.folder, fetched=not repository.hub_id or repository.is_hub_reachable)
    return Match(checkpoint, model, sources, list(filter(None, map(views.quantization_of, on_disk.values()))))


def _transposed_for_conv1d(model: nn.Module, weights: Mapping[str, Stored]) -> dict[str, Stored]:
    """Returns the `Conv1D` weights that were stored as an `nn.Linear`'s, with their inputs first again."""
    # A checkpoint's names and the model's can differ by the base model's prefix.
    layers = [f".{modules.plain_name(name)}" for name, module in model.named_modules() if modules.is_conv1d(module)]
    transposed: dict[str, Stored] = {}
    for name, weight in weights.items() if layers else ():
        owner = f".{modules.parent_of(name)}"
        if not isinstance(weight, Quantized) or not any(n.endswith(owner) or owner.endswith(n) for n in layers):
            continue
        if weight.is_stored_as_linear:
            transposed[name] = views.transposed(weight)
        elif weight.format.activations is not None:
            raise NotImplementedError(
                f"{weight} is a Conv1D's weight with its scales along the inputs, and has quantized activations, which "
                "tpquant does not read. Load the float model, and quantize it with tpquant"
            )
    return transposed


def _tie(model: nn.Module, groups: list[list[str]]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for group in groups:
        names = [name for name in group if name in parameters]
        for name in names[1:]:
            modules.replace([modules.slot_named(model, name)], parameters[names[0]])


def _untie_where_stored_apart(model: nn.Module, sources: Mapping[str, Stored]) -> None:
    """Unties the holders of a tied weight whose names have different stored values."""
    for slots in modules.stored_slots(model):
        copies: list[tuple[Stored, Tensor]] = []
        for slot in (slot for slot in slots if len(slots) > 1 and slot.fqn in sources):
            stored, tied = sources[slot.fqn], slot.get()
            value = next((value for other, value in copies if views.have_equal_values(stored, other)), None)
            if value is None:
                value = nn.Parameter(tied.detach(), tied.requires_grad) if copies else tied
                copies.append((stored, value))
            modules.replace([slot], value)


def _set_up_generation(model: Any, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    if not model.can_generate():
        return
    base, generation_config = checkpoint.base, model_config.import_transformers().GenerationConfig
    if file := base.file(GENERATION_CONFIG):
        model.generation_config = generation_config.from_dict(read_json(file))
    else:
        model.generation_config = generation_config.from_model_config(dict(checkpoint.config))
    if trust_remote_code and base.top.file(_CUSTOM_GENERATE):
        generate = model.load_custom_generate(
            base.hub_id or base.root, True, revision=base.commit, **base.options.access
        )
        model.generate = functools.partial(generate, model=model)
