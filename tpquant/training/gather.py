"""The FP8 all-gather of a block's input, for sequence parallelism under the tensorwise recipe."""

from typing import Any

import torch
from torch import Tensor

from tpquant.comm.collectives import all_gather, local_slice
from tpquant.comm.group import Group
from tpquant.formats.configs import Float8Config, format_of
from tpquant.formats.grid import SPANNING, Grid
from tpquant.tensor import QuantizedTensor
from tpquant.training.casts import cast_whole
from tpquant.training.fp8 import ELEMENT

_FORMAT = format_of(Float8Config("tensor", dtype=ELEMENT))


def cast_and_gather(x: Tensor, dim: int, sizes: list[int], rank: int, name: str) -> Tensor:
    """Casts to FP8, then all-gathers the codes. It takes only what can stand in a compiled graph."""
    return _CastAndGather.apply(x, dim, sizes, Group(name, rank, len(sizes)))


class _CastAndGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
        ctx.split = dim, sizes, group.rank
        codes, scale = cast_whole(x, ELEMENT, group)
        codes = all_gather(codes.view(torch.uint8), dim, sizes, group).view(ELEMENT)
        return QuantizedTensor(codes, scale, Grid((SPANNING,) * x.ndim), _FORMAT, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return local_slice(grad, *ctx.split), None, None, None
