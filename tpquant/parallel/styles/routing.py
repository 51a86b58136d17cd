"""Sends tokens through a stack of gated experts, whole or split."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant._support import modules
from tpquant.comm.collectives import fan_out
from tpquant.parallel.styles import products
from tpquant.tensor.linear import ALONE, Meeting, linear
from tpquant.tensor.linear.layer import has_expert_kernels, quantized_linear


def stack_product(module: Any, *stacks: Tensor) -> Callable[..., Tensor] | None:
    """What multiplies sorted tokens by these stacks. With None, the module's own code has to."""
    if not modules.is_gated_experts(module):
        return None
    if (product := products.product_of(module)) is not linear:
        return product
    return quantized_linear if all(map(has_expert_kernels, stacks)) else None


def through_experts(
    module: Any,
    routed: tuple[Tensor, ...],
    stacks: tuple[Tensor, Tensor],
    meetings: tuple[Meeting, Meeting] = (ALONE, ALONE),
) -> Tensor:
    """`routed` is the tokens, and for each its experts and their weights. The rest is for gate-and-up, then down."""
    (tokens, chosen, weights), (gate_up, down) = routed, stacks
    product = stack_product(module, *stacks)
    assert product is not None
    experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(down.shape[0], device=experts.device), right=True)
    sorted_tokens = fan_out(tokens, meetings[0].group)[order // chosen.shape[-1]]
    hidden = module._apply_gate(product(sorted_tokens, gate_up, None, meetings[0], ends))
    out = product(hidden, down, None, meetings[1], ends)
    weighted = out[order.argsort()].unflatten(0, chosen.shape) * weights.unsqueeze(-1)
    if products.replaced_forward(module) is None:
        return weighted.sum(1).to(tokens.dtype)  # as transformers does
    return sum_in_order(weighted, 1).to(tokens.dtype)


def sum_in_order(x: Tensor, dim: int) -> Tensor:
    """Over a short dim. The order of torch's own sum depends on the other dims."""
    first, *others = x.to(torch.promote_types(x.dtype, torch.float32)).unbind(dim)
    return sum(others, first)


def experts_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """In place of the `forward` of experts that are not split."""
    stacks = module.gate_up_proj, module.down_proj
    if len(args) != 3 or stack_product(module, *stacks) is None:
        return type(module).forward(module, *args, **kwargs)
    return through_experts(module, args, stacks)
