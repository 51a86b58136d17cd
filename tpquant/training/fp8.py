"""A linear layer's matmul and both of its gradients, each from FP8 operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tpquant.comm.collectives import all_sum
from tpquant.kernels.interface import as_matrix
from tpquant.kernels.scaled_mm import Scaled
from tpquant.linear import TPContext, stages
from tpquant.linear.autograd import Gradients, Operands, Saved
from tpquant.sharding.layout import indices
from tpquant.tensor import QuantizedTensor
from tpquant.training.casts import cast
from tpquant.training.recipes import Recipe

ELEMENT = torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8Arithmetic:
    """A layer's three FP8 matmuls.

    Tokens are never split here. The input is split with the weight's inputs, and the gradient with its outputs.
    """

    recipe: Recipe
    multiply: Callable[[Scaled, Scaled, torch.dtype, Any], Tensor]

    def forward(self, operands: Operands, tp: TPContext) -> tuple[Tensor, Saved]:
        x, weight, block = operands.x, operands.weight, self.recipe.block
        if isinstance(x, QuantizedTensor):
            inputs = Scaled(as_matrix(x.codes.values()), x.scales.stored.reshape(1, 1))
        else:
            inputs = cast(as_matrix(x), ELEMENT, block, tp, split_dim=1 if tp.splits_inputs else None)
        weights = cast(weight, ELEMENT, block, tp, split_dim=1 if tp.splits_inputs else 0)
        sums = self.multiply(inputs, weights, x.dtype, block).view(*x.shape[:-1], weight.shape[0]).detach()
        # One scale serves both directions, so the codes can be kept in place of the floats.
        saved = (*inputs, *weights) if block is None else (as_matrix(x), weight)
        return stages.finish_floats(sums, operands.bias, tp), saved

    @once_differentiable
    def backward(
        self,
        grad: Tensor,
        saved: Saved,
        tp: TPContext,
        x_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
    ) -> Gradients:
        (element, block), grads = self.recipe, as_matrix(grad)
        outputs_dim = None if tp.splits_inputs else 1
        if not tp.splits_inputs and tp.layout.overlaps:
            grads = _on_one_holder(grads, tp)
        once = cast(grads, element, None, tp, outputs_dim) if block is None else None
        x_grad = weight_grad = None
        if x_dtype is not None:
            if once:
                left, right = once, Scaled(*saved[2:]).t()
            else:
                left = cast(grads, element, block, tp, outputs_dim)
                right = cast(saved[1].t(), ELEMENT, block, tp, outputs_dim)
            x_grad = self.multiply(left, right, x_dtype, block).view(*grad.shape[:-1], right.codes.shape[0])
        if weight_dtype is not None:
            if once:
                left, right = once.t(), Scaled(*saved[:2]).t()
            else:
                left = cast(grads.t(), element, block, tp, split_dim=None)
                right = cast(saved[0].t(), ELEMENT, block, tp, split_dim=None)
            weight_grad = self.multiply(left, right, weight_dtype, block)
        return x_grad, weight_grad


def _on_one_holder(grads: Tensor, tp: TPContext) -> Tensor:
    """Gives one of the ranks that repeat an output its whole gradient, and the others none.

    Rounded parts would not add up to the rounded whole.
    """
    group, layout = tp.group, tp.layout
    held = indices(layout.ranges[group.rank], grads.device)
    whole = all_sum(grads.new_zeros(len(grads), layout.size).index_copy(1, held, grads), group._replace(compress=False))
    stands_in = torch.zeros(len(held), dtype=torch.bool, device=grads.device)
    for rank, start, count in layout.sources():
        if rank == group.rank:
            stands_in[start : start + count] = True
    return torch.where(stands_in, whole.index_select(1, held), 0)
