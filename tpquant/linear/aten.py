"""aten's matmul ops. All of them come down to `quantized_linear`, with the quantized operand as the weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant.linear.layer import quantized_linear
from tpquant.tensor import ops_view
from tpquant.tensor.quantized import QuantizedTensor, implements, unsupported

aten = torch.ops.aten


@implements(aten.mm.default, reordered=True)
def mm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.ndim != 2 or right.ndim != 2:
        raise RuntimeError(f"mm takes two matrices; got shapes {list(left.shape)} and {list(right.shape)}")
    if not isinstance(right, QuantizedTensor):
        assert isinstance(left, QuantizedTensor)
        out = quantized_linear(right.t(), left).t().contiguous()
        return out if bias is None else out + bias
    if isinstance(left, QuantizedTensor):
        raise unsupported("a matmul of two quantized tensors")
    return quantized_linear(left, ops_view.t(right), bias)


@implements(aten.addmm.default, reordered=True)
def addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if isinstance(bias, QuantizedTensor):
        raise unsupported("aten.addmm with a quantized bias")
    if alpha == beta == 1 and bias.shape == right.shape[1:]:
        return mm(left, right, bias)
    out = mm(left, right)
    addend = bias.expand(out.shape)
    return out * alpha if beta == 0 else torch.add(addend * beta, out, alpha=alpha)


@implements(aten.mm.out, reordered=True)
def mm_out(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    return _into(out, mm, left, right)


@implements(aten.addmm.out, reordered=True)
def addmm_out(bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor, **factors: float) -> Tensor:
    return _into(out, functools.partial(addmm, **factors), bias, left, right)


@implements("aten.addmm.dtype_out", reordered=True)
def addmm_in_dtype(bias: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, **others: Any) -> Tensor:
    return addmm_out(bias.to(dtype), left.to(dtype), right.to(dtype), **others)


@implements(aten.addmm_.default, reordered=True)
def addmm_(total: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor:
    return addmm_out(total, left, right, out=total, **factors)


def _into(out: Tensor, matmul: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Writes a matmul's result into `out`, as fused losses have it do. As in torch, autocast does not apply."""
    if isinstance(out, QuantizedTensor):
        raise unsupported("a matmul into a quantized tensor")
    with torch.autocast(out.device.type, enabled=False):
        result = matmul(*operands)
    if result.dtype != out.dtype:
        raise RuntimeError(f"out has the dtype {out.dtype}, but the result has {result.dtype}")
    if out.shape != result.shape and out.numel():
        raise RuntimeError(f"out has the shape {list(out.shape)}, but the result has {list(result.shape)}")
    return (out if out.numel() else out.resize_(result.shape)).copy_(result)


@implements(aten.mv.default, reordered=True)
def mv(matrix: Tensor, vector: Tensor) -> Tensor:
    column = ops_view.unsqueeze(vector, 1) if isinstance(vector, QuantizedTensor) else vector.unsqueeze(1)
    return mm(matrix, column).squeeze(1)


@implements(aten.dot.default, reordered=True)
def dot(left: Tensor, right: Tensor) -> Tensor:
    row = ops_view.unsqueeze(left, 0) if isinstance(left, QuantizedTensor) else left.unsqueeze(0)
    return mv(row, right).squeeze(0)


@implements(aten.bmm.default, reordered=True)
def bmm(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim != 3 or right.ndim != 3 or left.shape[0] != right.shape[0]:
        raise RuntimeError(f"bmm takes two equal stacks of matrices; got {list(left.shape)} and {list(right.shape)}")
    outs = [mm(_matrix(left, index), _matrix(right, index)) for index in range(left.shape[0])]
    if not outs:
        return torch.empty(0, left.shape[1], right.shape[2], dtype=left.dtype, device=left.device)
    return torch.stack(outs)


@implements("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default", reordered=True)
def grouped_mm(
    tokens: Tensor, experts: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: None = None
) -> Tensor:
    """Multiplies tokens that are sorted by expert by a stack. `offs` has the end of each expert's run."""
    if offs is None or bias is not None or out_dtype is not None or (tokens.ndim, experts.ndim) != (2, 3):
        raise unsupported("aten._grouped_mm except of sorted tokens and a stack of weights")
    assert isinstance(experts, QuantizedTensor)
    return quantized_linear(tokens, ops_view.transpose(experts, 1, 2), ends=offs)


def _matrix(stack: Tensor, index: int) -> Tensor:
    return ops_view.select(stack, 0, index) if isinstance(stack, QuantizedTensor) else stack[index]
