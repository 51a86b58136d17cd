"""Loads a checkpoint so that each rank reads, and ever holds, only its own part."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant import _torch, modules
from tpquant.checkpoint import files, formats, skeleton
from tpquant.checkpoint.formats import own
from tpquant.checkpoint.hub import model_folder
from tpquant.checkpoint.stored import Stored, quantization_of
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, group_of
from tpquant.config import Config, block_of, format_of, resolve
from tpquant.heap import Trimmer
from tpquant.layout import groups_of, slot_region, with_local
from tpquant.modules import Slot
from tpquant.parallel.apply import parallelize
from tpquant.parallel.plan import Plan
from tpquant.quantize import Filter, converted_like, quantize_
from tpquant.siblings import share_inputs_
from tpquant.tensor.grid import weight_grid
from tpquant.tensor.quantized import FLOAT_DTYPES, QuantizedTensor, linear_spec
from tpquant.tensor.summed_linear import EXACT_AND_COMPRESSED

T = TypeVar("T")


def load(
    path_or_hub_id: str | os.PathLike,
    mesh: DeviceMesh | None = None,
    config: str | Config | None = None,
    dtype: torch.dtype | None = None,
    *,
    model: nn.Module | None = None,
    plan: Plan | None = None,
    compress: bool = False,
    filter_fn: Filter | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Returns the model in a safetensors checkpoint, sharded and quantized. Every rank calls it.

    Args:
        mesh: Shards the model over this 1-D mesh, as `parallelize` would.
        config: Quantizes a float checkpoint, as `quantize_` would. A quantized one loads as it is.
        dtype: By default the checkpoint's, or that of `model`.
        model: A module of your own to fill, best built on the meta device. By default transformers builds one.
        plan, compress: For `parallelize`.
        filter_fn: For `quantize_`.
        trust_remote_code: Lets transformers run code that comes with the checkpoint.
    """
    if isinstance(mesh, str | Config):
        raise TypeError(f"load's second argument is the mesh; pass config={mesh!r}")
    with failing_together(*([] if mesh is None else [group_of(mesh)])):
        source = Source(path_or_hub_id, dtype, model, trust_remote_code)
        if compress and source.is_exact:
            raise ValueError(EXACT_AND_COMPRESSED)
    source.quantize(config, filter_fn)
    if mesh is not None:
        parallelize(source.model, mesh, plan, compress=compress)
    return source.fill(torch.device("cpu") if mesh is None else torch.device(mesh.device_type))


class Source:
    """A checkpoint, matched against a model. Making one checks all names and shapes, and reads no weight."""

    def __init__(
        self, where: str | os.PathLike, dtype: torch.dtype | None, model: nn.Module | None, trust_remote_code: bool
    ) -> None:
        self.path = Path(where) if model is not None and Path(where).is_file() else model_folder(where)
        config_file, generation_file = self.path / "config.json", self.path / "generation_config.json"
        if model is None and not config_file.exists():
            raise FileNotFoundError(f"{self.path} has no config.json; to fill a module of your own, pass model=")
        fields = files.read_json(config_file) if config_file.exists() else {}
        entries, metadata = files.read_headers(self.path)
        self.weights = formats.read_weights(entries, metadata, fields)
        if own.tied_names(metadata) and "tie_word_embeddings" in fields:
            fields["tie_word_embeddings"] = True  # other readers get a copy for each layer
        self.model: Any = skeleton.build(self.path, fields, dtype, trust_remote_code) if model is None else model
        if hasattr(self.model, "base_model_prefix"):
            self.weights = skeleton.renamed(self.weights, self.model)
        if model is None and generation_file.exists():
            skeleton.read_generation_config(self.model, files.read_json(generation_file))
        self._trimmer = Trimmer()
        self._untie_where_stored_apart()
        for slots in modules.stored_slots(self.model):
            self._check(slots)
        for fqn, buffer in self.model.named_buffers():
            if buffer.is_meta and modules.plain_name(fqn) not in self.weights:
                raise ValueError(f"the checkpoint does not hold the buffer {fqn}, so create it off the meta device")
        if model is not None and dtype is not None:
            model.to(dtype)

    @property
    def is_quantized(self) -> bool:
        return any(map(quantization_of, self.weights.values()))

    @property
    def is_exact(self) -> bool:
        stored = filter(None, map(quantization_of, self.weights.values()))
        return any(linear_spec(weight_grid(2, weight.block), weight.format).exact for weight in stored)

    def quantize(self, config: str | Config | None, filter_fn: Filter | None) -> None:
        """Marks the weights that are to be quantized as they are read."""
        if config is None:
            return
        wanted = format_of(resolve(config)), block_of(resolve(config))
        for stored in filter(None, map(quantization_of, self.weights.values())):
            if (stored.format, stored.block) != wanted:
                raise ValueError(f"{stored} is already quantized, and not as {config!r}; load it with no config")
        if not self.is_quantized:
            quantize_(self.model, config, filter_fn)

    @torch.no_grad()
    def fill(self, device: torch.device) -> Any:
        _torch.reshard_fsdp(self.model)
        # Largest first: the floats of a large weight then pass through while little else is held.
        holders = sorted(modules.stored_slots(self.model), key=lambda slots: -slot_region(slots[0]).numel)
        values = [self.read(slots, device) for slots in with_progress(holders, "Loading", groups_of(self.model))]
        for slots, local in zip(holders, values):
            old = slots[0].get()
            new = with_local(old, local)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad and not isinstance(local, QuantizedTensor))
            modules.replace(slots, new)
        share_inputs_(self.model)
        _torch.refresh_fsdp(self.model)
        return self.model.to(device) if device.type != "cpu" else self.model

    def read(self, slots: list[Slot], device: torch.device) -> Tensor:
        """This rank's part of one tensor, in the form that the model wants it."""
        like, region, stored = _torch.local_tensor(slots[0].get()), slot_region(slots[0]), self._stored(slots)
        self._trimmer.passed(region.numel)
        with failing_together(*region.groups):
            local = stored.read(region.ranges).to(device if like.is_meta else like.device, like.dtype)
        return converted_like(local, region, like, str(stored))

    def _stored(self, slots: list[Slot]) -> Stored:
        for slot in slots:
            if slot.fqn in self.weights:
                return self.weights[slot.fqn]
        raise ValueError(f"{self.path} has no tensor {slots[0].fqn}, which the model needs")

    def _check(self, slots: list[Slot]) -> None:
        stored, shape = self._stored(slots), slot_region(slots[0]).shape
        if stored.shape != shape:
            raise ValueError(f"{stored} has shape {list(stored.shape)}, but the model needs {list(shape)}")
        if isinstance(stored, files.Entry) and slots[0].get().is_floating_point() and stored.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{stored} is {stored.dtype}, but the checkpoint gives no scale or scheme for it")

    def _untie_where_stored_apart(self) -> None:
        """Quantizers often leave an embedding in float, and quantize the head that was tied to it."""
        for slots in modules.stored_slots(self.model):
            kinds = {slot: bool(quantization_of(self.weights[slot.fqn])) for slot in slots if slot.fqn in self.weights}
            for slot in kinds if len(set(kinds.values())) > 1 else ():
                setattr(slot.module, slot.attribute, nn.Parameter(slot.get().detach(), slot.get().requires_grad))


def with_progress(items: list[T], description: str, groups: Iterable[Group]) -> Iterable[T]:
    """A bar on the first rank, if standard error is a terminal."""
    console = Console(stderr=True)
    hidden = not console.is_terminal or any(group.rank for group in groups)
    return items if hidden else track(items, description, console=console, transient=True)
