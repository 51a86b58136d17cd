"""Quantization-aware training: float weights compute as quantized ones do, and gradients pass straight through."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support.gradients import with_gradient_of
from tpquant.comm.collectives import all_max, needs_grad
from tpquant.formats import units
from tpquant.formats.configs import Config, Int4Config, block_of, config_of, format_of
from tpquant.formats.format import Format
from tpquant.formats.grid import Grid, weight_grid
from tpquant.kernels.interface import linear_spec
from tpquant.linear import NO_TP, TPContext, linear
from tpquant.linear.autograd import differentiable
from tpquant.linear.context import decode_tp, encode_tp
from tpquant.linear.layer import to_compute_dtype
from tpquant.nn import dispatch, modules
from tpquant.nn.state import state_of
from tpquant.sharding import maxima
from tpquant.sharding.region import Region
from tpquant.tensor import rounding, shard_rounding
from tpquant.tensor.quantized import as_weight
from tpquant.tensor.scales import Scales
from tpquant.training.linear import TrainingLinearFn


@dataclass(frozen=True)
class StraightThrough(TrainingLinearFn):
    """A linear layer under quantization-aware training, which rounds its weight anew on each call."""

    block: tuple[int, int]
    activations: torch.dtype | None
    bits: int = 8
    symmetric: bool = True
    nested: bool = False

    @classmethod
    def of(cls, config: Config) -> "StraightThrough":
        if isinstance(config, Int4Config):
            return cls(block_of(config), config.activations, 4, config.symmetric, config.nested)
        return cls(block_of(config), config.activations)

    @property
    def is_exact(self) -> bool:
        return linear_spec(weight_grid(2, self.block), _format(*self._kind)).exact

    @property
    def _kind(self) -> tuple[torch.dtype | None, int, bool, bool]:
        return self.activations, self.bits, self.symmetric, self.nested

    def on_shards(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, ends: Tensor | None) -> Tensor:
        return straight_through_linear(x, weight, bias, ends, self.block, self._kind, *encode_tp(tp))

    def rounded(self, table: Tensor, tp: TPContext) -> Tensor:
        """Returns the values that an embedding's quantized table stands for."""
        return rounded_table(table, self.block, self._kind, *encode_tp(tp))

    def quantized(self, weight: Tensor) -> Tensor:
        """Returns a whole weight as the `QuantizedTensor` that the layer computes with. Its gradient passes through."""
        return _Quantize.apply(weight, self.block, _format(*self._kind))


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, block: tuple[int, int], format: Format) -> Tensor:
        return _quantized(weight, block, format, NO_TP)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None


def straight_through_config(slot: modules.Slot) -> Config | None:
    """Returns the config to which a layer rounds this float weight on each call, if it does."""
    recipe = dispatch.linear_fn_of(slot.module)
    if not isinstance(recipe, StraightThrough) or slot.attribute not in modules.weight_names(slot.module):
        return None
    return config_of(_format(*recipe._kind), recipe.block)


@dataclass(frozen=True)
class AlreadyRounded(TrainingLinearFn):
    """`StraightThrough` for a whole layer whose weights another module, `quantized`, holds as codes."""

    module: nn.Module
    quantized: nn.Module
    is_exact = True

    def on_shards(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, ends: Tensor | None) -> Tensor:
        codes = self._codes_of(weight)
        operands = as_weight(codes.mT if modules.stores_transposed(self.module) else codes, ends)
        x = to_compute_dtype(x, weight.dtype)
        return differentiable(x, operands, bias, tp, weight if needs_grad(weight) else None)

    def rounded(self, table: Tensor, tp: TPContext) -> Tensor:
        return with_gradient_of(table, self._codes_of(table))  # only the rows in use are dequantized

    def _codes_of(self, weight: Tensor) -> Any:
        names = modules.weight_names(self.quantized)
        (name,) = (name for name in names if getattr(self.module, name).data_ptr() == weight.data_ptr())
        return getattr(self.quantized, name)


def embedding_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Runs in place of an embedding's `forward`. A style that splits the table has it rounded itself."""
    site, linear_fn, stand_ins = state_of(module).site, dispatch.linear_fn_of(module), {}
    if linear_fn is not linear and not (site and site.layouts):
        stand_ins["weight"] = linear_fn.rounded(module.weight, NO_TP)
    forward = functools.partial(type(module).forward, module)
    return dispatch.with_parameters(module, stand_ins, forward, args, kwargs)


def straight_through_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    block: tuple[int, int],
    kind: tuple[Any, ...],
    *encoded_tp: Any,
) -> Tensor:
    """Computes a layer from its rounded weight. Like `rounded_table`, it takes only what can stand in a graph."""
    tp = decode_tp(*encoded_tp)
    quantized = as_weight(_quantized(weight, block, _format(*kind), tp), ends)
    x = to_compute_dtype(x, weight.dtype)
    if (bits := quantized.spec.unit_bits) and weight.numel():
        # Integer sums would hide a weight that has diverged, and to raise we would have to wait for the device.
        inputs = tp.layout.size if tp.splits_inputs else quantized.inputs
        peak = torch.stack(weight.detach().aminmax()).abs().max()
        x = x * torch.where(peak < units.largest_weight(bits, inputs), 1, torch.nan).to(x.dtype)
    return differentiable(x, quantized, bias, tp, weight if needs_grad(weight) else None)


def rounded_table(table: Tensor, block: tuple[int, int], kind: tuple[Any, ...], *encoded_tp: Any) -> Tensor:
    return with_gradient_of(table, _quantized(table, block, _format(*kind), decode_tp(*encoded_tp)).dequantize())


def _format(activations: torch.dtype | None, bits: int, symmetric: bool, nested: bool) -> Format:
    if bits == 4:
        return format_of(Int4Config(symmetric=symmetric, activations=activations, nested=nested))
    return Format(torch.int8, "float", activations)


def _quantized(weight: Tensor, block: tuple[int, int], format: Format, tp: TPContext) -> Any:
    """Returns this rank's part of what `quantize_` makes of the whole weight, without waiting for the device."""
    weight, grid = weight.detach(), weight_grid(weight.ndim, block)
    dim = weight.ndim - (1 if tp.splits_inputs else 2)
    axis, shape = grid.axes[dim], list(weight.shape)
    ranges: list[Any] = [((0, size),) for size in shape]
    # Otherwise it does not matter where in the whole this rank's ranges lie.
    cuts_matter = tp.group.size > 1 and (axis.block > 1 or (rounding.is_searched(format) and not axis.block))
    if cuts_matter:
        shape[dim], ranges[dim] = tp.layout.size, tp.layout.ranges[tp.group.rank]
    region = Region(tuple(shape), tuple(ranges), (tp.group,))
    if not rounding.is_searched(format):
        all_scales = _scales_from_maxima(weight, region, grid, format, dim, tp)
        return shard_rounding.rounded_boxes(weight, region, all_scales, format)

    row_maxima = None
    if format.is_nested:
        absmax = rounding.block_absmax(weight, rounding.by_row(grid).blocking)
        row_maxima = [all_max(absmax, tp.group) if tp.splits_inputs else absmax] * len(ranges[dim])
    cut_blocks = maxima.blocks_cut_by(tp.layout, axis) if cuts_matter else []
    all_scales = shard_rounding.searched_scales(weight, region, grid, format, cut_blocks, row_maxima)
    joined: Any = shard_rounding.rounded_boxes(weight, region, all_scales, format)
    if format.is_nested:  # a compiler cannot see that all the boxes have the same row scales
        joined.adopt(joined.scales._replace(extra=all_scales[0].extra))
    return joined


def _scales_from_maxima(
    weight: Tensor, region: Region, grid: Grid, format: Format, dim: int, tp: TPContext
) -> list[Scales]:
    axis = grid.axes[dim]
    grids = [grid.with_axis(dim, axis.at(start)) for start, _ in region.ranges[dim]]
    local_maxima = [
        rounding.block_absmax(piece, box_grid.blocking) for (_, piece), box_grid in zip(region.boxes(weight), grids)
    ]
    agreed = maxima.along_last_dim(torch.cat(local_maxima, dim).movedim(dim, -1), axis.block, tp.layout, tp.group)
    absmaxes = agreed.movedim(-1, dim).split([absmax.shape[dim] for absmax in local_maxima], dim)
    return [
        rounding.scales_from_maxima(absmax.contiguous(), box_grid, format) for absmax, box_grid in zip(absmaxes, grids)
    ]
