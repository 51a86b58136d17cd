"""Loads a checkpoint so that each rank reads, and ever holds, only its own part."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.heap import Trimmer
from tpquant.checkpoint import adapter_base
from tpquant.checkpoint import exact as exactness
from tpquant.checkpoint.hf import file_choice, matching
from tpquant.checkpoint.hf.checkpoint import Checkpoint, open_checkpoint
from tpquant.checkpoint.hf.matching import Match
from tpquant.checkpoint.io.hub import HubOptions, Repository, at_one_commit, open_repository
from tpquant.checkpoint.io.progress import with_progress
from tpquant.checkpoint.lazy import views
from tpquant.checkpoint.lazy.stored import Quantized
from tpquant.checkpoint.readers import reordered
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, Ranks, as_mesh, group_of
from tpquant.formats.configs import EARLIER_INT4_EXACT, Config, block_of, format_of, resolve
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.formats.grid import weight_grid
from tpquant.invariant.apply import invariant_
from tpquant.linear.stages import EXACT_AND_COMPRESSED
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.rollback import restoring_on_error
from tpquant.nn.shards import groups_of, slot_groups, slot_region
from tpquant.nn.shared_inputs import share_inputs_
from tpquant.nn.weights import Filter, chosen_weights, configs_for, converted_like
from tpquant.parallel.api import parallelize
from tpquant.parallel.plan.declared import declared_plan
from tpquant.parallel.plan.values import AUTO, PlanSpec
from tpquant.quantize import quantize_
from tpquant.sharding.region import with_local
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.quantized import quantize

NO_CONFIG = "none"


def load(
    path_or_hub_id: str | os.PathLike | Repository,
    mesh: Ranks = None,
    config: str | Config | None = None,
    dtype: torch.dtype | None = None,
    *,
    exact: bool = False,
    model: nn.Module | None = None,
    plan: PlanSpec | None = None,
    compress: bool = False,
    filter_fn: Filter | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike | None = None,
    local_files_only: bool = False,
    expert_parallel: bool = False,
) -> Any:
    """Returns the model in a safetensors checkpoint, sharded and quantized. Every rank calls it.

    It reads the files that `from_pretrained` would, and applies a peft adapter among them. If it raises, `model` is
    as it was.

    Args:
        mesh: Shards the model over this 1-D mesh or process group, as `parallelize` would.
        config: Quantizes a float checkpoint, as `quantize_` would. A quantized one loads as it is. By default
            an adapter's base is quantized as it was in training, and "none" turns that off.
        dtype: By default that of `model`, the one that an adapter records for its base, or the checkpoint's.
        exact: Makes the logits the same at any world size, in any batch. An int8 or int4 checkpoint keeps its codes
            and gets int16 activations, a float one needs an exact `config`, and any other raises. The model then gets
            `invariant_`.
        model: A module of your own to fill, best built on the meta device. By default transformers builds one.
        plan, compress, expert_parallel: For `parallelize`. A model with no plan of its own gets "auto".
        filter_fn: For `quantize_`.
        trust_remote_code: Lets transformers run code that comes with the checkpoint.
        revision: A branch, tag or commit of a hub id. All ranks read the same commit.
        subfolder, token, cache_dir, local_files_only: As `from_pretrained` takes them.
    """
    if isinstance(mesh, str | Config):
        raise TypeError(f"load's second argument is the mesh; pass config={mesh!r}")
    mesh = None if mesh is None else as_mesh(mesh)
    groups = [] if mesh is None else [group_of(mesh)]
    follows_the_adapter, config = config is None, None if config == NO_CONFIG else config
    options = HubOptions(revision, subfolder or "", token, cache_dir, local_files_only)

    def opened() -> Repository:
        _check_arguments(config, dtype, model, filter_fn)
        if exact and config is not None:
            exactness.check_config(config)
        if mesh is None and (plan is not None or compress or expert_parallel):
            raise ValueError("each of plan, compress and expert_parallel needs a mesh; pass one, or leave them out")
        if isinstance(path_or_hub_id, Repository):
            return path_or_hub_id
        return open_repository(path_or_hub_id, options, needs_config=model is None)

    def matched(checkpoint: Checkpoint) -> Match:
        if model is not None:
            return matching.match_model(checkpoint, model, dtype)
        chosen_dtype = dtype or adapter_base.trained_dtype(checkpoint.adapter_files)
        return matching.build_model(checkpoint, chosen_dtype, trust_remote_code)

    repository = at_one_commit(opened, groups)
    base = at_one_commit(lambda: file_choice.base_of(repository), groups)
    with contextlib.nullcontext() if model is None else restoring_on_error(model):
        with failing_together(*groups):
            checkpoint = open_checkpoint(repository, base, needs_config=model is None)
            record = adapter_base.read(checkpoint.adapter_files) if follows_the_adapter else {}
            match = match_with_adapter(checkpoint, matched, record, exact)
            if compress and any(exactness.has_exact_sums(part.format, part.block) for part in match.quantized):
                raise ValueError(EXACT_AND_COMPRESSED)
            loader = WeightLoader(match)
            loader.quantize_as_trained(record, exact)
            if exact and config is None:
                exactness.check_has_quantized_weights(match)
        loader.quantize_as_read(config, filter_fn)
        if mesh is not None:
            loader.mark_exact_weights()
            is_planless = not modules.is_transformers_model(match.model) and not declared_plan(match.model)
            chosen_plan = AUTO if plan is None and is_planless else plan
            parallelize(match.model, mesh, chosen_plan, compress=compress, expert_parallel=expert_parallel)
        if exact:
            exactness.check_styles(match.model)
        loaded = loader.fill(torch.device("cpu") if mesh is None else torch.device(mesh.device_type))
        if exact:
            with failing_together(*groups_of(loaded)):
                exactness.check_layers(loaded)
                invariant_(loaded)
        return loaded


def match_with_adapter(
    checkpoint: Checkpoint, matched: Callable[[Checkpoint], Match], record: adapter_base.Record, exact: bool
) -> Match:
    """Adds any adapter to the model that `matched` gives. Stored codes get int16 activations if either asks."""
    if not (exact or adapter_base.has_int16_activations(record)):
        return adapter_base.add_adapter(matched(checkpoint), record)
    match = matched(exactness.without_activations(checkpoint))
    return adapter_base.add_adapter(exactness.with_exact_weights(match), record)


class WeightLoader:
    """Reads this rank's part of each of a matched model's tensors, however the model is sharded by then."""

    def __init__(self, match: Match) -> None:
        self._match, self._model = match, match.model
        self._trimmer = Trimmer()
        self._record: adapter_base.Record = {}

    def quantize_as_trained(self, record: adapter_base.Record, exact: bool = False) -> None:
        """Marks the float weights that an adapter was trained on in a quantized form, to be read in that form."""
        if not record or (exact and self._match.quantized):  # which asks for other activations
            return
        self._record = adapter_base.still_to_quantize(self._match, record)
        configs = adapter_base.configs_of(self._record)
        for config in dict.fromkeys(configs.values()) if exact else ():
            exactness.check_config(config, "the adapter was trained on a base in ")
        adapter_base.quantize_as_recorded_(self._model, configs)

    def quantize_as_read(self, config: str | Config | None, filter_fn: Filter | None = None) -> None:
        """Marks the weights that are to be quantized as they are read. A quantized checkpoint must already agree."""
        if config is None or config == NO_CONFIG:
            return
        if not self._match.quantized:
            quantize_(self._model, config, filter_fn)
            return
        self._check_is_quantized_as(config)
        if filter_fn is None:
            return
        chosen = {slot.fqn for slots in chosen_weights(self._model, filter_fn) for slot in slots}
        for slots in modules.slots_by_parameter(self._model):
            if (slots[0].fqn in chosen) != bool(views.quantization_of(self._match.source_of(slots))):
                raise ValueError(
                    f"{self._match.checkpoint.folder} is already quantized, and {slots[0].fqn} not as filter_fn has "
                    "it; load it with no filter_fn"
                )

    def _check_is_quantized_as(self, config: str | Config) -> None:
        is_earlier = config == "int4-exact" and self._match.quantized[0].format == format_of(EARLIER_INT4_EXACT)
        holders = modules.stored_slots(self._model)
        configs = configs_for(self._model, holders, EARLIER_INT4_EXACT if is_earlier else resolve(config))
        for slots, wanted in zip(holders, configs):
            for part in views.leaves(self._match.source_of(slots)):
                if isinstance(part, Quantized) and (part.format, part.block) != (format_of(wanted), block_of(wanted)):
                    raise ValueError(f"{part} is already quantized, and not as {config!r}; load it with no config")

    def mark_exact_weights(self) -> None:
        """Gives the weights of an exact checkpoint their formats before they are read, since a plan depends on that."""
        if all(exactness.has_exact_sums(part.format, part.block) for part in self._match.quantized):
            self.mark_stored_weights()

    def mark_stored_weights(self) -> None:
        """Gives the weights that are stored quantized their formats, on the meta device."""
        for slots in modules.slots_by_parameter(self._model):
            old, stored = slots[0].get(), views.quantization_of(self._match.source_of(slots))
            if stored is None or type(old) is not nn.Parameter or slot_groups(slots[0]):
                continue
            block = stored.block
            if (scale := reordered.by_group(stored.scale)) is not stored.scale:
                block = 1, -(-stored.shape[-1] // scale.shape[-1])
            is_transposed = modules.stores_transposed(slots[0].module)
            floats = torch.empty_like(old.mT if is_transposed else old, device="meta").contiguous()
            empty = quantize(floats, weight_grid(old.ndim, block), stored.format)
            modules.replace(slots, nn.Parameter(empty.mT.detach() if is_transposed else empty, requires_grad=False))

    @torch.no_grad()
    def fill(self, device: torch.device) -> Any:
        """Reads every tensor into the model, and returns the model."""
        model = self._model
        torch_private.reshard_fsdp(model)
        # Largest first: the floats of a large weight then pass through while little else is held.
        holders = sorted(modules.stored_slots(model), key=lambda slots: -slot_region(slots[0]).numel)
        groups = groups_of(model)
        values = [self.read(slots, device, groups) for slots in with_progress(holders, "Loading", groups)]
        for slots, local in zip(holders, values):
            old = slots[0].get()
            new = with_local(old, local)
            if isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad and not isinstance(local, QuantizedTensor))
            modules.replace(slots, new)
        share_inputs_(model)
        torch_private.refresh_fsdp(model)
        return model.to(device) if device.type != "cpu" else model

    def read(self, slots: list[Slot], device: torch.device, groups: Iterable[Group] = ()) -> Tensor:
        """Returns this rank's part of one tensor, in the model's format. The ranks of `groups` fail together."""
        like, region = torch_private.local_tensor(slots[0].get()), slot_region(slots[0])
        stored = self._match.source_of(slots)
        self._trimmer.passed(region.numel)
        # Floats of another dtype than in training would give other codes.
        trained_on, dtype = self._record.get(adapter_base.name_of(slots[0])), like.dtype
        like = like.to(trained_on.dtype) if trained_on else like
        with failing_together(*groups):
            local = stored.read(region.ranges).to(device if like.is_meta else like.device, like.dtype)
        if not isinstance(local, QuantizedTensor):
            local = local.contiguous()
        return converted_like(local, region, like, str(stored)).to(dtype)


def _check_arguments(config: Any, dtype: Any, model: Any, filter_fn: Any) -> None:
    """Raises before anything is downloaded."""
    if isinstance(config, torch.dtype):
        raise TypeError(f"load's third argument says how to quantize; pass dtype={config}")
    if config is not None:
        resolve(config)
    elif filter_fn is not None:
        raise ValueError('filter_fn chooses what to quantize, so it needs a config, such as config="int8"')
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"dtype must be one such as torch.bfloat16, or None for the checkpoint's; got {dtype!r}. "
            "To quantize, pass config="
        )
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model= takes an nn.Module to fill; got {model!r:.80}")
