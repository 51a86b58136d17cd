"""Float weights that compute as their quantized selves do, with gradients as if nothing were rounded."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpquant._support.gradients import with_gradient_of
from tpquant.comm.collectives import needs_grad
from tpquant.formats import casts
from tpquant.formats.format import Format
from tpquant.formats.grid import weight_grid
from tpquant.parallel.styles import products
from tpquant.parallel.styles.base import site_of, with_parameters
from tpquant.sharding import maxima
from tpquant.sharding.op_arguments import decode_split, encode_split
from tpquant.tensor import rounding
from tpquant.tensor.linear import ALONE, Meeting, linear
from tpquant.tensor.linear.autograd import differentiable
from tpquant.tensor.linear.layer import matched
from tpquant.tensor.quantized import as_weight, from_parts
from tpquant.training.linear import TrainingProduct


@dataclass(frozen=True)
class StraightThrough(TrainingProduct):
    """Rounds the weight anew on each call. Pickled models name this class."""

    block: tuple[int, int]
    activations: torch.dtype | None

    @property
    def is_exact(self) -> bool:
        return self.activations is not None and not self.block[1]

    def on_shards(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, meeting: Meeting, ends: Tensor | None
    ) -> Tensor:
        return product(x, weight, bias, ends, self.block, self.activations, *_encoded(meeting))

    def rounded(self, table: Tensor, meeting: Meeting) -> Tensor:
        """The values that an embedding's quantized table stands for."""
        return rounded_table(table, self.block, *_encoded(meeting))


def embedding_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """In place of an embedding's `forward`. A style that splits the table has it rounded itself."""
    site, own_product, stand_ins = site_of(module), products.product_of(module), {}
    if own_product is not linear and not (site and site.layouts):
        stand_ins["weight"] = own_product.rounded(module.weight, ALONE)
    return with_parameters(module, stand_ins, functools.partial(type(module).forward, module), args, kwargs)


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    block: tuple[int, int],
    activations: torch.dtype | None,
    *encoded_meeting: Any,
) -> Tensor:
    """This and `rounded_table` take only what can stand in a compiled graph."""
    meeting = _decoded(*encoded_meeting)
    quantized = as_weight(_quantized(weight, block, activations, meeting), ends)
    return differentiable(matched(x, weight.dtype), quantized, bias, meeting, weight if needs_grad(weight) else None)


def rounded_table(table: Tensor, block: tuple[int, int], *encoded_meeting: Any) -> Tensor:
    return with_gradient_of(table, _quantized(table, block, None, _decoded(*encoded_meeting)).dequantize())


def _encoded(meeting: Meeting) -> tuple[Any, ...]:
    return *encode_split(meeting.group, meeting.layout), meeting.splits_inputs, meeting.adds_up, meeting.scatter_dim


def _decoded(split: Sequence[int], name: str, *others: Any) -> Meeting:
    return Meeting(*decode_split(split, name), *others)


def _quantized(weight: Tensor, block: tuple[int, int], activations: torch.dtype | None, meeting: Meeting) -> Any:
    """This rank's part of what `quantize_` makes of the whole weight. Unlike that, it never waits for the device."""
    weight, grid, format = weight.detach(), weight_grid(weight.ndim, block), Format(torch.int8, "float", activations)
    dim = weight.ndim - (1 if meeting.splits_inputs else 2)
    axis, pieces, grids = grid.axes[dim], [weight], [grid]
    if meeting.group.size > 1 and axis.block > 1:  # each of this rank's ranges starts somewhere else in a block
        ranges = meeting.layout.ranges[meeting.group.rank]
        pieces = list(weight.split([stop - start for start, stop in ranges], dim))
        grids = [grid.with_axis(dim, axis.at(start)) for start, _ in ranges]
    own = [casts.block_absmax(piece, own_grid.blocking) for piece, own_grid in zip(pieces, grids)]
    agreed = maxima.along_last_dim(torch.cat(own, dim).movedim(dim, -1), axis.block, meeting.layout, meeting.group)
    absmaxes = agreed.movedim(-1, dim).split([absmax.shape[dim] for absmax in own], dim)
    parts = [
        from_parts(*rounding.rounded(piece, absmax.contiguous(), own_grid, format), format, weight.dtype)
        for piece, absmax, own_grid in zip(pieces, absmaxes, grids)
    ]
    return parts[0] if len(parts) == 1 else torch.cat([*parts], dim)
