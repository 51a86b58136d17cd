"""aten's matmul ops. All of them come down to `quantized_linear`, with the quantized operand as the weight."""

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
