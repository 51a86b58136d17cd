"""The private torch names for function and dispatch modes, and for all else that watches or changes eager ops."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_torch_functions = torch._C.DisableTorchFunction
no_torch_function = torch._C._disabled_torch_function_impl
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def is_observed() -> bool:
    """Returns whether anything watches or changes eager ops: a mode, a transform, autocast, a tracer, a profiler."""
    C = torch._C
    return bool(
        C._len_torch_dispatch_stack()
        or C._is_any_autocast_enabled()
        or C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def function_modes() -> list[Any]:
    """Returns this thread's torch function modes, the outermost first."""
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def call_in_dispatch_mode(mode: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function in a mode. `with mode` would also set flags for the whole process, which threads garble."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def has_custom_modes() -> bool:
    """Returns whether a torch function or dispatch mode is active, other than that of a default device."""
    return bool(torch._C._len_torch_dispatch_stack()) or any(
        type(mode).__module__ != "torch.utils._device" for mode in function_modes()
    )


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hides the ops that run meanwhile from every function mode, dispatch mode and tensor subclass."""
    with without_torch_functions(), torch._C._DisableTorchDispatch():
        yield


def is_in_a_compiled_graph() -> bool:
    """Returns whether the code that `torch.compile` made is among the callers. Modes stay on while it runs."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(frame.f_code.co_filename.endswith("runtime_wrappers.py") for frame in frames)


def is_transformed() -> bool:
    """Returns whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or is_differentiating_forward()


def is_differentiating_forward() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    return is_differentiating_forward() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_plain_eager() -> bool:
    """Returns whether tensors have their values, and nothing traces or transforms what is done with them."""
    return not (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or is_transformed())
