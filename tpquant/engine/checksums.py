"""Notices new values in a model's tensors, however they were written. A write through `.data` leaves no other trace."""

import torch
from torch import Tensor

from tpquant.kernels.memory import is_readable

_WORDS = 509  # memory is summed as a matrix this wide, along both dims, so that values that trade places show


def checksums(tensors: list[Tensor]) -> list[Tensor]:
    """Returns sums over all the memory under these tensors. It takes about as long as two decode steps."""
    storages = {x.untyped_storage().data_ptr(): x for x in tensors if is_readable(x) and x.numel()}
    sums: dict[torch.device, list[Tensor]] = {}
    for x in storages.values():
        memory = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        whole = len(memory) // (8 * _WORDS) * 8 * _WORDS
        words = memory[:whole].view(torch.int64).view(-1, _WORDS)
        sums.setdefault(x.device, []).extend([*(words.sum(dim).view(torch.uint8) for dim in (0, 1)), memory[whole:]])
    return [torch.cat(parts) for parts in sums.values()]


def are_equal(first: list[Tensor] | None, second: list[Tensor]) -> bool:
    return first is not None and len(first) == len(second) and all(map(torch.equal, first, second))
