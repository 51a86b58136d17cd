"""Compares a model under a plan with the whole one, on real weights and ranks, before anything is changed.

It takes one block of each kind in turn, in a copy of the modules that shares the model's weights.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.comm.agreement import failing_together
from tpquant.comm.collectives import chunk_sizes
from tpquant.comm.group import group_of
from tpquant.comm.transport import fake_collectives
from tpquant.nn import modules
from tpquant.nn.arguments import Arguments, copied
from tpquant.nn.shards import slot_region
from tpquant.nn.stand_ins import copy_with_stand_ins, release
from tpquant.nn.state import state_of
from tpquant.parallel.install import install_plan
from tpquant.parallel.plan import blocks
from tpquant.parallel.plan.values import Plan
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.blocks import Gather
from tpquant.parallel.styles.experts import DispatchedExperts
from tpquant.parallel.styles.layers import LayerStyle
from tpquant.tensor import QuantizedTensor

_COARSE = 0.04  # what rounding can do to 16-bit sums, to quantized activations, or to compressed sums
_FINE = 1e-3


class _Result(NamedTuple):
    outputs: dict[str, Tensor]  # by module, in the order in which they came
    gradients: dict[str, Tensor]  # by parameter


class _AllSeen(Exception):
    pass


def check(model: nn.Module, mesh: DeviceMesh, plan: Plan, example: Arguments) -> None:
    """Raises on every rank if any finds that the plan changes an output or a gradient. Every rank must call it."""
    if any(parameter.is_meta for parameter in model.parameters()):
        return  # the dry run was all that can be done
    device = next(model.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.inference_mode(False):
        kinds = blocks.distinct(model, plan)
        with failing_together(group_of(mesh)):
            inputs = _inputs_of(model, kinds, example)
            _refuse_unreached(model, plan, [names[0] for names in kinds if inputs.keys().isdisjoint(names)])
        for name, arguments in inputs.items():
            _Comparison(model, mesh, plan, name, arguments).check()


def _refuse_unreached(model: nn.Module, plan: Plan, blocks: list[str]) -> None:
    """Raises for a `gather` block that the example misses. The dry run has checked the others, or they need none."""
    for name in blocks:
        if isinstance(plan.resolved.styles.get(name), Gather) and not modules.is_experts(model.get_submodule(name)):
            raise ValueError(
                f"example_inputs do not reach {name}, so its plan cannot be checked. "
                "Pass inputs that do, or give its layers colwise and rowwise"
            )


@contextlib.contextmanager
def _shallow_copy(model: nn.Module, without: Iterable[str] = ()) -> Iterator[nn.Module]:
    """Yields a copy of the modules that shares the weights, with empty modules in place of those in `without`."""
    empty = {id(model.get_submodule(name)): nn.Module() for name in without}
    copy = copy_with_stand_ins(model, lambda x: nn.Parameter(x.detach(), x.requires_grad), _fresh, empty)
    try:
        yield copy
    finally:
        release(copy)  # or it would keep the whole weights alive once the model is sharded


def _inputs_of(model: nn.Module, kinds: list[list[str]], example: Arguments) -> dict[str, Arguments]:
    """Returns what the first block of each kind is called with. The run ends there."""
    found = dict[str, Arguments]()

    def keep(name: str, names: list[str], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if found.keys().isdisjoint(names):
            found[name] = copied((args, kwargs), _fresh)
        if len(found) == len(kinds) and name:
            raise _AllSeen

    with _shallow_copy(model) as copy:
        for names in kinds:
            for name in names:
                hook = functools.partial(keep, name, names)
                copy.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
        args, kwargs = copied(example, _fresh)
        try:
            with torch.no_grad(), contextlib.suppress(_AllSeen):
                copy(*args, **kwargs)
        except Exception as error:
            raise ValueError(f"the model fails on example_inputs even before it is sharded: {error}") from error
    return found


def _fresh(x: Tensor) -> Tensor:
    return x.detach().clone()


class _Comparison:
    def __init__(self, model: nn.Module, mesh: DeviceMesh, plan: Plan, block: str, arguments: Arguments) -> None:
        self._model, self._mesh, self._group = model, mesh, group_of(mesh)
        self._block, self._arguments, self._doubts = block, arguments, plan.doubts
        self._resolved = plan.resolved.within(block)
        self._has_gradients = any(parameter.requires_grad for parameter in model.parameters())
        self._token_dim = blocks.split_token_dim(plan)
        self._running: list[str] = []
        # The trace has shown that nothing else reaches into these layers.
        self._unused = [
            name for name in plan.repeats if not modules.is_within(name, block) and not modules.is_within(block, name)
        ]

    def check(self) -> None:
        with failing_together(self._group), _shallow_copy(self._model, self._unused) as whole:
            expected = self._run(whole, splits_input=False)
        with _shallow_copy(self._model, self._unused) as sharded:
            install_plan(sharded, self._mesh, self._resolved)
            # A shape error on one rank would leave the others waiting, so each first runs alone.
            with failing_together(self._group), fake_collectives(self._group.name), self._explaining():
                splits_input = self._takes_split_tokens(sharded)
                self._run(sharded, splits_input, expected)
            actual = self._run(sharded, splits_input, expected)
            with failing_together(self._group):
                self._compare(actual, expected, sharded)

    def _takes_split_tokens(self, sharded: nn.Module) -> bool:
        first = next((module for module in sharded.modules() if list(module.parameters(recurse=False))), None)
        return self._token_dim is not None and not (isinstance(first, nn.Embedding) and blocks.scatters(first))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = self._running[-1] if self._running else self._block
            raise self._error(
                name, f"fails once it is sharded ({error})", "its code may assume the whole width"
            ) from error

    def _run(self, model: nn.Module, splits_input: bool, whole: _Result | None = None) -> _Result:
        block, outputs = model.get_submodule(self._block), dict[str, Tensor]()
        args, kwargs = copied(self._arguments, _fresh)
        x = next(iter(torch_private.tensors_in((args, kwargs))), None)
        tracked: dict[str, Tensor] = {
            name: leaf for name, leaf in block.named_parameters(self._block) if leaf.requires_grad
        }
        if x is not None and x.is_floating_point() and self._has_gradients:
            tracked[f"the input of {self._block or 'the model'}"] = x.requires_grad_()
        with torch.set_grad_enabled(self._has_gradients), self._watching(block, outputs):
            change: Callable[..., Tensor] = self._local_tokens if splits_input else Tensor.clone
            args, kwargs = torch_private.map_tensors(
                Tensor, lambda arg: change(arg) if arg is x else arg, (args, kwargs)
            )
            out = _first_tensor(block(*args, **kwargs))
        if out is None:
            return _Result(outputs, {})
        outputs[self._block] = out.detach()
        shape = (whole or _Result(outputs, {})).outputs[self._block].shape
        weights = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(out)
        weights = self._like(weights, out)
        if not (tracked and out.requires_grad and weights.shape == out.shape):
            return _Result(outputs, {})
        found = torch.autograd.grad(out, list(tracked.values()), weights, allow_unused=True)
        return _Result(outputs, {name: grad for name, grad in zip(tracked, found) if grad is not None})

    @contextlib.contextmanager
    def _watching(self, block: nn.Module, outputs: dict[str, Tensor]) -> Iterator[None]:
        def leave(name: str, module: nn.Module, args: Any, result: Any) -> None:
            self._running.pop()
            if _has_whole_output(self._resolved.styles.get(name)) and (out := _first_tensor(result)) is not None:
                outputs.setdefault(name, _fresh(out))

        self._running.clear()
        with contextlib.ExitStack() as hooks:
            for name, module in block.named_modules(prefix=self._block):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: self._running.append(name)))
                hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
            yield

    def _local_tokens(self, whole: Tensor) -> Tensor:
        assert self._token_dim is not None
        sizes = chunk_sizes(whole.shape[self._token_dim], self._group.size)
        return whole.split(sizes, self._token_dim)[self._group.rank].clone()

    def _like(self, whole: Tensor, local: Tensor) -> Tensor:
        """Returns this rank's tokens of `whole`, if that is what `local` has."""
        is_split = self._token_dim is not None and whole.shape != local.shape and whole.ndim > self._token_dim
        return self._local_tokens(whole) if is_split else whole

    def _compare(self, actual: _Result, expected: _Result, sharded: nn.Module) -> None:
        tolerance = self._tolerance(expected)
        for name, out in actual.outputs.items():
            whole = self._like(expected.outputs.get(name, out), out)
            if whole.shape != out.shape and name == self._block:
                problem = f"gives the shape {list(out.shape)} in place of {list(whole.shape)}"
                raise self._error(name, problem, "a colwise layer's outputs stay split; use colwise_rep to gather them")
            if whole.shape == out.shape and (error := _difference(out, whole, 0)) > tolerance:
                raise self._error(name, f"differs from the unsharded one by {error:.2g}", self._cause(out, whole))
        if any(isinstance(style, DispatchedExperts) for style in self._resolved.styles.values()) and self._block:
            return  # each rank's tokens count as different ones there
        # Some gradients are zero but for rounding, such as that of the keys' bias.
        floor = 0.1 * max((_size(grad) for grad in expected.gradients.values()), default=0)
        parameters = dict(sharded.named_parameters(remove_duplicate=False))
        for name, whole in reversed(expected.gradients.items()):
            if name in parameters:
                whole = slot_region(modules.slot_named(sharded, name)).take(whole)
            elif self._token_dim is not None:
                continue
            local = torch_private.stored_local(actual.gradients.get(name, torch.zeros_like(whole)))
            if (error := _difference(local, whole, floor)) > tolerance:
                cause = "each rank may see only a part of it, which replicated_with_grad_allreduce adds up"
                raise self._error(name, f"gets a gradient that is off by {error:.2g}", cause)

    def _tolerance(self, expected: _Result) -> float:
        weights = self._model.get_submodule(self._block).parameters()
        rounds_inputs = any(isinstance(x, QuantizedTensor) and x.format.activations for x in weights)
        is_narrow = any(out.dtype.itemsize < 4 for out in expected.outputs.values())
        is_trained_coarsely = any(state_of(module).linear_fn for module in self._model.modules())
        return _COARSE if rounds_inputs or is_narrow or is_trained_coarsely or self._resolved.compress else _FINE

    def _cause(self, out: Tensor, whole: Tensor) -> str:
        if _difference(out, whole * self._group.size, 0) < _COARSE:
            return "something that every rank has whole was summed"
        return "the ranks' partial results are not added up, or the code before it mixes features that are split"

    def _error(self, name: str, problem: str, cause: str) -> ValueError:
        doubts = (reason for layer, reason in self._doubts.items() if modules.is_within(layer, modules.parent_of(name)))
        likely = self._doubts.get(name) or next(doubts, None) or next(iter(self._doubts.values()), cause)
        return ValueError(f"the plan is wrong: {name or 'the model'} {problem}. The likely cause: {likely}")


def _has_whole_output(style: Style | None) -> bool:
    if isinstance(style, LayerStyle):
        return not style.local and style.output_dim != -1
    return blocks.is_closed(style)


def _first_tensor(value: Any) -> Tensor | None:
    first = next((x for x in torch_private.tensors_in(value) if x.is_floating_point()), None)
    return first.full_tensor() if isinstance(first, DTensor) else first


def _size(x: Tensor) -> float:
    return float(x.detach().float().nan_to_num(0, 0, 0).square().mean().sqrt()) if x.numel() else 0


def _difference(actual: Tensor, expected: Tensor, floor: float) -> float:
    """Returns the error relative to the size of what was expected, or to `floor` if that is larger."""
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return float("inf")
    return _size(actual.float() - expected.float()) / max(_size(expected), floor, 1e-30)
