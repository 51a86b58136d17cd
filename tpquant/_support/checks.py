"""Raises on a condition that a tensor holds."""

import torch
from torch import Tensor

from tpquant._support import torch_private


def require(condition: Tensor, message: str) -> None:
    """Raises a `RuntimeError` unless the condition is true.

    An assertion on a GPU ends the CUDA context, so the host waits for the value wherever it can. Inside a compiled or
    captured graph it cannot.
    """
    if condition.is_cuda and torch_private.is_plain_eager() and not torch.cuda.is_current_stream_capturing():
        with torch_private.without_torch_functions():  # a capture makes no such read, so it must not count as one
            condition = condition.cpu()
    torch_private.assert_on_device(condition, message)
