"""Loads a checkpoint so that each rank reads, and ever holds, only its own part."""

import contextlib
import os
from typing import Any

import torch
from torch import nn

from tpquant.checkpoint.hf import choice
from tpquant.checkpoint.io.hub import HubOptions, Repository, at_one_commit, open_repository
from tpquant.checkpoint.source import Source
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Ranks, as_mesh, group_of
from tpquant.formats.configs import Config, resolve
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.linear.stages import EXACT_AND_COMPRESSED
from tpquant.nn import modules
from tpquant.nn.rollback import restoring_on_error
from tpquant.nn.weights import Filter
from tpquant.parallel.api import parallelize
from tpquant.parallel.plan.match import Plan
from tpquant.parallel.plan.model_plan import own_plan
from tpquant.parallel.plan.pipeline import AUTO


def load(
    path_or_hub_id: str | os.PathLike | Repository,
    mesh: Ranks = None,
    config: str | Config | None = None,
    dtype: torch.dtype | None = None,
    *,
    model: nn.Module | None = None,
    plan: Plan | None = None,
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
        config: Quantizes a float checkpoint, as `quantize_` would. A quantized one loads as it is.
        dtype: By default the checkpoint's, or that of `model`.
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
    options = HubOptions(revision, subfolder or "", token, cache_dir, local_files_only)

    def opened() -> Repository:
        _check_arguments(config, dtype, model, filter_fn)
        if mesh is None and (plan is not None or compress or expert_parallel):
            raise ValueError("each of plan, compress and expert_parallel needs a mesh; pass one, or leave them out")
        if isinstance(path_or_hub_id, Repository):
            return path_or_hub_id
        return open_repository(path_or_hub_id, options, needs_config=model is None)

    repository = at_one_commit(opened, groups)
    base = at_one_commit(lambda: choice.base_of(repository), groups)
    with contextlib.nullcontext() if model is None else restoring_on_error(model):
        with failing_together(*groups):
            source = Source(repository, dtype, model, trust_remote_code, base)
            source.add_adapter()
            if compress and source.refuses_compress:
                raise ValueError(EXACT_AND_COMPRESSED)
        source.quantize(config, filter_fn)
        if mesh is not None:
            is_planless = not modules.is_transformers_model(source.model) and not own_plan(source.model)
            chosen_plan = AUTO if plan is None and is_planless else plan
            parallelize(source.model, mesh, chosen_plan, compress=compress, expert_parallel=expert_parallel)
        return source.fill(torch.device("cpu") if mesh is None else torch.device(mesh.device_type))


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
