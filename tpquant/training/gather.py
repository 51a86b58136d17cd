"""The style that casts a block's input before it is gathered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tpquant.comm.collectives import all_gather, own_slice
from tpquant.comm.group import Group
from tpquant.formats.configs import Float8Config, format_of
from tpquant.formats.grid import SPANNING, Grid
from tpquant.linear.layer import matched
from tpquant.nn import modules
from tpquant.nn.dispatch import linear_fn_of
from tpquant.parallel.styles import Colwise, PrepareInput, activations
from tpquant.parallel.styles.base import Site, site_of
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout
from tpquant.tensor import QuantizedTensor
from tpquant.training.casts import cast_whole
from tpquant.training.fp8 import ELEMENT

_FORMAT = format_of(Float8Config("tensor", dtype=ELEMENT))


@dataclass(frozen=True, kw_only=True)
class PrepareFloat8Input(PrepareInput):
    """`PrepareInput` that gathers FP8 codes, if the layers inside train with the tensorwise recipe.

    The module then gets a `QuantizedTensor`. Under any other recipe, or none, it gets the floats.

    Args:
        child: The name of the layer whose recipe decides. By default, all colwise layers must be tensorwise.
        fwd_config_submodule_fqn: torchao's name for `child`.
    """

    child: str | None = None
    fwd_config_submodule_fqn: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.child is None:
            object.__setattr__(self, "child", self.fwd_config_submodule_fqn)
        elif self.fwd_config_submodule_fqn not in (None, self.child):
            raise TypeError("fwd_config_submodule_fqn is another name for child; pass one of them")

    def layouts(self, module: nn.Module, splitter: Splitter) -> dict[str, Layout]:
        layers = [name for name, layer in module.named_modules() if modules.is_linear(layer)]
        if self.child is not None and self.child not in layers:
            raise ValueError(f"child={self.child!r} is none of its linear layers: {', '.join(layers)}")
        return {}

    def gathered(self, site: Site, x: Tensor) -> Tensor:
        if self.child is None:
            layers = [m for m in site.module.modules() if isinstance(getattr(site_of(m), "style", None), Colwise)]
        else:
            layers = [site.module.get_submodule(self.child)]
        if self.desired_dim is None and {getattr(linear_fn_of(m), "recipe", None) for m in layers} == {"tensorwise"}:
            return activations.replicated(site, x, self.input_dim, _gather)
        return super().gathered(site, x)


def _gather(x: Tensor, dim: int, sizes: Sequence[int], group: Group) -> Tensor:
    return cast_and_gather(matched(x, x.dtype), dim, list(sizes), group.rank, group.name)


def cast_and_gather(x: Tensor, dim: int, sizes: list[int], rank: int, name: str) -> Tensor:
    """Takes only what can stand in a compiled graph."""
    return _CastAndGather.apply(x, dim, sizes, Group(name, rank, len(sizes)))


class _CastAndGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
        ctx.own = dim, sizes, group.rank
        codes, scale = cast_whole(x, ELEMENT, group)
        codes = all_gather(codes.view(torch.uint8), dim, sizes, group).view(ELEMENT)
        return QuantizedTensor(codes, scale, Grid((SPANNING,) * x.ndim), _FORMAT, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return own_slice(grad, *ctx.own), None, None, None
