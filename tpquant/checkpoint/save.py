"""Writes a model as a Hugging Face folder that does not depend on the world size."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant.checkpoint.hf import model_files, origin
from tpquant.checkpoint.io.progress import with_progress
from tpquant.checkpoint.io.safetensors_writer import ShardedWriter
from tpquant.checkpoint.io.staging import Stage, staged
from tpquant.checkpoint.writers import format_choice, native, overwriting, ownership
from tpquant.comm.agreement import failing_together, wait_for_all
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.shards import groups_of
from tpquant.parallel.state.state_dict import gather_slot
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.from_torchao import adopted

MAX_FILE_BYTES = 5_000_000_000
TIMEOUT_SECONDS = 30


def save(model: nn.Module, path: str | os.PathLike, *, timeout: float = TIMEOUT_SECONDS) -> None:
    """Saves a model, sharded or not. Every rank calls it; rank 0 writes, and holds one whole tensor at a time.

    A checkpoint already at `path` is replaced only once the new one is complete. No other file is lost.

    Args:
        timeout: Seconds to wait for the other ranks to call `save` too.
    """
    model = modules.unwrapped(model)
    prepare(model, "tpquant.save", timeout)
    write_checkpoint(model, Path(path))


def prepare(model: nn.Module, caller: str, timeout: float) -> None:
    """Refuses a model that would not open again, and waits for its other ranks."""
    if modules.has_peft_layers(model):
        raise ValueError(
            "this model has LoRA adapters or other peft layers; save those with save_pretrained, or merge them "
            "with merge_and_unload"
        )
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer and (method := quantizer.quantization_config.quant_method) not in ("tpquant", "torchao"):
        raise ValueError(
            f"from_pretrained gave this model the layers of {getattr(method, 'value', method)}, which only its "
            f"save_pretrained can write; to use {caller}, open the checkpoint with tpquant.load"
        )
    torch_private.reshard_fsdp(model)
    for group in groups_of(model):
        wait_for_all(group, caller, timeout)


@torch.no_grad()
def write_checkpoint(
    model: nn.Module,
    path: Path,
    get_tensor: Callable[[list[Slot]], Tensor] = lambda slots: gather_slot(slots[0]),
    *,
    extra_files: Mapping[str, bytes] | None = None,
    as_compressed_tensors: bool = True,
    max_file_bytes: int | None = None,
    writes: bool = True,
) -> None:
    """Writes the weights and all that goes with them.

    Args:
        get_tensor: Returns each whole tensor in turn. The model itself only has to say what there is.
        extra_files: More files that belong to these weights, by name.
        as_compressed_tensors: Use that format if it can hold the model.
        writes: False if this process only helps to gather.
    """
    groups = groups_of(model)
    holders = modules.stored_slots(model)
    is_source = origin.still_holds(model, path.expanduser())
    with contextlib.ExitStack() as cleanup:
        writer, config_groups = None, {}
        with failing_together(*groups):
            if writes and not any(group.rank for group in groups):
                config_groups = format_choice.compressed_tensors_groups(model, holders) if as_compressed_tensors else {}
                stage = cleanup.enter_context(staged(path))
                record = _write_model_files(model, stage, holders, config_groups, extra_files or {})
                metadata = native.file_metadata(holders) | ownership.metadata_for(record)
                names = [slot.fqn for slots in holders for slot in slots]
                writer = ShardedWriter(stage.folder, names, metadata, max_file_bytes or MAX_FILE_BYTES)
                cleanup.callback(writer.abandon)
        for slots in with_progress(holders, "Saving", groups):
            tensor = adopted(get_tensor(slots), slots[0].fqn)
            with failing_together(*groups):
                if tensor.is_meta:
                    raise ValueError(f"{slots[0].fqn} is on the meta device, so it has no values to save")
                if writer:
                    _write_weight(writer, slots, tensor, config_groups)
        with failing_together(*groups):
            if writer:
                writer.finish()
            cleanup.close()
    if writer:
        logger.info("saved %d weights to %s", len(holders), stage.target)
    if is_source:
        origin.remember(model, path.expanduser())


def _write_weight(
    writer: ShardedWriter, slots: list[Slot], tensor: Tensor, config_groups: format_choice.ConfigGroups
) -> None:
    # Other readers cannot tie quantized layers, so each of those gets a copy, and an embedding gets floats.
    for slot in slots if config_groups else slots[:1]:
        as_floats = bool(config_groups) and slot.fqn not in config_groups and isinstance(tensor, QuantizedTensor)
        writer.add(*native.write(slot.fqn, tensor.dequantize() if as_floats else tensor, config_groups.get(slot.fqn)))


def _write_model_files(
    model: Any,
    stage: Stage,
    holders: list[list[Slot]],
    config_groups: format_choice.ConfigGroups,
    extra_files: Mapping[str, bytes],
) -> dict[str, str]:
    """Writes all but the weights, and tells the stage which earlier files make way. Returns the files' digests."""
    config_files = {}
    if modules.is_transformers_model(model):
        config_files = model_files.configs(model, format_choice.config_changes(model, holders, config_groups))
        config_files |= model_files.remote_code(model) | dict(extra_files)
    is_quantized = format_choice.has_quantized_weight(holders)
    changes = overwriting.changes_for(model, stage.target, config_files, is_quantized=is_quantized)
    stage.removed.update(changes.removed)
    stage.set_aside.update(changes.set_aside)
    for name, content in changes.written.items():
        (stage.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (stage.folder / name).write_bytes(content)
    return changes.record
