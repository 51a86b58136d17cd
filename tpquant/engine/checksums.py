"""Notices new values in a model's tensors, however they were written. A write through `.data` leaves no other trace."""

import torch
from torch import Tensor

from tpquant.kernels.memory import is_readable

_WORDS = 509  # in each sum. It is odd, so that a row's values that trade places change sums.


def checksums(tensors: list[Tensor]) -> list[Tensor]:
    """Returns sums over all the memory under these tensors. It takes about as long as a decode step."""
    storages = {x.untyped_storage().data_ptr(): x for x in tensors if is_readable(x) and x.numel()}
    sums: dict[torch.device, list[Tensor]] = {}
    for x in storages.values():
        memory = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        whole = len(memory) // (8 * _WORDS) * 8 * _WORDS
        blocks = memory[:whole].view(torch.int64).view(-1, _WORDS).sum(-1)
        sums.setdefault(x.device, []).extend([blocks.view(torch.uint8), memory[whole:]])
    return [torch.cat(parts) for parts in sums.values()]


def are_equal(first: list[Tensor] | None, second: list[Tensor]) -> bool:
    return first is not None and len(first) == len(second) and all(map(torch.equal, first, second))
