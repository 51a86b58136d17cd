"""Says which function computes a linear layer, whether or not that has a style. Training installs its own."""

import functools
from typing import Any, Protocol

from torch import Tensor, nn

from tpquant._support import modules, torch_private
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.linear import ALONE, Meeting, linear


class Product(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, meeting: Meeting, /) -> Tensor:
        """As `linear`."""


def install(layer: nn.Module, product: Product) -> None:
    layer.__dict__["_tpquant_product"] = product
    layer.__dict__.setdefault("forward", functools.partial(class_forward, layer))


def product_of(layer: Any) -> Product:
    product = layer.__dict__.get("_tpquant_product")
    # A layer that was trained and then quantized for serving has no more use for its own.
    if product is None or isinstance(torch_private.stored_local(layer.weight), QuantizedTensor):
        return linear
    return product


def patched_forward(module: nn.Module) -> Any:
    """The `forward` that another library has set on this instance, if any."""
    forward = module.__dict__.get("forward")
    return None if getattr(forward, "func", None) is class_forward else forward


def class_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """What the module's class does, with its product if it was given one."""
    if (product := product_of(module)) is linear:
        return type(module).forward(module, *args, **kwargs)
    (x,) = (*args, *kwargs.values())
    return product(x, module.weight.t() if modules.is_conv1d(module) else module.weight, module.bias, ALONE)
