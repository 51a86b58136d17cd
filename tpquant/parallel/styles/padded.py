"""Styles for a block whose code fixes its widths, as `view(batch, tokens, x.shape[-1])` does, so that no shard fits.

Each rank fills the places of the other ranks' heads with ones, and drops them again before the rowwise layer. The
weights are split, and the ranks send no more than ever. Only the work between the layers is not shared out.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tpquant.parallel.styles.base import Site
from tpquant.parallel.styles.layers import Colwise, Rowwise
from tpquant.sharding.layout import Ranges, with_local_starts


def padded(local: Tensor, ranges: Ranges, size: int) -> Tensor:
    """Pads a shard to `size` with ones. Zeros would turn into NaN in a norm that has no epsilon."""
    pieces, done = [], 0
    for (start, stop), at in with_local_starts(ranges):
        pieces += [local.new_ones((*local.shape[:-1], start - done)), local.narrow(-1, at, stop - start)]
        done = stop
    return torch.cat([*pieces, local.new_ones((*local.shape[:-1], size - done))], -1)


@dataclass(frozen=True, kw_only=True)
class PaddedColwise(Colwise):
    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "is_default", False)

    def _output(self, site: Site, local: Tensor, as_dtensor: bool) -> Tensor:
        layout = site.layouts["weight"]
        return site.as_shard(padded(local, layout.ranges[site.group.rank], layout.size))


@dataclass(frozen=True, kw_only=True)
class PaddedRowwise(Rowwise):
    def _input(self, site: Site, x: Tensor) -> Tensor:
        ((start, stop),) = site.layouts["weight"].ranges[site.group.rank]
        return x[..., start:stop]
