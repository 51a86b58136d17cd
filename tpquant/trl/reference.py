"""Keeps the reference model in checkpoints while `sync_ref_model` moves it. TRL would resume with its first weights."""

from pathlib import Path

import torch
from torch import nn

from tpquant._support import torch_private
from tpquant.checkpoint.update import update_weights_
from tpquant.parallel.state.held_shard import gathered

_FILE = "reference.pt"  # some loaders take every safetensors file in a folder for the model's


def save(model: nn.Module, checkpoint: str, is_writer: bool) -> None:
    """Every process calls it."""
    torch_private.reshard_fsdp(model)
    weights = {}
    for name, weight in model.named_parameters():
        whole = gathered(weight.detach())
        if is_writer:
            weights[name] = whole.cpu()
    if is_writer:
        torch.save(weights, Path(checkpoint, _FILE))


def load_(model: nn.Module, checkpoint: str) -> None:
    """A checkpoint from a run that did not sync has no such file, and the model stays as it is."""
    if (file := Path(checkpoint, _FILE)).exists():
        update_weights_(model, torch.load(file, weights_only=True, mmap=True))
