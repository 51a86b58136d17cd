"""A checkpoint, matched against a model."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.heap import Trimmer
from tpquant.checkpoint import origin, readers
from tpquant.checkpoint.hf import adapter, choice, model_config, skeleton, unused
from tpquant.checkpoint.hf.companions import GENERATION_CONFIG
from tpquant.checkpoint.io import files
from tpquant.checkpoint.io.hub import HubOptions, Repository, open_repository
from tpquant.checkpoint.io.progress import with_progress
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Quantized, Stored
from tpquant.checkpoint.readers import native
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group
from tpquant.formats.configs import Config, block_of, format_of, resolve
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.formats.grid import weight_grid
from tpquant.kernels.interface import linear_spec
from tpquant.linear.sibling_hooks import share_inputs_
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.shards import groups_of, slot_region
from tpquant.nn.weights import Filter, chosen_weights, converted_like
from tpquant.quantize import quantize_
from tpquant.sharding.region import with_local
from tpquant.tensor import QuantizedTensor

_CUSTOM_GENERATE = "custom_generate/generate.py"


class Source:
    """Making one checks all names and shapes. It reads no weight, except to see whether tied ones are equal.

    `base` is `choice.base_of(where)`, if ranks have agreed on it. A peft adapter waits for `add_adapter`.
    """

    def __init__(
        self,
        where: Repository | str | os.PathLike,
        dtype: torch.dtype | None,
        model: nn.Module | None,
        trust_remote_code: bool,
        base: Repository | None = None,
    ) -> None:
        repository = where if isinstance(where, Repository) else open_repository(where, HubOptions())
        base = base or choice.base_of(repository)
        self.path, self.adapter_files = base.folder, choice.adapter_files(repository)
        fields = choice.config_fields(base, is_needed=model is None)
        entries, metadata = files.read_headers(choice.weights_file(base, fields), base.folder)
        has_companions = choice.fetch_companions({repository, base})
        if model is None:
            config, model_class = model_config.parse(base, native.retied(fields, metadata), trust_remote_code)
            for file in filter(None, map(base.file, type(config).extra_files)):
                entries |= files.read_headers(file)[0]
        self._on_disk = readers.read_weights(entries, metadata, model_config.quantization_scheme(self.path, fields))

        def match() -> tuple[skeleton.Skeleton | None, Any]:
            if model is not None:
                return None if native.is_own(metadata) else skeleton.build_like(model, self._on_disk), model
            built = skeleton.build(model_class, config, self._on_disk, dtype)
            return built, built.model

        matched, self.model = match()
        if turned := readers.transposed_for_conv1d(self.model, self._on_disk):  # only the model tells which they are
            self._on_disk |= turned
            matched, self.model = match()
        # Our own files have the model's names and layouts, which transformers may take for old ones.
        is_converted = matched is not None and not native.is_own(metadata)
        self.weights = {**self._on_disk, **matched.sources} if matched and is_converted else self._on_disk
        if model is None:
            self._tie(native.tied_names(metadata))
            self._set_up_generation(base, fields, trust_remote_code)
        if not (is_converted and model is None):
            self._untie_where_stored_apart()
        self._check(matched.misshapen if matched and is_converted else {})
        self._check_unused(matched.unexpected if matched and is_converted else None)
        self._trimmer = Trimmer()
        if model is not None and dtype is not None:
            model.to(dtype)
        if has_companions:
            holder = choice.tokenizer_holder(repository, base)
            origin.remember(self.model, holder.folder, fetched=not holder.hub_id or holder.is_hub_reachable)

    @property
    def is_quantized(self) -> bool:
        return bool(self._quantized)

    @property
    def refuses_compress(self) -> bool:
        return any(linear_spec(weight_grid(2, part.block), part.format).refuses_compress for part in self._quantized)

    @property
    def _quantized(self) -> list[Quantized]:
        return list(filter(None, map(views.quantization_of, self._on_disk.values())))

    def add_adapter(self) -> None:
        """Gives the model the checkpoint's peft adapter, if it has one."""
        if self.adapter_files:
            self.weights = adapter.add(self.model, self.weights, *self.adapter_files)
            self._check({})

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
        elif filter_fn is not None:
            chosen = {slot.fqn for slots in chosen_weights(self.model, filter_fn) for slot in slots}
            for slots in modules.slots_by_parameter(self.model):
                if (slots[0].fqn in chosen) != bool(views.quantization_of(self._stored(slots))):
                    raise ValueError(
                        f"{self.path} is already quantized, and {slots[0].fqn} not as filter_fn has it; "
                        "load it with no filter_fn"
                    )

    @torch.no_grad()
    def fill(self, device: torch.device) -> Any:
        torch_private.reshard_fsdp(self.model)
        # Largest first: the floats of a large weight then pass through while little else is held.
        holders = sorted(modules.stored_slots(self.model), key=lambda slots: -slot_region(slots[0]).numel)
        groups = groups_of(self.model)
        values = [self.read(slots, device, groups) for slots in with_progress(holders, "Loading", groups)]
        for slots, local in zip(holders, values):
            old = slots[0].get()
            new = with_local(old, local)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad and not isinstance(local, QuantizedTensor))
            modules.replace(slots, new)
        share_inputs_(self.model)
        torch_private.refresh_fsdp(self.model)
        return self.model.to(device) if device.type != "cpu" else self.model

    def read(self, slots: list[Slot], device: torch.device, groups: Iterable[Group] = ()) -> Tensor:
        """This rank's part of one tensor, in the form that the model wants it. The ranks of `groups` fail together."""
        like, region, stored = torch_private.local_tensor(slots[0].get()), slot_region(slots[0]), self._stored(slots)
        self._trimmer.passed(region.numel)
        with failing_together(*groups):
            local = stored.read(region.ranges).to(device if like.is_meta else like.device, like.dtype)
        if not isinstance(local, QuantizedTensor):
            local = local.contiguous()
        return converted_like(local, region, like, str(stored))

    def _set_up_generation(self, base: Repository, config_fields: Mapping[str, Any], trust_remote_code: bool) -> None:
        if not self.model.can_generate():
            return
        generation_config = model_config.import_transformers().GenerationConfig
        if file := base.file(GENERATION_CONFIG):
            self.model.generation_config = generation_config.from_dict(files.read_json(file))
        else:
            self.model.generation_config = generation_config.from_model_config(dict(config_fields))
        if trust_remote_code and base.top.file(_CUSTOM_GENERATE):
            name = base.hub_id or base.root
            generate = self.model.load_custom_generate(name, True, revision=base.commit, **base.options.access)
            self.model.generate = functools.partial(generate, model=self.model)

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

    def _check_unused(self, unexpected: set[str] | None) -> None:
        """`unexpected` is transformers' verdict, which leaves out what a model is known to ignore."""
        names = [slot.fqn for slots in modules.stored_slots(self.model) for slot in slots]
        used = {id(leaf) for name in names if name in self.weights for leaf in views.leaves(self.weights[name])}
        left = {name for name, stored in self._on_disk.items() if id(next(views.leaves(stored))) not in used}
        readers.check_nothing_is_left(self._on_disk, left)
        if unexpected is not None:
            left = {name for name in unexpected if name in left or name not in self._on_disk} - {*names}
        misfits = sorted(name for name in left if unused.is_misfit(self.model, name, self._on_disk.get(name)))
        if misfits:
            listed = ", ".join(misfits[:3]) + (f" and {len(misfits) - 3} more" if len(misfits) > 3 else "")
            raise ValueError(
                f"{self.path} holds weights that this {type(self.model).__name__} does not use: {listed}. Use the "
                "config or the module that these files were saved from, or save them again without those weights"
            )
