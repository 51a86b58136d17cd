"""Names all that decides a reply's bits, and nothing else."""

import hashlib
import json
import platform
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._version import __version__
from tpquant.comm.group import Group, exchange
from tpquant.kernels.cpu import native
from tpquant.nn import modules
from tpquant.nn.shards import slot_region
from tpquant.sharding.layout import Ranges, indices
from tpquant.tensor import QuantizedTensor

# Fields of a config that say where it came from, or that a Generator does not read.
_UNUSED = {"_name_or_path", "transformers_version", "dtype", "use_cache", "quantization_config"}
_UNUSED |= {"base_model_name_or_path", "revision", "peft_version", "inference_mode", "lora_dropout"}
_ELEMENTS_AT_A_TIME = 1 << 18


def fingerprint(model: Any, group: Group, settings: Any) -> str:
    """Returns one text for any world size, file layout or path, unless `settings` has those. Every rank calls it."""
    configs = [model.config, *getattr(model, "peft_config", {}).values()]
    software = __version__, torch.__version__, *map(metadata.version, ("transformers", "tokenizers", "llguidance"))
    kernels = sorted(set(exchange(_kind_of_kernels(model.device), group)))
    parts = _weights(model, group), [_used(config.to_dict()) for config in configs], software, kernels, settings
    return "fp_" + hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def _used(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _used(item) for name, item in value.items() if name not in _UNUSED}
    return sorted(value) if isinstance(value, set) else value


def _kind_of_kernels(device: torch.device) -> str:
    """The builds for x86 agree with each other."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.version.cuda}"
    return f"{platform.machine()} {'native' if native.library() else 'reference'}"


@torch.no_grad()
def _weights(model: nn.Module, group: Group) -> list[Any]:
    """Returns each tensor's name, format and checksum."""
    slots = [tied[0] for tied in modules.stored_slots(model)]
    held = exchange([slot_region(slot).ranges for slot in slots], group)
    tensors, sums = [torch_private.local_tensor(slot.get()) for slot in slots], []
    for index, (slot, local) in enumerate(zip(slots, tensors)):
        earlier = [ranges[index] for ranges in held[: group.rank]]
        sums.append(_checksum(local, slot_region(slot).shape, held[group.rank][index], earlier))
    totals = [sum(parts) % (1 << 64) for parts in zip(*exchange(sums, group))]
    formats = [x.format.as_configured() if isinstance(x, QuantizedTensor) else None for x in tensors]
    return sorted(zip([slot.fqn for slot in slots], totals, map(str, formats), [str(x.dtype) for x in tensors]))


def _checksum(local: Tensor, shape: tuple[int, ...], ranges: tuple[Ranges, ...], earlier: list[Any]) -> int:
    """Returns the sum of each value's bits times a factor for its place in the whole, so that ranks' sums add up.

    What an earlier rank also holds is left out.
    """
    if ranges in earlier or not local.numel():
        return 0
    factors = []
    for dim, size in enumerate(shape):
        whole = torch.from_numpy(np.random.RandomState(dim).randint(1 << 31, size=size) | 1).to(local.device)
        for theirs in earlier:
            if theirs[dim] != ranges[dim]:
                whole[indices(theirs[dim], local.device)] = 0
        factors.append(whole[indices(ranges[dim], local.device)])
    *outer, last = factors or [local.new_ones(1, dtype=torch.int64)]
    by_row = last.new_ones(1)
    for factor in outer:
        by_row = (by_row[:, None] * factor).flatten()
    rows, total = local.float() if isinstance(local, QuantizedTensor) else local, 0
    height = max(1, _ELEMENTS_AT_A_TIME * len(rows) // rows.numel()) if outer else 0
    pieces = rows.split(height) if outer else [rows]
    for piece, theirs in zip(pieces, by_row.split(pieces[0].numel() // len(last))):
        values = piece.dequantize() if isinstance(piece, QuantizedTensor) else piece.float()
        bits = values.contiguous().view(-1, len(last)).view(torch.int32)
        total += int(((bits * last.int()).sum(-1) * theirs).sum())
    return total
