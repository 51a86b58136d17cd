"""The one `forward` that tpquant sets on a module. It runs what the module's state names, in this order:

1. `site`: a tensor-parallel style, which goes on to the rest by calling `site.run_module`.
2. `patched_forward`: what another library had set on the instance. If that wraps a `Dispatcher`, it goes on too.
3. `forward`: a replacement for the class's, from `invariant_` or from training.
4. `linear_fn`: a training recipe, in place of a linear layer's `F.linear`.
5. The class's own `forward`.

All of that happens inside its `op_mode`, if it has one.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from tpquant._support import op_mode, torch_private
from tpquant.linear import NO_TP, TPContext, linear
from tpquant.nn import modules
from tpquant.nn.state import ModuleState, state_of, update_state
from tpquant.tensor import QuantizedTensor


class LinearFn(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, /) -> Tensor:
        """Computes a linear layer, as `linear` does."""


def dispatch(module: Any, with_style: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the module from step 1, or without `with_style` from step 3."""
    state = state_of(module)
    if state.op_mode is None:
        return _run(module, state, with_style, args, kwargs)
    if _runs_only_our_kernels(module, state):
        return _run_outside_the_mode(module, state, with_style, args, kwargs)
    if op_mode.is_on():
        return _run(module, state, with_style, args, kwargs)
    # Any module may be the outermost: gradient checkpointing runs a layer again by itself.
    with state.op_mode():
        return _run(module, state, with_style, args, kwargs)


def _runs_only_our_kernels(module: Any, state: ModuleState) -> bool:
    """Whether it is a plain layer that is quantized or has a recipe. Their own ops must stay as they are."""
    if not modules.is_plain_linear(module) or state.patched_forward is not None:
        return False
    weight = torch_private.own_parameters(module).get("weight")
    return state.linear_fn is not None or isinstance(torch_private.stored_local(weight), QuantizedTensor)  # type: ignore[arg-type]


def _run(module: Any, state: ModuleState, with_style: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if with_style:
        return state.site.style.forward(state.site, *args, **kwargs)
    if state.forward is not None:
        return state.forward(module, *args, **kwargs)
    if (linear_fn := linear_fn_of(module)) is linear and not _would_round_its_bias(module):
        return type(module).forward(module, *args, **kwargs)
    (x,) = (*args, *kwargs.values())
    return linear_fn(x, module.weight.t() if modules.is_conv1d(module) else module.weight, module.bias, NO_TP)


def _would_round_its_bias(module: Any) -> bool:
    """Under autocast, `Conv1D`'s own `addmm` does. A sharded layer does not, and the two must agree."""
    return torch_private.is_any_autocast_enabled() and modules.is_conv1d(module) and modules.is_plain_linear(module)


_run_outside_the_mode = op_mode.outside(_run)


class InOpMode(functools.partial):
    """A `forward` that another library had set on a module, which now runs inside the module's `op_mode`."""

    mode: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if op_mode.is_on() else self.mode():
            return self.func(*self.args, *args, **self.keywords, **kwargs)


class Dispatcher(functools.partial):
    """`dispatch`, bound to a module as its `forward`. Unlike a closure, a partial follows a copy or a pickle.

    `with_style` is bound too: a wrapper that was made before the style came runs beneath it, and must not re-enter it.
    """

    @property
    def __signature__(self) -> inspect.Signature:
        # transformers' `generate` passes a model only the arguments that its `forward` names.
        return modules.forward_signature(self.args[0])


def beneath_style(module: nn.Module) -> Callable[..., Any]:
    """Returns the function that runs the module from step 2."""
    patched = state_of(module).patched_forward
    return functools.partial(dispatch, module, False) if patched is None else patched


def set_site(module: nn.Module, site: Any) -> None:
    """Puts a style in charge of the module."""
    update_state(module, site=site, patched_forward=patched_forward(module))
    module.__dict__["forward"] = Dispatcher(dispatch, module, True)


def set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Has `forward(module, ...)` run in place of the class's. None undoes that."""
    update_state(module, forward=forward)
    _attach_or_detach(module)


def set_op_mode(module: nn.Module, mode: type[op_mode.OpMode]) -> None:
    """Has the module run inside this mode."""
    update_state(module, op_mode=mode)
    if not isinstance(forward := module.__dict__.get("forward"), Dispatcher | InOpMode | nn.Module | None):
        wrapped = module.__dict__["forward"] = InOpMode(forward)
        wrapped.mode = mode
    _attach_or_detach(module)


def set_linear_fn(layer: nn.Module, linear_fn: LinearFn | None) -> None:
    """Has a layer or a stack of experts compute its matmuls with `linear_fn`. None undoes that."""
    update_state(layer, linear_fn=linear_fn)
    _attach_or_detach(layer)


def _attach_or_detach(module: nn.Module) -> None:
    """Leaves a `Dispatcher` on the module only if it has something to run. Another library's `forward` stays."""
    state = state_of(module)
    if state.forward is not None or state.linear_fn is not None or state.op_mode is not None:
        module.__dict__.setdefault("forward", Dispatcher(dispatch, module, False))
    elif state.site is None and isinstance(module.forward, Dispatcher):
        del module.__dict__["forward"]


def linear_fn_of(layer: Any) -> Any:
    """Returns the function that computes the layer's matmuls: its recipe, or else `linear`."""
    linear_fn = state_of(layer).linear_fn
    if linear_fn is None:
        return linear
    # A layer that was trained and then quantized for serving has no more use for its recipe.
    weight = getattr(layer, modules.weight_names(layer)[0])
    return linear if isinstance(torch_private.stored_local(weight), QuantizedTensor) else linear_fn


def patched_forward(module: nn.Module) -> Any:
    """Returns the `forward` that another library has set on this instance, beneath any style, or None."""
    state = state_of(module)
    if state.site is not None:
        return state.patched_forward
    forward = module.__dict__.get("forward")
    return None if isinstance(forward, Dispatcher) else forward


def with_parameters(
    module: nn.Module, stand_ins: Mapping[str, Tensor], forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> Any:
    """Calls `forward` while the module has these tensors in place of its parameters."""
    table = torch_private.own_parameters(module)
    held = {name: table[name] if name in table else getattr(module, name) for name in stand_ins}  # or parametrized
    originals = {name: table[name] for name, tensor in stand_ins.items() if tensor is not held[name]}
    for name in originals:
        table[name] = stand_ins[name]
    try:
        return forward(*args, **kwargs)
    finally:
        for name, original in originals.items():
            table[name] = original
