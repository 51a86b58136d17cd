"""A checkpoint, matched against a model."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import modules, torch_private
from tpquant._support.heap import Trimmer
from tpquant._support.modules import Slot
from tpquant.checkpoint import files, formats, model_config, skeleton, views
from tpquant.checkpoint.formats import own
from tpquant.checkpoint.hub import model_folder
from tpquant.checkpoint.progress import with_progress
from tpquant.checkpoint.stored import Quantized, Stored
from tpquant.comm.agreement import failing_together
from tpquant.formats.configs import Config, block_of, format_of, resolve
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.formats.grid import weight_grid
from tpquant.kernels.interface import linear_spec
from tpquant.quantize import quantize_
from tpquant.sharding.region import groups_of, slot_region, with_local
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.linear.sibling_hooks import share_inputs_
from tpquant.weights import Filter, converted_like

_ADAPTER = "adapter_config.json"
_PART_OF_A_QUANTIZED_WEIGHT = re.compile(
    r"[._](qdata|packed|shape|scales?|scale_inv|scale_2|zero_point|extra|qscale_weight)$"
)


class Source:
    """Making one checks all names and shapes. It reads no weight, except to see whether tied ones are equal."""

    def __init__(
        self,
        where: str | os.PathLike,
        dtype: torch.dtype | None,
        model: nn.Module | None,
        trust_remote_code: bool,
        revision: str | None = None,
    ) -> None:
        is_lone_file = model is not None and Path(where).expanduser().is_file()
        self.path = (
            Path(where).expanduser() if is_lone_file else model_folder(where, code=trust_remote_code, revision=revision)
        )
        fields = self._read_config(is_needed=model is None)
        entries, metadata = files.read_headers(self.path)
        self._on_disk = formats.read_weights(entries, metadata, model_config.quantization_scheme(self.path, fields))
        if model is None:
            config, model_class = model_config.parse(self.path, own.retied(fields, metadata), trust_remote_code)
            matched: skeleton.Skeleton | None = skeleton.build(model_class, config, self._on_disk, dtype)
        else:
            matched = None if own.is_own(metadata) else skeleton.build_like(model, self._on_disk)
        self.model: Any = matched.model if model is None and matched else model
        # Our own files have the model's names and layouts, which transformers may take for old ones.
        is_converted = matched is not None and not own.is_own(metadata)
        self.weights = {**self._on_disk, **matched.sources} if matched and is_converted else self._on_disk
        if model is None:
            self._tie(own.tied_names(metadata))
            if (generation_file := self.path / "generation_config.json").exists():
                skeleton.read_generation_config(self.model, files.read_json(generation_file))
        if not (is_converted and model is None):
            self._untie_where_stored_apart()
        self._check(matched.misshapen if matched and is_converted else {})
        self._report_unused(matched.unexpected if matched and is_converted else None)
        self._trimmer = Trimmer()
        if model is not None and dtype is not None:
            model.to(dtype)

    @property
    def is_quantized(self) -> bool:
        return bool(self._quantized)

    @property
    def refuses_compress(self) -> bool:
        return any(linear_spec(weight_grid(2, part.block), part.format).refuses_compress for part in self._quantized)

    @property
    def _quantized(self) -> list[Quantized]:
        return list(filter(None, map(views.quantization_of, self._on_disk.values())))

    def quantize(self, config: str | Config | None, filter_fn: Filter | None) -> None:
        """Marks the weights that are to be quantized as they are read."""
        if config is None:
            return
        wanted = format_of(resolve(config)), block_of(resolve(config))
        for stored in self._quantized:
            if (stored.format, stored.block) != wanted:
                raise ValueError(f"{stored} is already quantized, and not as {config!r}; load it with no config")
        if not self.is_quantized:
            quantize_(self.model, config, filter_fn)

    @torch.no_grad()
    def fill(self, device: torch.device) -> Any:
        torch_private.reshard_fsdp(self.model)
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
        torch_private.refresh_fsdp(self.model)
        return self.model.to(device) if device.type != "cpu" else self.model

    def read(self, slots: list[Slot], device: torch.device) -> Tensor:
        """This rank's part of one tensor, in the form that the model wants it."""
        like, region, stored = torch_private.local_tensor(slots[0].get()), slot_region(slots[0]), self._stored(slots)
        self._trimmer.passed(region.numel)
        with failing_together(*region.groups):
            local = stored.read(region.ranges).to(device if like.is_meta else like.device, like.dtype)
        if not isinstance(local, QuantizedTensor):
            local = local.contiguous()
        return converted_like(local, region, like, str(stored))

    def _read_config(self, is_needed: bool) -> dict[str, Any]:
        config_file, has_adapter = self.path / "config.json", (self.path / _ADAPTER).exists()
        remedy = "load the base model, and then the adapter with peft.PeftModel.from_pretrained"
        if os.path.lexists(config_file):
            if has_adapter:
                warnings.warn(f"{self.path / _ADAPTER} is a peft adapter, and is not applied: {remedy}", stacklevel=4)
            return files.read_json(config_file)
        if has_adapter and is_needed:
            raise FileNotFoundError(f"{self.path} holds a peft adapter and no model: {remedy}")
        if is_needed:
            raise FileNotFoundError(f"{self.path} has no config.json; to fill a module of your own, pass model=")
        return {}

    def _stored(self, slots: list[Slot]) -> Stored:
        for slot in slots:
            if slot.fqn in self.weights:
                return self.weights[slot.fqn]
        raise ValueError(f"{self.path} has no tensor {slots[0].fqn}, which the model needs")

    def _tie(self, groups: list[list[str]]) -> None:
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for group in groups:
            names = [name for name in group if name in parameters]
            for name in names[1:]:
                modules.replace([modules.slot_named(self.model, name)], parameters[names[0]])

    def _untie_where_stored_apart(self) -> None:
        """Each holder of a tied weight gets the values that are stored under its name."""
        for slots in modules.stored_slots(self.model):
            copies: list[tuple[Stored, Tensor]] = []
            for slot in (slot for slot in slots if len(slots) > 1 and slot.fqn in self.weights):
                stored, tied = self.weights[slot.fqn], slot.get()
                value = next((value for other, value in copies if views.have_equal_values(stored, other)), None)
                if value is None:
                    value = nn.Parameter(tied.detach(), tied.requires_grad) if copies else tied
                    copies.append((stored, value))
                modules.replace([slot], value)

    def _check(self, misshapen: dict[str, tuple[int, ...]]) -> None:
        for slots in modules.stored_slots(self.model):
            name, shape = slots[0].fqn, slot_region(slots[0]).shape
            if name in misshapen and name not in self.weights:
                raise ValueError(f"{self.path} gives {name} the shape {list(misshapen[name])}, not {list(shape)}")
            stored = self._stored(slots)
            if stored.shape != shape:
                raise ValueError(f"{stored} has shape {list(stored.shape)}, but the model needs {list(shape)}")
            for leaf in views.leaves(stored) if slots[0].get().is_floating_point() else ():
                if isinstance(leaf, files.Entry) and leaf.dtype not in FLOAT_DTYPES:
                    raise ValueError(f"{leaf} is {leaf.dtype}, but the checkpoint gives no scale or scheme for it")
        for fqn, buffer in self.model.named_buffers():
            if buffer.is_meta and modules.plain_name(fqn) not in self.weights:
                raise ValueError(f"the checkpoint does not hold the buffer {fqn}, so create it off the meta device")

    def _report_unused(self, unexpected: set[str] | None) -> None:
        """`unexpected` is transformers' verdict, which leaves out what a model is known to ignore."""
        names = [slot.fqn for slots in modules.stored_slots(self.model) for slot in slots]
        used = {id(leaf) for name in names if name in self.weights for leaf in views.leaves(self.weights[name])}
        unused = {name for name, stored in self._on_disk.items() if id(next(views.leaves(stored))) not in used}
        if unexpected is not None:
            unused = {name for name in unexpected if name in unused or name not in self._on_disk} - {*names}
        weights = sorted(name for name in unused if _looks_like_a_weight(name, self._on_disk.get(name)))
        if weights:
            listed = ", ".join(weights[:3]) + (f" and {len(weights) - 3} more" if len(weights) > 3 else "")
            warnings.warn(
                f"{self.path} holds weights that this {type(self.model).__name__} does not use: {listed}. "
                "Check that the config belongs to these files",
                stacklevel=4,
            )


def _looks_like_a_weight(name: str, stored: Stored | None) -> bool:
    if _PART_OF_A_QUANTIZED_WEIGHT.search(name):
        return False
    if not isinstance(stored, files.Entry):
        return True
    if stored.dtype not in FLOAT_DTYPES:
        return False
    if name.endswith("bias"):
        return bool(stored.read().any())  # GPTQ's packers give every layer one, of zeros if it had none
    return len(stored.shape) > 1 or name.endswith("weight")
