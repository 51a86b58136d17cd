"""The autograd Function of every linear layer. It undoes the meeting, and leaves the products to an `Arithmetic`."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.comm import collectives
from tpquant.comm.collectives import needs_grad
from tpquant.formats.nibbles import Packing
from tpquant.kernels.interface import LinearSpec, Weight, as_matrix
from tpquant.tensor.linear import ops, stages
from tpquant.tensor.linear.meeting import ALONE, Meeting

Saved = tuple[Any, ...]  # tensors, or None
Gradients = tuple[Tensor | None, Tensor | None]


class Operands(NamedTuple):
    """The first three can have gradients. A quantized weight is there only if it wants one."""

    x: Tensor
    weight: Any
    bias: Tensor | None
    codes: Any = None
    scale: Any = None
    ends: Tensor | None = None
    extra: Tensor | None = None


class Arithmetic(Protocol):
    """How one kind of layer computes its three products."""

    def forward(self, operands: Operands, meeting: Meeting) -> tuple[Tensor, Saved]:
        """The finished output, and what `backward` needs."""

    def backward(
        self,
        grad: Tensor,
        saved: Saved,
        meeting: Meeting,
        x_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
    ) -> Gradients:
        """This rank's gradients for the input and the weight. One whose dtype is None is not wanted."""


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        codes: Tensor | None,
        scale: Tensor | None,
        ends: Tensor | None,
        extra: Tensor | None,
        arithmetic: Arithmetic,
        meeting: Meeting,
    ) -> Tensor:
        out, saved = arithmetic.forward(Operands(x, weight, bias, codes, scale, ends, extra), meeting)
        ctx.save_for_backward(*saved)
        ctx.arithmetic, ctx.meeting = arithmetic, meeting
        ctx.x_dtype, ctx.weight_dtype = x.dtype, None if weight is None else weight.dtype
        ctx.sizes = None if meeting.scatter_dim is None else stages.scattered_sizes(x, meeting)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        meeting, (for_x, for_weight, for_bias) = ctx.meeting, ctx.needs_input_grad[:3]
        if meeting.scatter_dim is not None:
            grad = collectives.all_gather(grad, meeting.scatter_dim, ctx.sizes, meeting.group)
        bias_grad = as_matrix(grad).sum(0) if for_bias else None
        if meeting.adds_up:
            grad = collectives.fan_out(grad, meeting.group)  # for a second derivative
        x_dtype, weight_dtype = ctx.x_dtype if for_x else None, ctx.weight_dtype if for_weight else None
        x_grad, weight_grad = ctx.arithmetic.backward(grad, ctx.saved_tensors, meeting, x_dtype, weight_dtype)
        return x_grad, weight_grad, bias_grad, None, None, None, None, None, None


@dataclass(frozen=True)
class Quantized:
    """The `Arithmetic` of a quantized weight. Gradients are as if the input were not rounded."""

    spec: LinearSpec
    packing: Packing | None

    def forward(self, operands: Operands, meeting: Meeting) -> tuple[Tensor, Saved]:
        x, trained, bias, codes, scale, ends, extra = operands
        out = ops.run(x, Weight(codes, scale, self.spec, ends, extra, self.packing), bias, meeting)
        return out, (codes, scale, ends, extra, None if trained is None else x)

    def backward(
        self,
        grad: Tensor,
        saved: Saved,
        meeting: Meeting,
        x_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
    ) -> Gradients:
        codes, scale, ends, extra, x = saved
        x_grad = weight_grad = None
        if x_dtype is not None:
            weight = Weight(codes, scale, self.spec, ends, extra, self.packing)
            x_grad = differentiable(grad, weight.transposed(), None, ALONE)
        if weight_dtype is not None and ends is None:
            weight_grad = as_matrix(grad).t() @ as_matrix(x)
        elif weight_dtype is not None:
            runs = itertools.pairwise([0, *ends.tolist()])
            weight_grad = torch.stack([grad[start:stop].t() @ x[start:stop] for start, stop in runs])
        return x_grad, weight_grad


def differentiable(
    x: Tensor, weight: Weight, bias: Tensor | None, meeting: Meeting, trained: Tensor | None = None
) -> Tensor:
    """`trained` gets the weight's gradient."""
    codes, scale, spec, ends, extra, packing = weight
    is_frozen_matrix = trained is None and ends is None and not meeting.adds_up
    if is_frozen_matrix and not torch.compiler.is_compiling() and torch_private.is_transformed():
        return _UnderTransforms.apply(x, None, bias, codes, scale, None, extra, Quantized(spec, packing), None)
    if needs_grad(x) or trained is not None or (bias is not None and needs_grad(bias)):
        return LinearFunction.apply(x, trained, bias, codes, scale, ends, extra, Quantized(spec, packing), meeting)
    return ops.run(x, weight, bias, meeting)


class _UnderTransforms(LinearFunction):
    """The same Function in the form that `torch.func` and forward mode need, for one rank and one matrix.

    This form costs more on each call, and torch.compile cannot trace it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        *operands, arithmetic, _ = inputs
        out, _ = arithmetic.forward(Operands(*operands), ALONE)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, _, codes, scale, _, extra, arithmetic, _ = inputs
        ctx.save_for_backward(codes, scale, None, extra, None)
        ctx.save_for_forward(codes, scale, None, extra, None)
        ctx.arithmetic, ctx.meeting, ctx.x_dtype = arithmetic, ALONE, x.dtype

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x_tangent, _, bias_tangent, *_ = tangents
        codes, scale, _, extra, _ = ctx.saved_tensors
        weight = Weight(codes, scale, ctx.arithmetic.spec.with_float_input(), None, extra, ctx.arithmetic.packing)
        return differentiable(x_tangent, weight, bias_tangent, ALONE)
