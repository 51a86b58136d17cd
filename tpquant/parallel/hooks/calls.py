"""Hooks around each call of a sharded model, which keep its ranks in agreement. In a graph they are ordered ops."""

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import oplib, patches, torch_private
from tpquant.comm.group import Group
from tpquant.comm.steps import Inputs
from tpquant.comm.transport import steps_of, transport_for
from tpquant.nn import modules
from tpquant.nn.state import state_of, update_state
from tpquant.parallel.hooks import inputs
from tpquant.parallel.state import clip, optimizers
from tpquant.parallel.state.replicas import GradientCheck
from tpquant.parallel.styles import dropout, randomness
from tpquant.parallel.styles.base import Site, Style, site_of
from tpquant.parallel.styles.experts import DispatchedExperts
from tpquant.parallel.styles.layers import Colwise

_WATCHES: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """What the hooks of one module know about its plan."""

    has_dropout = True  # unless it is known not to

    def __init__(self, module: nn.Module, inner: nn.Module, group: Group) -> None:
        """`inner` is the module that gets the arguments in the end, if this one only passes them on."""
        sites = _sites(module)
        self.name, self.group = type(module).__name__, group
        self.arguments = _positional_names(inner)
        self.replicated = inputs.replicated_inputs(module)
        self.communicates = not all(map(_is_silent, sites))
        self.device = sites[0].mesh.device_type if sites else "cpu"
        self.has_dropout = any(map(_is_dropout, module.modules()))
        self.gradients = GradientCheck(module, group)
        _WATCHES.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        optimizers.watch()  # this process may never shard a model itself
        _WATCHES.add(self)


def install(model: nn.Module, group: Group) -> None:
    """Puts the hooks on a model. With only dispatched experts, ranks are meant to differ, and it gets none."""
    split = [site for site in _sites(model) if type(site.style) is not Style]
    if group.size == 1 or (split and all(isinstance(site.style, DispatchedExperts) for site in split)):
        return
    # The base model inside can be called by itself.
    base = getattr(model, "base_model", None)
    for module in dict.fromkeys([model, base] if isinstance(base, nn.Module) else [model]):
        _hook(module, module, group)


def install_on_wrapper(wrapper: Any, model: nn.Module) -> None:
    """Hooks peft's wrapper too, which calls the model's `forward` itself and so skips its hooks."""
    if inner := state_of(model).watch:
        _hook(wrapper, model, inner.group)


def _hook(module: nn.Module, inner: nn.Module, group: Group) -> None:
    if state_of(module).watch is None:
        module.register_forward_pre_hook(begin_call, with_kwargs=True)
        module.register_forward_hook(end_call, always_call=True)
    update_state(module, watch=Watch(module, inner, group))


def _sites(model: nn.Module) -> list[Site]:
    return [site for site in map(site_of, model.modules()) if site is not None]


def _is_silent(site: Site) -> bool:
    """Whether its forward pass never waits for another rank."""
    return type(site.style) is Style or (isinstance(site.style, Colwise) and site.style.is_default)


def _is_dropout(module: nn.Module) -> bool:
    return isinstance(module, torch_private.DropoutBase) and module.p > 0


def _note_dropout(model: nn.Module) -> bool:
    """Tells the sites of a model in evaluation mode whether any dropout is on, and returns that."""
    is_on = any(module.training and _is_dropout(module) for module in model.modules())
    for site in _sites(model):
        if site.has_dropout_on != is_on:
            site.has_dropout_on = is_on
    return is_on


def _positional_names(module: nn.Module) -> tuple[str, ...]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return tuple(
        name for name, parameter in modules.forward_signature(module).parameters.items() if parameter.kind in kinds
    )


@patches.never_compiled_alone
def begin_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    watch, has_grad = state_of(module).watch, torch.is_grad_enabled()
    has_dropout_on = watch.has_dropout and not module.training and _note_dropout(module)
    shares_seed = (module.training or has_dropout_on or has_grad) and watch.communicates
    if torch.compiler.is_compiling():
        replicated, split = _values(watch, args, kwargs)
        values = [_as_tensor(value) for value in (*replicated.values(), *split.values())]
        names, group = [*replicated, *split], watch.group.name
        _begin_op([*values, _anchor(watch)], names, len(replicated), watch.name, group, shares_seed, has_grad)
    elif torch_private.is_plain_eager() and steps_of(watch.group.name).begin(watch.name):
        _start([watch], *_values(watch, args, kwargs), shares_seed, has_grad)


@patches.never_compiled_alone
def end_call(module: Any, args: tuple[Any, ...], output: Any) -> Any:
    watch = state_of(module).watch
    output = dropout.without_marks(output) if module.training or watch.has_dropout else output
    if torch.compiler.is_compiling():
        results = [x.detach() for x in torch_private.tensors_in(output) if type(x) is Tensor]
        _end_op([*results, _anchor(watch)], watch.name, watch.group.name)
    elif torch_private.is_plain_eager():
        steps_of(watch.group.name).end(watch.name)
    return output


def _anchor(watch: Watch) -> Tensor:
    """Returns an empty tensor. Inductor frees buffers too early around an op that has none to take its device from."""
    return torch.empty(0, device=watch.device)


def _values(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the inputs that have to be replicated, and the others."""
    named = {watch.arguments[i] if i < len(watch.arguments) else f"argument {i}": value for i, value in enumerate(args)}
    replicated: dict[str, Any] = {}
    split: dict[str, Any] = {}
    for name, value in (*named.items(), *kwargs.items()):
        if value is not None:
            is_whole = watch.replicated == "all" or (watch.replicated == "first" and name in watch.arguments[:1])
            inputs.add_values(replicated if is_whole else split, name, value)
    return replicated, split


def _as_tensor(value: Any) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.float64)


def _start(
    watches: list[Watch], replicated: dict[str, Any], split: dict[str, Any], shares_seed: bool, has_grad: bool
) -> None:
    """Begins the outermost call. One that trains checks the other ranks at once, any other at its first collective."""
    watch, name = watches[0], watches[0].group.name
    if torch_private.is_fake(torch_private.process_group(name)):
        return
    is_capturing = watch.device == "cuda" and torch.cuda.is_current_stream_capturing()
    steps, checks_now = steps_of(name), shares_seed and not is_capturing
    steps.note(Inputs(replicated, split, reads_devices=checks_now), name)
    if checks_now:
        all_gather = functools.partial(_all_gather, watch)
        steps.check(all_gather)
        steps.at_end = randomness.take_first_ranks_state(watch.device, all_gather)
    for each in watches if has_grad and not is_capturing else ():
        each.gradients.await_backward()
    if has_grad and not is_capturing:
        clip.note_gradients_of_shards()


def _all_gather(watch: Watch, x: Tensor) -> Tensor:
    if not torch_private.has_cpu_backend(torch_private.process_group(watch.group.name)):
        x = x.to(watch.device)
    return transport_for(x, watch.group.name).all_gather(x).cpu()


def _begin_in_graph(
    values: list[Tensor], names: list[str], replicated: int, model: str, group: str, shares_seed: bool, has_grad: bool
) -> None:
    """Begins a call from a graph. That serves all models of a class, so it cannot say which one is running."""
    watches = [watch for watch in _WATCHES if (watch.name, watch.group.name) == (model, group)]
    if steps_of(group).begin(model):
        named = list(zip(names, values))
        try:
            _start(watches, dict(named[:replicated]), dict(named[replicated:]), shares_seed, has_grad)
        except BaseException:
            steps_of(group).end(model)
            raise


_begin_op = oplib.define(
    "begin_call(Tensor[] values, str[] names, int replicated, str model, str group, bool shares_seed, bool has_grad)"
    " -> ()",
    _begin_in_graph,
    lambda *unused: None,
    collective=True,
)
_end_op = oplib.define(
    "end_call(Tensor[] results, str model, str group) -> ()",
    lambda results, model, group: steps_of(group).end(model),
    lambda *unused: None,
    collective=True,
)
