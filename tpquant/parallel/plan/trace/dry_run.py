"""Runs a model's code without its weights. A layer computes nothing, and returns random numbers of the right shape."""

import contextlib
import functools
import inspect
import logging
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpquant._support import torch_private
from tpquant.nn import dispatch, modules
from tpquant.nn.stand_ins import copy_with_stand_ins, release
from tpquant.parallel.plan.trace.line_tracer import LineTracer, runs_user_code
from tpquant.parallel.plan.trace.repeats import LayersDiffer, Repeats
from tpquant.parallel.plan.trace.replay import Replayed, Replayer
from tpquant.parallel.plan.trace.snapshots import attributes_of
from tpquant.parallel.state import adapters

_LARGEST_RANDOM_TABLE = 1 << 16  # elements
_SCAN_CHUNK = 8  # tokens. A scan pads to a whole chunk, and the trace's time grows with the square of that.
_DELTA_RULES = {"torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"}  # they get their block's keywords


class DryRun(TorchFunctionMode):
    """A copy of the model, in float32 on the CPU. Two of them compute the same numbers."""

    def __init__(self, model: nn.Module, repeats: Repeats) -> None:
        super().__init__()
        self.running: list[str] = []  # the names of the modules that are being called, the outermost first
        self.calls = Counter[str]()  # of each layer
        self.runs = 0
        self.lines = LineTracer(self.running)
        self.repeats, self.replayer = repeats, Replayer(model, repeats)
        with isolated():
            copies = self.replayer.known_copies()
            self.model = copy_with_stand_ins(model, _one_number, on_the_cpu, copies)
            weakref.finalize(self, release, self.model).atexit = False
            if not repeats.skipped_ids.isdisjoint(copies):
                raise LayersDiffer("something outside a repeated layer holds a part of it")
            traced = {name: module for name, module in self.model.named_modules() if name not in repeats.templates}
            self.user_modules = {name for name, module in traced.items() if runs_user_code(module)}
            # sdpa would pass over what a model that does not support it gives attention, such as sinks.
            has_sdpa = all(getattr(module, "_supports_sdpa", True) for module in traced.values())
            self.plain_attention = "sdpa" if has_sdpa else "eager"
            # The copy knows this run only weakly, so that both are freed without a garbage collection.
            run = weakref.proxy(self)
            for name, module in traced.items():
                _untie_parameters(name, module)
                _take_over(run, name, module)
            self.replayer.copy_attributes(self.model)
            for name, stand_in in self.replayer.stand_ins.items():
                vars(stand_in)["forward"] = functools.partial(_replay, run, name)

    def run(self, name: str, call: Any) -> Any:
        """Returns `call(module)`, for the module of this name."""
        self.running.clear()
        self.runs += 1
        lines = self.lines.tracing() if self.traces_lines() else contextlib.nullcontext()
        with isolated(), self.replayer.running(name), self, lines:
            result = call(self.model.get_submodule(name))
        self.observe(("result", self.runs), result)
        for owner in self.user_modules:
            for attribute, value in attributes_of(self.model.get_submodule(owner)).items():
                if attribute != "config":
                    self.observe((owner, attribute, self.runs), value)
        return result

    def traces_lines(self) -> bool:
        return bool(self.user_modules)

    def observe(self, key: tuple[Any, ...], value: Any) -> None:
        """Gets the input of each layer and repeat, each result, and the attributes that each run leaves."""

    def layer(self, name: str, x: Tensor, outputs: int) -> Tensor:
        self.calls[name] += 1
        self.observe((name, self.calls[name]), x)
        return _random(f"{name} {self.calls[name]}", (*x.shape[:-1], outputs)) - 0.5

    def entered(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes note of a module's call. It may return other arguments, as a forward pre-hook does."""
        self.replayer.entered(name, args, kwargs)
        self.running.append(name)

    def left(self, result: Any) -> Any:
        if (name := self.running[-1]) in self.repeats.by_template:
            result, outputs = self.replayer.left(name, result)
            self.template_returned(name, outputs)
        self.running.pop()
        return result

    def template_returned(self, name: str, outputs: list[Tensor]) -> None:
        """Gets the new tensors that a template has returned."""

    def replayed(self, name: str, call: Replayed) -> None:
        self.calls[name] += 1
        self.observe((name, self.calls[name]), [swap.new for swap in call.changed if not swap.is_handed_on])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and self.running:
            module: Any = self.model.get_submodule(self.running[-1])
            if isinstance(module, nn.Linear) and args[1] is module.weight:
                return self.checked_layer(self.running[-1], args[0], *module.weight.shape)
        if (
            func in (Tensor.mul_, Tensor.div_)
            and isinstance(args[0], nn.Parameter)
            and isinstance(args[-1], int | float)
        ):
            return args[0]  # RWKV rescales its weights, which works on any shard and cannot on a stand-in
        return func(*args, **(kwargs or {}))

    def checked_layer(self, name: str, x: Tensor, outputs: int, inputs: int) -> Tensor:
        if x.shape[-1] != self.input_width(name, inputs) or not x.is_floating_point():
            raise RuntimeError(f"{name} takes {inputs} features, but got {x.dtype} {list(x.shape)}")
        return self.layer(name, x, outputs)

    def input_width(self, name: str, whole: int) -> int:
        return whole


def _take_over(run: DryRun, name: str, module: Any) -> None:
    """Has a module of the copy report its calls to the run, and return random numbers if it is a layer."""
    attributes = vars(module)
    if "forward" in attributes and dispatch.patched_forward(module) is None:
        del attributes["forward"]  # our kernels would hide what they read
    if getattr(attributes.get("config"), "_attn_implementation", "eager") not in ("eager", "sdpa"):
        module.config._attn_implementation = run.plain_attention  # the others need a GPU, or hide what they read
    if name not in run.user_modules:
        _shorten_chunks(module)
    if adapters.is_wrapper(module):
        attributes["forward"] = lambda x, *unused, **also_unused: module.base_layer(x)
    elif modules.is_experts(module):
        attributes["forward"] = functools.partial(_experts, run, name, module)
    elif modules.is_linear(module) and modules.is_plain_linear(module):
        shape = module.weight.shape[:: -1 if modules.is_conv1d(module) else 1]
        attributes["forward"] = lambda *args, **kwargs: run.checked_layer(name, *args, *kwargs.values(), *shape)
    module.register_forward_pre_hook(lambda *call: run.entered(name, *call), with_kwargs=True, prepend=True)
    module.register_forward_hook(lambda module, args, result: run.left(result))


def _shorten_chunks(module: Any) -> None:
    attributes = vars(module)
    if type(attributes.get("chunk_size")) is int and hasattr(module, "A_log"):
        attributes["chunk_size"] = _SCAN_CHUNK
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code and code.co_flags & inspect.CO_VARKEYWORDS and not _DELTA_RULES.isdisjoint(code.co_names):
        attributes["forward"] = functools.partial(module.forward, chunk_size=_SCAN_CHUNK)


def _experts(run: DryRun, name: str, module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    tokens, *routing = (*args, *kwargs.values())
    everything = sum((x.sum() for x in routing if isinstance(x, Tensor)), tokens)
    return run.layer(name, everything, module.down_proj.shape[2 if modules.stores_transposed(module) else 1])


def _replay(run: DryRun, name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch_private.without_modes(), run.lines.pausing():  # none of this is the model's
        call = run.replayer.replay(name, args, kwargs)
        run.replayed(name, call)
    return call.result


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Shuts out the caller's modes and random state, and silences warnings and logs."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, disabled)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.random.fork_rng([]))
        torch.default_generator.manual_seed(0)
        for mode in (torch.inference_mode(False), torch.no_grad(), torch.device("cpu")):
            stack.enter_context(mode)
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def on_the_cpu(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if tensor.is_meta:
        return _random("", tensor.shape) if tensor.is_floating_point() else torch.zeros(tensor.shape, dtype=dtype)
    return tensor.detach().to("cpu", dtype, copy=True)


def _one_number(parameter: Tensor) -> Tensor:
    value = torch.full((), 0.01).expand(parameter.shape) if parameter.is_floating_point() else on_the_cpu(parameter)
    return nn.Parameter(value, requires_grad=False)


def _untie_parameters(name: str, module: nn.Module) -> None:
    """Gives the module parameters that no other has. Small ones are random, so that taking the wrong part shows."""
    table = torch_private.own_parameters(module)
    for attribute, parameter in table.items():
        if parameter is None or not parameter.is_floating_point():
            continue
        is_large = parameter.ndim > 1 and parameter.numel() > _LARGEST_RANDOM_TABLE
        is_depthwise = hasattr(module, "kernel_size") and parameter.shape[1:2] == (1,)
        if modules.is_linear(module) or (is_large and not is_depthwise):
            stand_in = _one_number(parameter)
        else:
            stand_in = nn.Parameter(_random(modules.join(name, attribute), parameter.shape), False)
        table[attribute] = modules.with_attributes_of(parameter, stand_in)


def _random(seed: str, shape: Any) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())), dtype=torch.float32)
