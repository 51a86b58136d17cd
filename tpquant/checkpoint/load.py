"""Loads a checkpoint so that each rank reads, and ever holds, only its own part."""

import os
from typing import Any

import torch
from torch import nn

from tpquant._support import modules
from tpquant.checkpoint.source import Source
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Ranks, as_mesh, group_of
from tpquant.formats.configs import Config
from tpquant.parallel.apply import parallelize
from tpquant.parallel.matching import Plan
from tpquant.parallel.own_plan import own_plan
from tpquant.parallel.planning import AUTO
from tpquant.tensor.linear.stages import EXACT_AND_COMPRESSED
from tpquant.weights import Filter


def load(
    path_or_hub_id: str | os.PathLike,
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
    expert_parallel: bool = False,
) -> Any:
    """Returns the model in a safetensors checkpoint, sharded and quantized. Every rank calls it.

    Args:
        mesh: Shards the model over this 1-D mesh or process group, as `parallelize` would.
        config: Quantizes a float checkpoint, as `quantize_` would. A quantized one loads as it is.
        dtype: By default the checkpoint's, or that of `model`.
        model: A module of your own to fill, best built on the meta device. By default transformers builds one.
        plan, compress, expert_parallel: For `parallelize`. A model with no plan of its own gets "auto".
        filter_fn: For `quantize_`.
        trust_remote_code: Lets transformers run code that comes with the checkpoint.
        revision: A branch, tag or commit of a hub id.
    """
    if isinstance(mesh, str | Config):
        raise TypeError(f"load's second argument is the mesh; pass config={mesh!r}")
    if expert_parallel and mesh is None:
        raise ValueError("expert_parallel needs a mesh to put the experts on")
    mesh = None if mesh is None else as_mesh(mesh)
    with failing_together(*([] if mesh is None else [group_of(mesh)])):
        source = Source(path_or_hub_id, dtype, model, trust_remote_code, revision)
        if compress and source.refuses_compress:
            raise ValueError(EXACT_AND_COMPRESSED)
    source.quantize(config, filter_fn)
    if mesh is not None:
        if plan is None and not modules.is_transformers_model(source.model) and not own_plan(source.model):
            plan = AUTO
        parallelize(source.model, mesh, plan, compress=compress, expert_parallel=expert_parallel)
    return source.fill(torch.device("cpu") if mesh is None else torch.device(mesh.device_type))
