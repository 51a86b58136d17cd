"""`x @ weight.T + bias` with a quantized weight, on one rank."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant import kernels
from tpquant._support import oplib, torch_private
from tpquant.comm.collectives import needs_grad
from tpquant.kernels.spec import LinearSpec, as_matrix
from tpquant.tensor import sibling_linears
from tpquant.tensor.quantized import TORCH_FUNCTIONS, QuantizedTensor


def _run(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, fields: list[int]) -> Tensor:
    check_operands(x, codes, scale, bias)
    kernels.check_weight(codes, scale, spec := LinearSpec(*fields))
    return kernels.backend(x, codes, bias).linear(x, codes, scale, bias, spec)


def _fake(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: list[int]) -> Tensor:
    check_operands(x, codes, scale, bias)
    if sibling_linears.gains_from_merging(x, spec):
        sibling_linears.merge_when_compiling(linear_op)
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


linear_op = oplib.define(
    "linear(Tensor x, Tensor codes, Tensor scale, Tensor? bias, int[] spec) -> Tensor", _run, _fake
)


def check_operands(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> None:
    outputs, inputs = codes.shape[-2:]
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise RuntimeError(
            f"an input of shape {list(x.shape)} cannot be multiplied by a weight of shape {[outputs, inputs]}: "
            f"its last dim must be {inputs}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f"a weight of shape {[outputs, inputs]} needs a bias of [{outputs}]; got {list(bias.shape)}")
    device = x.device
    if codes.device != device or scale.device != device or (bias is not None and bias.device != device):
        raise RuntimeError(f"the input is on {device}, but the layer's weight or bias is not")


def matched(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The input in the dtype that the layer computes in."""
    if x.dtype == dtype and not torch_private.is_any_autocast_enabled():
        return x
    if x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype != dtype:
        raise RuntimeError(f"the input's dtype is {x.dtype} but the weight's is {dtype}; convert one with .to()")
    return x


def linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """Gradients reach the input and the bias as if the input were not quantized."""
    with torch_private.without_subclass_functions():
        x = matched(x, weight.dtype)
    return differentiable_linear(x, weight.qdata, weight.scale, bias, weight.spec)


def differentiable_linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: Any) -> Tensor:
    if not torch.compiler.is_compiling() and torch_private.is_transformed():
        return _TransformedLinear.apply(x, codes, scale, bias, _Unflattened(spec))
    if needs_grad(x) or (bias is not None and needs_grad(bias)):
        return _FrozenLinear.apply(x, codes, scale, bias, spec)
    return linear_op(x, codes, scale, bias, spec)


def transposed_spec(spec: LinearSpec) -> list[int]:
    """For the backward product, which leaves the gradient unquantized."""
    return [spec[2], spec[3], spec[0], spec[1]]


def input_gradient(ctx: Any, grad: Tensor) -> Tensor | None:
    """For a function whose first argument is the input, and that saved its codes, scale and spec."""
    codes, scale = ctx.saved_tensors[:2]
    if not ctx.needs_input_grad[0]:
        return None
    return differentiable_linear(grad, codes.t(), scale.t(), None, transposed_spec(ctx.spec))


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: LinearSpec) -> Tensor:
        ctx.save_for_backward(codes, scale)
        ctx.spec = spec
        return linear_op(x, codes, scale, bias, spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        bias_grad = as_matrix(grad).sum(0) if ctx.needs_input_grad[3] else None
        return input_gradient(ctx, grad), None, None, bias_grad, None


@dataclass
class _Unflattened:
    """`torch.func` would take a tuple apart."""

    spec: Any


class _TransformedLinear(_FrozenLinear):
    """For `torch.func` and forward mode. It costs more on each call, and torch.compile cannot trace it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, held: _Unflattened) -> Tensor:  # type: ignore[override]
        return linear_op(x, codes, scale, bias, held.spec)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, codes, scale, _, held = inputs
        ctx.save_for_backward(codes, scale)
        ctx.save_for_forward(codes, scale)
        ctx.spec = held.spec

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x_tangent, _, _, bias_tangent, _ = tangents
        codes, scale = ctx.saved_tensors
        return differentiable_linear(x_tangent, codes, scale, bias_tangent, list(ctx.spec[:4]))


def functional_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for any weight. It is taken whole: torch would split it into ops that round before the bias."""
    if type(weight) is QuantizedTensor and not (torch.compiler.is_compiling() or torch_private.is_observed()):
        tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (input, weight, bias))
        if not tracked and (direct := weight.direct) and (out := direct(input, bias)) is not None:
            return out
    if (
        not isinstance(weight, QuantizedTensor)
        and not isinstance(input, QuantizedTensor)
        and not isinstance(bias, QuantizedTensor)
    ):
        return F.linear(input, weight, bias)
    with torch_private.without_subclass_functions():
        ordinary = (
            isinstance(weight, QuantizedTensor)
            and weight.ndim == 2
            and weight.spec is not None
            and not needs_grad(weight)
            and not isinstance(input, (QuantizedTensor, DTensor))
            and (bias is None or (not isinstance(bias, (QuantizedTensor, DTensor)) and bias.shape == weight.shape[:1]))
        )
        if not ordinary:
            return F.linear(input, weight, bias)
    return linear(input, weight, bias)  # type: ignore[arg-type]


TORCH_FUNCTIONS[F.linear] = functional_linear
