"""The autograd Function of every linear layer. It runs the reduction's backward, and an `Arithmetic` the matmuls."""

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
from tpquant.linear import ops, stages
from tpquant.linear.context import NO_TP, TPContext

Saved = tuple[Any, ...]  # tensors, or None
Gradients = tuple[Tensor | None, Tensor | None]


class Operands(NamedTuple):
    """A layer's tensors. The first three can have gradients; a quantized weight is there only if it wants one."""

    x: Tensor
    weight: Any
    bias: Tensor | None
    codes: Any = None
    scale: Any = None
    ends: Tensor | None = None
    extra: Tensor | None = None


class Arithmetic(Protocol):
    """How one kind of layer computes its three matmuls."""

    def forward(self, operands: Operands, tp: TPContext) -> tuple[Tensor, Saved]:
        """Returns the finished output, and what `backward` needs."""

    def backward(
        self,
        grad: Tensor,
        saved: Saved,
        tp: TPContext,
        x_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
    ) -> Gradients:
        """Returns this rank's gradients for the input and the weight. One whose dtype is None is not wanted."""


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
        tp: TPContext,
    ) -> Tensor:
        out, saved = arithmetic.forward(Operands(x, weight, bias, codes, scale, ends, extra), tp)
        ctx.save_for_backward(*saved)
        ctx.arithmetic, ctx.tp = arithmetic, tp
        ctx.x_dtype, ctx.weight_dtype = x.dtype, None if weight is None else weight.dtype
        ctx.sizes = None if tp.scatter_dim is None else stages.scattered_sizes(x, tp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tp, (for_x, for_weight, for_bias) = ctx.tp, ctx.needs_input_grad[:3]
        if tp.scatter_dim is not None:
            grad = collectives.all_gather(grad, tp.scatter_dim, ctx.sizes, tp.group)
        bias_grad = as_matrix(grad).sum(0) if for_bias else None
        if tp.reduces:
            grad = collectives.fan_out(grad, tp.group)  # for a second derivative
        x_dtype, weight_dtype = ctx.x_dtype if for_x else None, ctx.weight_dtype if for_weight else None
        x_grad, weight_grad = ctx.arithmetic.backward(grad, ctx.saved_tensors, tp, x_dtype, weight_dtype)
        return x_grad, weight_grad, bias_grad, None, None, None, None, None, None


@dataclass(frozen=True)
class Quantized:
    """The `Arithmetic` of a quantized weight. Gradients are as if the input were not rounded."""

    spec: LinearSpec
    packing: Packing | None

    def forward(self, operands: Operands, tp: TPContext) -> tuple[Tensor, Saved]:
        x, trained, bias, codes, scale, ends, extra = operands
        out = ops.run(x, Weight(codes, scale, self.spec, ends, extra, self.packing), bias, tp)
        return out, (codes, scale, ends, extra, None if trained is None else x)

    def backward(
        self,
        grad: Tensor,
        saved: Saved,
        tp: TPContext,
        x_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
    ) -> Gradients:
        codes, scale, ends, extra, x = saved
        x_grad = weight_grad = None
        if x_dtype is not None:
            weight = Weight(codes, scale, self.spec, ends, extra, self.packing)
            x_grad = _input_gradient(grad, weight.transposed())
        if weight_dtype is not None and ends is None:
            weight_grad = as_matrix(grad).t() @ as_matrix(x)
        elif weight_dtype is not None:
            runs = itertools.pairwise([0, *ends.tolist()])
            weight_grad = torch.stack([grad[start:stop].t() @ x[start:stop] for start, stop in runs])
        return x_grad, weight_grad


def _input_gradient(grad: Tensor, weight: Weight) -> Tensor:
    is_differentiated = needs_grad(grad) or (not torch.compiler.is_compiling() and torch_private.is_transformed())
    if grad.is_cpu and grad.dtype == torch.bfloat16 and not is_differentiated:
        return ops.input_gradient(grad, weight)
    return differentiable(grad, weight, None, NO_TP)


def differentiable(
    x: Tensor, weight: Weight, bias: Tensor | None, tp: TPContext, trained: Tensor | None = None
) -> Tensor:
    """Runs the layer, under autograd if any operand needs it. `trained` gets the weight's gradient."""
    codes, scale, spec, ends, extra, packing = weight
    is_frozen_matrix = trained is None and ends is None and not tp.reduces
    if is_frozen_matrix and not torch.compiler.is_compiling() and torch_private.is_transformed():
        return _UnderTransforms.apply(x, None, bias, codes, scale, None, extra, Quantized(spec, packing), None)
    if needs_grad(x) or trained is not None or (bias is not None and needs_grad(bias)):
        return LinearFunction.apply(x, trained, bias, codes, scale, ends, extra, Quantized(spec, packing), tp)
    return ops.run(x, weight, bias, tp)


class _UnderTransforms(LinearFunction):
    """The same Function in the form that `torch.func` and forward mode need, for one rank and one matrix.

    This form costs more on each call, and torch.compile cannot trace it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        *operands, arithmetic, _ = inputs
        out, _ = arithmetic.forward(Operands(*operands), NO_TP)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, _, codes, scale, _, extra, arithmetic, _ = inputs
        ctx.save_for_backward(codes, scale, None, extra, None)
        ctx.save_for_forward(codes, scale, None, extra, None)
        ctx.arithmetic, ctx.tp, ctx.x_dtype = arithmetic, NO_TP, x.dtype

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x_tangent, _, bias_tangent, *_ = tangents
        codes, scale, _, extra, _ = ctx.saved_tensors
        weight = Weight(codes, scale, ctx.arithmetic.spec.with_float_input(), None, extra, ctx.arithmetic.packing)
        return differentiable(x_tangent, weight, bias_tangent, NO_TP)
