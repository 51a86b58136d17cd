"""All that tpquant keeps on a module, as one immutable value under one attribute."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tpquant.sharding.region import Mark

ATTRIBUTE = "_tpquant"


class ModuleState(NamedTuple):
    """What tpquant keeps on one module.

    Read it with `state_of`, and change it with `update_state`, or with `dispatch` if that affects `forward`.
    A change makes a new value, so a copy of a module may share it, and restoring the attribute undoes the change.
    """

    # What the module runs, the outermost first. See dispatch.py.
    op_mode: Any = None  # the class of the `OpMode` that it runs in, from `invariant_`
    site: Any = None  # the `Site` of its tensor-parallel style
    patched_forward: Callable[..., Any] | None = None  # what another library had set on it before the style came
    forward: Callable[..., Any] | None = None  # called with the module, in place of its class's `forward`
    linear_fn: Any = None  # the `LinearFn` of a training recipe

    kv_dtype: torch.dtype | None = None  # to which attention rounds its keys and values, from `invariant_`
    is_calibrated: bool = False  # whether its codes came from more than its float weights
    shards: Mapping[str, Mark] = {}  # by name, its parameters that are shards but not DTensors
    watch: Any = None  # on a sharded model, the `Watch` that keeps the ranks' calls in step
    adapter_hooks: tuple[RemovableHandle, ...] = ()  # those that will shard a new LoRA adapter at its first use
    frequencies: Mapping[tuple[str, torch.device], Tensor] = {}  # a cache of a rotary embedding's, in float32
    origin: Any = None  # the folder that a model was read from, in built-in types

    def __reduce__(self) -> Any:
        # Fields go by name, so that a later version may add some. A model that tpquant has only seen being loaded
        # must unpickle where tpquant is not installed, so its state becomes a plain dict.
        fields = {name: value for name, value in self._asdict().items() if value is not self._field_defaults[name]}
        return dict if fields.keys() <= {"origin"} else restore_state, (fields,)


_EMPTY = ModuleState()


def restore_state(fields: dict[str, Any]) -> ModuleState:
    return ModuleState(**fields)


def state_of(module: nn.Module) -> ModuleState:
    """Returns the module's state, which is empty if tpquant has not touched it."""
    state = module.__dict__.get(ATTRIBUTE, _EMPTY)
    return state if type(state) is ModuleState else restore_state(state)


def update_state(module: nn.Module, **changes: Any) -> None:
    """Sets these fields. A module whose state becomes empty loses the attribute."""
    state = state_of(module)._replace(**changes)
    if all(value is default for value, default in zip(state, _EMPTY)):
        module.__dict__.pop(ATTRIBUTE, None)
    else:
        module.__dict__[ATTRIBUTE] = state
