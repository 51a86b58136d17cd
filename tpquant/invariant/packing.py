"""Keeps sequences that are packed into one row from attending to each other.

transformers does so only without a cache and without a mask, and a model makes a cache by default.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private


class Packing(NamedTuple):
    """Where each token's own sequence lies, as `[batch, tokens]`.

    A row's last token counts as 1, and padding is skipped. Counting from the end gives the same numbers whatever a
    cache has dropped or holds in reserve.
    """

    first: Tensor
    last: Tensor

    def restrict(self, seen: Tensor, chunk: int | None = None) -> Tensor:
        """Hides the keys of other sequences in a causal mask of `[batch, queries, keys]`.

        With a `chunk`, also those outside the query's own chunk, counting from the start of its sequence.
        """
        places = _count_from_end(seen.any(1))[:, None]
        positions = self.first[..., None] - places
        seen = seen & (positions >= 0) & (places >= self.last[..., None])
        if chunk is None:
            return seen
        chunks = positions // chunk
        return seen & (chunks == (chunks * seen).amax(-1, keepdim=True))

    def is_one_sequence(self) -> Tensor:
        return (self.last == 1).all()


def packing_of(positions: Tensor, mask: Tensor | None, cached: Any) -> Packing | None:
    """Returns where each token's sequence lies, or None if each row is known to hold one.

    A sequence starts wherever the position does not rise.

    Args:
        mask: Which tokens are not padding, those in the cache included.
        cached: How many tokens the cache holds.
    """
    tokens = positions.shape[-1]
    kept = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask[:, -tokens:] != 0
    positions, kept = torch.broadcast_tensors(positions, kept.to(positions.device))
    index, places = torch.arange(tokens, device=positions.device), _count_from_end(kept)
    previous = F.pad(torch.where(kept, index, -1).cummax(-1).values[:, :-1], (1, 0), value=-1)
    restarts = kept & (previous >= 0) & (positions <= positions.gather(-1, previous.clamp(min=0)))
    # The first sequence may have begun in the cache, as far back as its position says.
    continued = (positions * (kept & (previous < 0))).sum(-1, keepdim=True)
    if positions.is_cpu and torch_private.is_plain_eager() and not restarts.any():
        earlier = cached if mask is None else (mask[:, :-tokens] != 0).sum(-1, keepdim=True)
        if (continued >= earlier).all():
            return None
    first = torch.where(restarts, places, places[:, :1] + continued).cummin(-1).values
    next_start = F.pad((places * restarts)[:, 1:], (0, 1)).flip(-1).cummax(-1).values.flip(-1)
    return Packing(first, next_start + 1)


def positions_from_boundaries(tokens: int, starts: Tensor | None, sequences: Tensor | None) -> Tensor | None:
    """Positions for a collator that marks its sequences by `cu_seq_lens_q` or `seq_idx` alone."""
    if starts is not None:
        sequences = torch.bucketize(torch.arange(tokens, device=starts.device), starts, right=True)[None]
    if sequences is None:
        return None
    return torch.arange(tokens, device=sequences.device) - torch.searchsorted(sequences, sequences)


def _count_from_end(flags: Tensor) -> Tensor:
    return flags.flip(-1).cumsum(-1).flip(-1)
