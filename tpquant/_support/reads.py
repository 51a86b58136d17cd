"""Notices Python code that looks at a tensor's values. What it does next cannot be replayed for other values."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.cpu, Tensor.nonzero, torch.nonzero, torch.equal),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__contains__),
}


class WatchForReads(TorchFunctionMode):
    has_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_read |= func in _READS
        return func(*args, **(kwargs or {}))
