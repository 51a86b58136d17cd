"""A linear layer for each expert, over tokens that are sorted by expert."""

from typing import Any

import torch
from torch import Tensor

from tpquant import kernels
from tpquant._support import oplib, torch_private
from tpquant.comm.collectives import needs_grad, with_summed_gradient
from tpquant.comm.group import Group
from tpquant.kernels import experts
from tpquant.kernels.spec import LinearSpec
from tpquant.tensor.linear import check_operands, matched, transposed_spec
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.summed_linear import Split, run_stages, where_and_name


def expert_linear(
    x: Tensor,
    stack: QuantizedTensor,
    ends: Tensor,
    split: Split | None = None,
    group: Group | None = None,
) -> Tensor:
    """`ends` has the end of each expert's run of tokens. With `split`, all experts share one `summed_linear`."""
    with torch_private.without_subclass_functions():
        x = matched(x, stack.dtype)
    where, name = where_and_name(split, group)
    blocks = stack.grid.axes[0]
    operands = x, stack.qdata, stack.scale, ends, [blocks.block, blocks.offset], stack.spec, where, name
    return _FrozenExpertLinear.apply(*operands) if needs_grad(x) else _op(*operands)


def _run(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    ends: Tensor,
    blocks: list[int],
    fields: list[int],
    where: list[int],
    name: str,
) -> Tensor:
    check_operands(x, codes, scale, None)
    backend = experts.backend(kernels.backend(x, codes), ends, *blocks)
    return run_stages(backend, x, codes, scale, None, LinearSpec(*fields), where, name)


_op = oplib.define(
    "expert_linear(Tensor x, Tensor codes, Tensor scale, Tensor ends, int[] blocks, int[] spec, int[] where, "
    "str group) -> Tensor",
    _run,
    lambda x, codes, *others: x.new_empty((x.shape[0], codes.shape[1])),
    collective=True,
)


class _FrozenExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        codes: Tensor,
        scale: Tensor,
        ends: Tensor,
        blocks: Any,
        spec: Any,
        where: Any,
        name: str,
    ) -> Tensor:
        ctx.save_for_backward(codes, scale, ends)
        ctx.blocks, ctx.spec, ctx.group_name = blocks, spec, name
        return _op(x, codes, scale, ends, blocks, spec, where, name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        codes, scale, ends = ctx.saved_tensors
        if needs_grad(grad) and ctx.group_name:  # for a second derivative
            grad = with_summed_gradient(grad, ctx.group_name)
        operands: tuple[Any, ...] = grad, codes.mT, scale.mT, ends, ctx.blocks, transposed_spec(ctx.spec), [], ""
        return _FrozenExpertLinear.apply(*operands) if needs_grad(grad) else _op(*operands), *[None] * 7
