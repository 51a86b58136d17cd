"""The function that a layer with a recipe computes, under our styles, torch's, or none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tpquant._support import torch_private
from tpquant.comm.collectives import chunk_sizes
from tpquant.comm.group import Group, group_of
from tpquant.kernels import scaled_mm
from tpquant.kernels.reference.linear import add_bias
from tpquant.linear import NO_TP, TPContext
from tpquant.linear.autograd import LinearFunction
from tpquant.linear.context import decode_tp, encode_tp
from tpquant.linear.layer import to_compute_dtype
from tpquant.linear.stages import check_operands
from tpquant.sharding.layout import Layout, end_to_end
from tpquant.tensor import QuantizedTensor
from tpquant.training.fp8 import Fp8Arithmetic
from tpquant.training.gather import cast_and_gather
from tpquant.training.recipes import RECIPES


class TrainingLinearFn:
    """A `LinearFn` of float weights. A subclass computes it on plain tensors."""

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, ends: Tensor | None = None
    ) -> Tensor:
        if isinstance(x, DTensor) and isinstance(weight, DTensor):
            return add_bias(self._under_a_stock_style(x, weight), bias)
        if isinstance(x, DTensor) or isinstance(weight, DTensor):
            raise TypeError("a layer that trains in low precision got a DTensor beside a plain tensor; give it a style")
        return self.on_shards(x, weight, bias, tp, ends)

    def on_shards(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, ends: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _under_a_stock_style(self, x: DTensor, weight: DTensor) -> DTensor:
        """Returns what DTensor's `linear` gives: split outputs if the weight's rows are split, or else partial sums."""
        mesh, placement = weight.device_mesh, weight.placements[0]
        out_placement: Placement
        if isinstance(placement, Shard):
            group, size, splits_inputs = group_of(mesh), weight.shape[placement.dim], placement.dim == 1
            layout = Layout(placement.dim, size, end_to_end(chunk_sizes(size, group.size)))
            x = x.redistribute(placements=[Shard(x.ndim - 1) if splits_inputs else Replicate()])
            local_x = x.to_local(grad_placements=None if splits_inputs else [Partial()])
            local = self(local_x, weight.to_local(), None, TPContext(group, layout, splits_inputs))
            out_placement = Partial() if splits_inputs else Shard(x.ndim - 1)
        else:
            local = self(x.redistribute(placements=[Replicate()]).to_local(), weight.to_local(), None, NO_TP)
            out_placement = Replicate()
        shape = torch.Size((*x.shape[:-1], weight.shape[0]))
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(local, mesh, [out_placement], run_check=False, shape=shape, stride=stride)


@dataclass(frozen=True)
class Float8Linear(TrainingLinearFn):
    """A linear layer under an FP8 recipe."""

    recipe: str
    emulate: bool

    @property
    def gathers_fp8(self) -> bool:
        """Whether an input may be cast before it is gathered, which takes one scale for all of it."""
        return self.recipe == "tensorwise"

    def all_gather(self, x: Tensor, dim: int, sizes: Sequence[int], group: Group) -> Tensor:
        """Casts this rank's part of an input, and returns all of it as a `QuantizedTensor`."""
        return cast_and_gather(to_compute_dtype(x, x.dtype), dim, list(sizes), group.rank, group.name)

    def on_shards(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, ends: Tensor | None) -> Tensor:
        return float8_linear(x, weight, bias, self.recipe, self.emulate, *encode_tp(tp))


def float8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, emulate: bool, *encoded_tp: Any
) -> Tensor:
    """Computes a layer in FP8. `x` is quantized if an FP8 gather has cast it already.

    It takes only what can stand in a compiled graph.
    """
    check_operands(x, weight.shape[0], weight.shape[1], bias, weight)
    if isinstance(x, QuantizedTensor) and recipe != "tensorwise":
        raise RuntimeError(f"a {recipe} layer got an input that was already cast for a tensorwise one")
    with torch_private.without_subclass_functions():
        x = to_compute_dtype(x, weight.dtype)
    is_native = not emulate and scaled_mm.is_supported(x.device, mx=bool(RECIPES[recipe].block))
    arithmetic = Fp8Arithmetic(RECIPES[recipe], scaled_mm.on_device if is_native else scaled_mm.emulated)
    return LinearFunction.apply(x, weight, bias, None, None, None, None, arithmetic, decode_tp(*encoded_tp))
