"""A linear layer's product and both of its gradients, each from FP8 operands."""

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
from tpquant.kernels.scaled_mm import Scaled
from tpquant.kernels.spec import as_matrix
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.linear import check_operands, matched
from tpquant.tensor.summed_linear import Split, where_and_name
from tpquant.training.casts import Part, cast
from tpquant.training.recipes import RECIPES

ELEMENT = torch.float8_e4m3fn


@dataclass(frozen=True)
class LowPrecisionProduct:
    """A `Product` for the styles, and for layers that have none."""

    recipe: str
    emulate: bool

    def __call__(
        self, x: Tensor, weight: Tensor, dim: int = 0, split: Split | None = None, group: Group | None = None
    ) -> Tensor:
        if isinstance(x, DTensor) and isinstance(weight, DTensor):
            return self._under_a_stock_style(x, weight)
        if isinstance(x, DTensor) or isinstance(weight, DTensor):
            raise TypeError("a layer that trains in low precision got a DTensor beside a plain tensor; give it a style")
        return product(x, weight, self.recipe, self.emulate, dim, *where_and_name(split, group))

    def _under_a_stock_style(self, x: DTensor, weight: DTensor) -> DTensor:
        """What DTensor's own `linear` gives: split outputs if the weight's rows are split, or else partial sums."""
        mesh, placement = weight.device_mesh, weight.placements[0]
        group = group_of(mesh)
        out_placement: Placement
        if isinstance(placement, Shard):
            dim, sizes = placement.dim, chunk_sizes(weight.shape[placement.dim], group.size)
            start = sum(sizes[: group.rank])
            split = Split(weight.shape[dim], sizes[0], (start, start + sizes[group.rank]))
            x = x.redistribute(placements=[Shard(x.ndim - 1) if dim else Replicate()])
            local_x = x.to_local(grad_placements=None if dim else [Partial()])
            local = self(local_x, weight.to_local(), dim, split, group)
            out_placement = Partial() if dim else Shard(x.ndim - 1)
        else:
            local = self(x.redistribute(placements=[Replicate()]).to_local(), weight.to_local())
            out_placement = Replicate()
        shape = torch.Size((*x.shape[:-1], weight.shape[0]))
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(local, mesh, [out_placement], run_check=False, shape=shape, stride=stride)


def product(x: Tensor, weight: Tensor, recipe: str, emulate: bool, dim: int, where: Sequence[int], name: str) -> Tensor:
    """Takes only what can stand in a compiled graph. `x` is quantized if an FP8 gather has cast it already."""
    check_operands(x, weight, weight, None)
    part = None
    if where:
        group, split, _ = Split.unpacked(where, name)
        part = Part(dim, split, group)
    if isinstance(x, QuantizedTensor) and recipe != "tensorwise":
        raise RuntimeError(f"a {recipe} layer got an input that was already cast for a tensorwise one")
    with torch_private.without_subclass_functions():
        x = matched(x, weight.dtype)
    return _Product.apply(x, weight, recipe, emulate, part)


class _Product(torch.autograd.Function):
    """Tokens are never split here. So the input is split with the weight's dim 1, and the gradient with its dim 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: str, emulate: bool, part: Part | None) -> Tensor:
        block = RECIPES[recipe].block
        native = not emulate and scaled_mm.is_supported(x.device, mx=bool(block))
        ctx.multiply = scaled_mm.on_device if native else scaled_mm.emulated
        ctx.recipe, ctx.part, ctx.dtypes = recipe, part, (x.dtype, weight.dtype)
        if isinstance(x, QuantizedTensor):
            inputs = Scaled(as_matrix(x.qdata), x.scale.reshape(1, 1))
        else:
            inputs = cast(as_matrix(x), ELEMENT, block, part if part and part.dim == 1 else None)
        weights = cast(weight, ELEMENT, block, part)
        # One scale serves both directions, so the codes can be kept in place of the floats.
        ctx.save_for_backward(*((*inputs, *weights) if block is None else (as_matrix(x), weight)))
        return ctx.multiply(inputs, weights, x.dtype, block).view(*x.shape[:-1], weight.shape[0]).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (element, block), part, saved = RECIPES[ctx.recipe], ctx.part, ctx.saved_tensors
        grad_part = part.t() if part and part.dim == 0 else None
        grads, (x_dtype, weight_dtype) = as_matrix(grad), ctx.dtypes
        once = cast(grads, element, None, grad_part) if block is None else None
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            left = once or cast(grads, element, block, grad_part)
            right = Scaled(*saved[2:]).t() if once else cast(saved[1].t(), ELEMENT, block, part and part.t())
            x_grad = ctx.multiply(left, right, x_dtype, block).view(*grad.shape[:-1], right.codes.shape[0])
        if ctx.needs_input_grad[1]:
            left = once.t() if once else cast(grads.t(), element, block, None)
            right = Scaled(*saved[:2]).t() if once else cast(saved[0].t(), ELEMENT, block, None)
            weight_grad = ctx.multiply(left, right, weight_dtype, block)
        return x_grad, weight_grad, None, None, None
