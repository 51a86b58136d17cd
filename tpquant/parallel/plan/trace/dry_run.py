"""Runs a model's code without its weights. A layer computes nothing, and returns random numbers of the right shape."""

import contextlib
import functools
import logging
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpquant._support import torch_private
from tpquant.nn import dispatch, modules, state
from tpquant.nn.stand_ins import copy_with_stand_ins
from tpquant.parallel.plan.trace.coverage import Coverage, runs_user_code
from tpquant.parallel.plan.trace.snapshots import Snapshot, snapshot
from tpquant.parallel.state import adapters

_LARGEST_RANDOM_TABLE = 1 << 16  # elements
_MODULE_INTERNALS = {*vars(nn.Module()), "forward", "config", state.ATTRIBUTE}


class DryRun(TorchFunctionMode):
    """A copy of the model, in float32 on the CPU. Two of them compute the same numbers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.running: list[str] = []  # the names of the modules that are being called, the outermost first
        self.calls = Counter[str]()  # of each layer
        self.runs = 0
        self.coverage = Coverage(self.running)
        self.user_modules = {name for name, module in model.named_modules() if runs_user_code(module)}
        with isolated():
            self.model = copy_with_stand_ins(model, _one_number, on_the_cpu)
            for name, module in self.model.named_modules():
                _give_own_parameters(name, module)
                self._take_over(name, module)

    def run(self, name: str, call: Any) -> Any:
        """`call(module)`, for the module of this name."""
        self.running.clear()
        self.runs += 1
        with isolated(), self, self.coverage.measuring() if self.user_modules else contextlib.nullcontext():
            result = call(self.model.get_submodule(name))
        self.observe(("result", self.runs), snapshot(result))
        for owner in self.user_modules:
            module = self.model.get_submodule(owner)
            for attribute, value in (vars(module) | torch_private.own_buffers(module)).items():
                if attribute not in _MODULE_INTERNALS:
                    self.observe((owner, attribute, self.runs), snapshot(value))
        return result

    def observe(self, key: tuple[Any, ...], value: Snapshot) -> None:
        """Gets each layer's input, each result, and the attributes that each run leaves."""
        raise NotImplementedError

    def layer(self, name: str, x: Tensor, outputs: int) -> Tensor:
        self.calls[name] += 1
        self.observe((name, self.calls[name]), snapshot(x))
        return _random(f"{name} {self.calls[name]}", (*x.shape[:-1], outputs)) - 0.5

    def entered(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.running.append(name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and self.running:
            module: Any = self.model.get_submodule(self.running[-1])
            if isinstance(module, nn.Linear) and args[1] is module.weight:
                return self._checked_layer(self.running[-1], args[0], *module.weight.shape)
        if (
            func in (Tensor.mul_, Tensor.div_)
            and isinstance(args[0], nn.Parameter)
            and isinstance(args[-1], int | float)
        ):
            return args[0]  # RWKV rescales its weights, which works on any shard and cannot on a stand-in
        return func(*args, **(kwargs or {}))

    def _checked_layer(self, name: str, x: Tensor, outputs: int, inputs: int) -> Tensor:
        if x.shape[-1] != self.input_width(name, inputs) or not x.is_floating_point():
            raise RuntimeError(f"{name} takes {inputs} features, but got {x.dtype} {list(x.shape)}")
        return self.layer(name, x, outputs)

    def input_width(self, name: str, whole: int) -> int:
        return whole

    def _take_over(self, name: str, module: Any) -> None:
        own = vars(module)
        if "forward" in own and dispatch.patched_forward(module) is None:
            del own["forward"]  # our kernels would hide what they read
        if hasattr(own.get("config"), "_attn_implementation") and module.config._attn_implementation != "eager":
            module.config._attn_implementation = "sdpa"  # the others need a GPU, or hide what they read
        if adapters.is_wrapper(module):
            own["forward"] = lambda x, *unused, **also_unused: module.base_layer(x)
        elif modules.is_experts(module):
            own["forward"] = functools.partial(self._experts, name, module)
        elif modules.is_linear(module) and modules.is_plain_linear(module):
            shape = module.weight.shape[:: -1 if modules.is_conv1d(module) else 1]
            own["forward"] = lambda *args, **kwargs: self._checked_layer(name, *args, *kwargs.values(), *shape)
        module.register_forward_pre_hook(functools.partial(self.entered, name), with_kwargs=True, prepend=True)
        module.register_forward_hook(self._left)

    def _left(self, *unused: Any) -> None:
        self.running.pop()

    def _experts(self, name: str, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        tokens, *routing = (*args, *kwargs.values())
        everything = sum((x.sum() for x in routing if isinstance(x, Tensor)), tokens)
        return self.layer(name, everything, module.down_proj.shape[2 if modules.stores_transposed(module) else 1])


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Neither the caller's modes nor its random state matter meanwhile, and nothing is printed."""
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


def _give_own_parameters(name: str, module: nn.Module) -> None:
    """Tied ones are told apart. Small ones get random values, so that taking the wrong part of one shows."""
    table = torch_private.own_parameters(module)
    for attribute, parameter in table.items():
        if parameter is None or not parameter.is_floating_point():
            continue
        if modules.is_linear(module) or (parameter.ndim > 1 and parameter.numel() > _LARGEST_RANDOM_TABLE):
            table[attribute] = _one_number(parameter)
        else:
            table[attribute] = nn.Parameter(_random(modules.join(name, attribute), parameter.shape), False)


def _random(seed: str, shape: Any) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())), dtype=torch.float32)
