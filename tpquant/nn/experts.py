"""Sends tokens through a stack of experts, whole or split. A slot is one token's visit to one expert."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import op_mode
from tpquant.comm.collectives import fan_out
from tpquant.linear import NO_TP, TPContext, linear, stages
from tpquant.linear.layer import experts_linear
from tpquant.nn import dispatch, modules
from tpquant.nn.state import state_of
from tpquant.tensor import QuantizedTensor


class Routing(NamedTuple):
    tokens: Tensor
    chosen: Tensor  # `[tokens, slots]`. A number past the last expert means none.
    weights: Tensor | None  # None if the tokens are weighted already, and each has one slot


class Stacks(NamedTuple):
    """What a rank holds of the experts. The weights are `[experts, outputs, inputs]`."""

    up: Tensor
    up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None


def up_name(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def stacks_of(module: Any, get: Callable[[str], Tensor]) -> Stacks:
    parts: list[Any] = []
    for name in (up_name(module), "down_proj"):
        parts.append(get(name).transpose(1, 2) if modules.stores_transposed(module) else get(name))
        parts.append(get(f"{name}_bias") if getattr(module, "has_bias", False) else None)
    return Stacks(*parts)


def routing_of(module: Any, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Routing:
    """Returns the routing in the arguments of a module that has `count` experts in all."""
    tokens, *others = (*args, *kwargs.values())
    if not modules.takes_every_token(module):
        chosen, weights = sorted(others, key=Tensor.is_floating_point) if kwargs else others
        return Routing(tokens, chosen, weights)
    experts = torch.arange(count, device=tokens.device).repeat_interleave(len(tokens) // count)
    return Routing(tokens, experts.masked_fill((tokens == 0).all(-1), count).unsqueeze(1), None)  # zeros give zeros


def slot_outputs(
    module: Any,
    tokens: Tensor,
    chosen: Tensor,
    stacks: Stacks,
    tp_contexts: tuple[TPContext, TPContext] = (NO_TP, NO_TP),
) -> Tensor:
    """Returns each slot's output, as `[tokens * slots, width]`, with zeros where its expert is not in `stacks`."""
    count = stacks.down.shape[0]
    experts, order = chosen.flatten().sort(stable=True)
    sorted_tokens = tokens[order // chosen.shape[-1]]
    if not count:
        return _nothing(sorted_tokens, stacks)
    ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True)
    linear_fn = _linear_fn_for(module)
    hidden = linear_fn(sorted_tokens, stacks.up, None, tp_contexts[0], ends)
    if stacks.up_bias is not None:
        hidden = hidden + stacks.up_bias[experts.clamp(max=count - 1)]
    out = linear_fn(_activated(module, hidden), stacks.down, None, tp_contexts[1], ends)
    if stacks.down_bias is not None:
        out = out + stacks.down_bias[experts.clamp(max=count - 1)] * (experts < count).unsqueeze(1)
    return out[order.argsort()]


def combined(module: Any, slots: Tensor, routing: Routing) -> Tensor:
    """Returns each token's weighted sum."""
    if routing.weights is None:
        return slots
    if getattr(module, "has_post_expert_norm", False):
        slots = module._apply_post_expert_norm(slots, routing.chosen.flatten())
    weighted = slots.unflatten(0, routing.chosen.shape) * routing.weights.unsqueeze(-1)
    return weighted.sum(1).to(routing.tokens.dtype)


def through_experts(
    module: Any, routing: Routing, stacks: Stacks, tp_contexts: tuple[TPContext, TPContext] = (NO_TP, NO_TP)
) -> Tensor:
    """Runs the experts on a rank that has all of them, or a part of each.

    `tp_contexts` are those of the up and the down projection.
    """
    tokens = fan_out(routing.tokens, tp_contexts[0].group)
    return combined(module, slot_outputs(module, tokens, routing.chosen, stacks, tp_contexts), routing)


def experts_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Runs in place of the `forward` of experts that are not split."""
    stacks = stacks_of(module, lambda name: getattr(module, name))
    if are_plain_floats(module, stacks):
        return type(module).forward(module, *args, **kwargs)
    return through_experts(module, routing_of(module, stacks.down.shape[0], args, kwargs), stacks)


def are_plain_floats(module: Any, stacks: Stacks) -> bool:
    """Whether transformers' own code can run them: they have no format, no recipe and no `invariant_`."""
    is_plain = dispatch.linear_fn_of(module) is linear and state_of(module).op_mode is None
    return is_plain and not isinstance(stacks.down, QuantizedTensor)


def _linear_fn_for(module: Any) -> Callable[..., Tensor]:
    linear_fn = dispatch.linear_fn_of(module)
    return _float_or_quantized if linear_fn is linear else functools.partial(_with_recipe, linear_fn)


@op_mode.outside
def _with_recipe(linear_fn: Callable[..., Tensor], *operands: Any) -> Tensor:
    return linear_fn(*operands)


def _float_or_quantized(x: Tensor, stack: Tensor, bias: None, tp: TPContext, ends: Tensor) -> Tensor:
    if isinstance(stack, QuantizedTensor):
        return experts_linear(x, stack, tp, ends)
    runs = itertools.pairwise([0, *ends.tolist()])
    # The first is there even if it has no token, so that every rank's backward pass has the same collectives.
    used = [(run, weight) for index, (run, weight) in enumerate(zip(runs, stack)) if run[1] > run[0] or not index]
    sums = torch.cat([F.linear(x[start:stop], weight) for (start, stop), weight in used])
    return stages.finish_floats(F.pad(sums, (0, 0, 0, len(x) - len(sums))), bias, tp)


def _activated(module: Any, hidden: Tensor) -> Tensor:
    if modules.takes_every_token(module):
        gate, up = hidden.chunk(2, -1)
        return up * module.act_fn(gate)
    return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)


def _nothing(tokens: Tensor, stacks: Stacks) -> Tensor:
    """Returns zeros for a rank with no expert. They depend on its inputs, so that it joins the backward pass."""
    trained = [part.sum() for part in stacks if part is not None and part.requires_grad]
    return sum(trained, tokens[:, :0].sum(1, keepdim=True)).expand(-1, stacks.down.shape[1])
