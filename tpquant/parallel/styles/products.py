"""Lets other code replace the matrix product of a float linear layer, whether or not that has a style."""

import functools
from typing import Any, Protocol

from torch import Tensor, nn

from tpquant._support import modules, torch_private
from tpquant.comm.group import Group
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.summed_linear import Split


class Product(Protocol):
    def __call__(
        self, x: Tensor, weight: Tensor, dim: int = 0, split: Split | None = None, group: Group | None = None
    ) -> Tensor:
        """This rank's `x @ weight.T`, where `weight` is its part of a matrix that is split along `dim`."""


def install(layer: nn.Module, product: Product) -> None:
    layer.__dict__["_tpquant_product"] = product
    layer.__dict__.setdefault("forward", functools.partial(class_forward, layer))


def product_of(layer: Any) -> Product | None:
    product = layer.__dict__.get("_tpquant_product")
    # A layer that was trained and then quantized for serving has no more use for it.
    return None if product is None or isinstance(torch_private.stored_local(layer.weight), QuantizedTensor) else product


def patched_forward(module: nn.Module) -> Any:
    """The `forward` that another library has set on this instance, if any."""
    forward = module.__dict__.get("forward")
    return None if getattr(forward, "func", None) is class_forward else forward


def class_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """What the module's class does, with its product if it was given one."""
    if (product := product_of(module)) is None:
        return type(module).forward(module, *args, **kwargs)
    (x,) = (*args, *kwargs.values())
    return with_bias(product(x, module.weight.t() if modules.is_conv1d(module) else module.weight), module.bias)


def with_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias.to(out.dtype)
