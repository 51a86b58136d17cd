"""Hooks on a sharded model that check, once a call, that its ranks still agree. Compiled code goes without."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.comm.group import Group
from tpquant.comm.transport import steps_of
from tpquant.parallel import replicas


def watch(model: nn.Module, group: Group) -> None:
    if group.size == 1 or "_tpquant_group" in model.__dict__:
        return
    # peft calls the model's `forward` itself, which skips its hooks but not those of the base model inside.
    base = getattr(model, "base_model", None)
    for module in dict.fromkeys([model, base] if isinstance(base, nn.Module) else [model]):
        module.__dict__.update(_tpquant_group=group, _tpquant_compared=0)
        module.register_forward_pre_hook(_begin, with_kwargs=True)
        module.register_forward_hook(_end, always_call=True)


def _begin(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch_private.is_plain_eager():
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        steps_of(module._tpquant_group.name).begin(module, first)


def _end(module: Any, args: tuple[Any, ...], output: Any) -> None:
    if not (torch_private.is_plain_eager() and steps_of(module._tpquant_group.name).end(module)):
        return
    if torch.is_grad_enabled() and module._tpquant_compared < replicas.COMPARED_BACKWARD_PASSES:
        tracked = [x for x in torch_private.tensors_in(output) if x.grad_fn is not None]
        if tracked:
            torch.autograd.graph.register_multi_grad_hook(tracked, functools.partial(_compare, module), mode="any")


def _compare(module: Any, grad: Tensor) -> None:
    if grad.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    module.__dict__["_tpquant_compared"] += 1
    torch_private.after_this_backward(
        functools.partial(replicas.warn_of_different_gradients, module, module._tpquant_group)
    )
