"""Says which function computes a module, beneath any style. Training and `invariant_` install their own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.linear import NO_TP, TPContext, linear
from tpquant.nn import modules
from tpquant.tensor import QuantizedTensor


class LinearFn(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, /) -> Tensor:
        """As `linear`."""


def install(layer: nn.Module, linear_fn: LinearFn) -> None:
    layer.__dict__["_tpquant_product"] = linear_fn
    layer.__dict__.setdefault("forward", _OwnForward(class_forward, layer))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """`forward(module, ...)` then runs in place of the class's."""
    module.__dict__["_tpquant_forward"] = forward
    module.__dict__.setdefault("forward", _OwnForward(class_forward, module))


def replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    return module.__dict__.get("_tpquant_forward")


def uninstall(layer: nn.Module) -> None:
    _remove(layer, "_tpquant_product")


def restore_forward(module: nn.Module) -> None:
    _remove(module, "_tpquant_forward")


def _remove(module: nn.Module, key: str) -> None:
    del module.__dict__[key]
    if (
        isinstance(module.forward, _OwnForward)
        and not {"_tpquant_product", "_tpquant_forward"} & module.__dict__.keys()
    ):
        del module.__dict__["forward"]


def linear_fn_of(layer: Any) -> Any:
    linear_fn = layer.__dict__.get("_tpquant_product")
    if linear_fn is None:
        return linear
    # A layer that was trained and then quantized for serving has no more use for its own.
    weight = getattr(layer, modules.weight_names(layer)[0])
    return linear if isinstance(torch_private.stored_local(weight), QuantizedTensor) else linear_fn


def patched_forward(module: nn.Module) -> Any:
    """The `forward` that another library has set on this instance, if any."""
    if site := module.__dict__.get("_tpquant_site"):
        return site.patched_forward
    forward = module.__dict__.get("forward")
    return None if getattr(forward, "func", None) is class_forward else forward


def class_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """What the module's class does, or what was installed in its place."""
    if forward := module.__dict__.get("_tpquant_forward"):
        return forward(module, *args, **kwargs)
    if (linear_fn := linear_fn_of(module)) is linear:
        return type(module).forward(module, *args, **kwargs)
    (x,) = (*args, *kwargs.values())
    return linear_fn(x, module.weight.t() if modules.is_conv1d(module) else module.weight, module.bias, NO_TP)


class _OwnForward(functools.partial):
    @property
    def __signature__(self) -> inspect.Signature:
        """transformers' `generate` passes a model only the arguments that its `forward` names."""
        (module,) = self.args
        return modules.forward_signature(module)
