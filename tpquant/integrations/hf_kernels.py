"""Keeps tpquant's `forward`s when transformers chooses the Hub's kernels anew, as it does on `train()` and `eval()`."""

from typing import Any

from tpquant._support import patches
from tpquant.nn.dispatch import Dispatcher


def _kernelize(kernelize: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """It replaces or removes the `forward` of every module that could have a kernel, such as a norm."""
    ours = {module: module.forward for module in args[0].modules() if isinstance(module.forward, Dispatcher)}
    try:
        return kernelize(*args, **kwargs)
    finally:
        for module, forward in ours.items():
            module.forward = forward


patches.wrap_kernelize(_kernelize)
