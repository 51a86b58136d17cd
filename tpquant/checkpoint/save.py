"""Writes a model as a Hugging Face folder that does not depend on the world size."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpquant import _torch, modules
from tpquant.checkpoint import files
from tpquant.checkpoint.formats import compressed_tensors, own
from tpquant.checkpoint.hub import model_folder
from tpquant.checkpoint.progress import with_progress
from tpquant.checkpoint.staging import staged
from tpquant.comm.agreement import failing_together, wait_for_all
from tpquant.layout import groups_of, slot_region
from tpquant.modules import Slot
from tpquant.parallel.state import gather_slot
from tpquant.tensor.from_torchao import adopted
from tpquant.tensor.quantized import QuantizedTensor, dtype_name

MAX_FILE_BYTES = 5_000_000_000
_TOKENIZER_FILES = (
    "*token*.json",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",
)


def save(model: nn.Module, path: str | os.PathLike, *, timeout: float = 30) -> None:
    """Saves a model, sharded or not. Every rank calls it; rank 0 writes, and holds one whole tensor at a time.

    A checkpoint already at `path` is replaced only once the new one is complete.

    Args:
        timeout: Seconds to wait for the other ranks to call `save` too.
    """
    model = modules.unwrapped(model)
    if any(modules.is_adapter_part(name) for name, _ in model.named_modules()):
        raise ValueError(
            "this model has LoRA adapters; save those with save_pretrained, and the base before adding them"
        )
    _torch.reshard_fsdp(model)
    for group in groups_of(model):
        wait_for_all(group, "tpquant.save", timeout)
    write_checkpoint(model, Path(path), lambda slots: gather_slot(slots[0]))


@torch.no_grad()
def write_checkpoint(model: nn.Module, path: Path, whole: Callable[[list[Slot]], Tensor]) -> None:
    """`whole` gives each tensor in turn. The model itself only has to say what there is."""
    groups = groups_of(model)
    holders = modules.stored_slots(model)
    schemes = _compressed_tensors_groups(holders)
    with contextlib.ExitStack() as cleanup:
        writer = None
        with failing_together(*groups):
            if not any(group.rank for group in groups):
                folder = cleanup.enter_context(staged(path))
                writer = _Writer(folder, [slot.fqn for slots in holders for slot in slots], own.file_metadata(holders))
                cleanup.callback(writer.abandon)
        for slots in with_progress(holders, "Saving", groups):
            tensor = adopted(whole(slots), slots[0].fqn)
            with failing_together(*groups):
                if tensor.is_meta:
                    raise ValueError(f"{slots[0].fqn} is on the meta device, so it has no values to save")
                # Other readers cannot tie quantized layers, so each of those gets a copy.
                for slot in (slots if schemes else slots[:1]) if writer else ():
                    writer.add(slot.fqn, tensor, schemes.get(slot.fqn))  # type: ignore[union-attr]
        with failing_together(*groups):
            if writer:
                writer.finish()
                _write_model_files(model, folder, schemes, any(_quantized(slots) is not None for slots in holders))
            cleanup.close()


def _quantized(slots: list[Slot]) -> QuantizedTensor | None:
    local = adopted(_torch.stored_local(slots[0].get()), slots[0].fqn)
    return local if isinstance(local, QuantizedTensor) else None


def _compressed_tensors_groups(holders: list[list[Slot]]) -> dict[str, dict[str, Any]]:
    """Each quantized weight's scheme. Empty unless that format can hold them all."""
    schemes = {}
    for slots in holders:
        if (weight := _quantized(slots)) is None:
            continue
        for slot in slots:
            is_linear = isinstance(slot.module, nn.Linear)
            format = weight.format if is_linear else weight.format._replace(activations=None, static_scale=None)
            group = compressed_tensors.describe(format, own.layout_of(weight)[0], slot_region(slot).shape)
            if group is None or not (is_linear or isinstance(slot.module, nn.Embedding)):
                return {}
            # transformers cannot build an embedding whose weight is packed.
            schemes[slot.fqn] = (
                group if is_linear or group["format"] != "pack-quantized" else group | {"format": "naive-quantized"}
            )
    return schemes


class _Writer:
    """Fills files of about MAX_FILE_BYTES, and then names them."""

    def __init__(self, folder: Path, names: list[str], metadata: dict[str, str]) -> None:
        self._folder, self._common = folder, metadata
        # Enough for every weight to have four tensors and a description.
        self._room = 256 + len(json.dumps(metadata)) + sum(5 * len(json.dumps(name)) + 800 for name in names)
        self._files: list[files.FileWriter] = []
        self._next_file()

    def add(self, name: str, tensor: Tensor, group: dict[str, Any] | None) -> None:
        if self._files[-1].size >= MAX_FILE_BYTES:
            self._files[-1].close(self._metadata)
            self._next_file()
        tensors, metadata = own.write(name, tensor, group)
        self._metadata |= metadata
        for key, part in tensors.items():
            self._files[-1].add(key, part)

    def finish(self) -> None:
        self._files[-1].close(self._metadata)
        count = len(self._files)
        weight_map: dict[str, str] = {}
        for number, file in enumerate(self._files, 1):
            name = files.SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            file.path.rename(self._folder / name)
            weight_map |= dict.fromkeys(file.header, name)
        if count > 1:
            index = {"metadata": {"total_size": sum(file.size for file in self._files)}, "weight_map": weight_map}
            (self._folder / files.INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def abandon(self) -> None:
        self._files[-1].abandon()

    def _next_file(self) -> None:
        self._files.append(files.FileWriter(self._folder / f"{len(self._files)}.partial", self._room))
        self._metadata = dict(self._common)


def _write_model_files(model: Any, folder: Path, schemes: dict[str, dict[str, Any]], is_quantized: bool) -> None:
    """The config, the generation config and the tokenizer, for a transformers model."""
    if not hasattr(model, "base_model_prefix"):
        return
    fields = json.loads(model.config.to_json_string())
    fields |= {
        "architectures": [type(model).__name__.removeprefix("FSDP")],
        "dtype": dtype_name(model.dtype),
    }
    if schemes:
        by_module = {name.removesuffix(".weight"): group for name, group in schemes.items()}
        fields |= {"quantization_config": compressed_tensors.scheme_of(by_module), "tie_word_embeddings": False}
    elif is_quantized:
        fields["quantization_config"] = own.quantization_config()
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    if not model.config.name_or_path:
        return
    try:
        origin = model_folder(model.config.name_or_path, weights=False)
    except OSError as error:
        warnings.warn(f"saving without a tokenizer: {error}", stacklevel=2)
        return
    for file in {file for pattern in _TOKENIZER_FILES for file in origin.glob(pattern)}:
        shutil.copyfile(file, folder / file.name)
