"""Says whether a model's Python may be skipped: whether its ops depend on shapes and attributes alone."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of, packages_of_hooks
from tpquant.nn.state import state_of

_PURE_PACKAGES = {"tpquant", "torch", "transformers", "kernels", "peft", "builtins"}
# torch's own hooks keep state: FSDP gathers weights with them, and pruning makes new ones.
_PURE_HOOKS = {"tpquant", "transformers"}


def is_pure(model: nn.Module) -> bool:
    """Returns False if any of a user's code would run: a hook, `forward`, module, style, tensor subclass or mode."""
    return not torch_private.has_custom_modes() and all(
        {*map(package_of, _code_of(module))} <= _PURE_PACKAGES and packages_of_hooks(module) <= _PURE_HOOKS
        for module in model.modules()
    )


def _code_of(module: nn.Module) -> Iterator[Any]:
    state = state_of(module)
    yield from (type(module), type(module).forward, state.patched_forward, state.forward, state.linear_fn)
    if state.site is not None:
        yield state.site.style
    for value in (*vars(module).values(), *module.parameters(recurse=False), *module.buffers(recurse=False)):
        if isinstance(value, Tensor):
            yield torch_private.stored_local(value)
        elif callable(value):
            yield value
