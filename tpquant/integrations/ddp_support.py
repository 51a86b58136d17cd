"""Lets `DistributedDataParallel` wrap a model with quantized weights, such as the base of an adapter."""

from typing import Any

import torch
from torch import Tensor

from tpquant._support import patches
from tpquant.tensor import QuantizedTensor


def _broadcast(broadcast: Any, instance: None, args: Any, kwargs: Any) -> None:
    """Gives every replica the first one's codes and scales. They go as bytes, which any backend can send."""
    group, tensors, *options = args
    plain: list[Tensor] = [x for x in tensors if not isinstance(x, QuantizedTensor)]
    broadcast(group, plain, *options, **kwargs)
    for part in (part for x in tensors if isinstance(x, QuantizedTensor) for part in x.parts()):
        dense = part.contiguous()
        broadcast(group, [dense.view(-1).view(torch.uint8)], *options, **kwargs)
        if dense is not part:
            part.copy_(dense)


patches.wrap_ddp_broadcast(_broadcast)
