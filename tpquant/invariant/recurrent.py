"""Makes transformers' convolution, gated delta rule and Mamba layers invariant.

Such a layer takes a prompt in chunks and decodes by a recurrence, and the two round differently. Here its `forward`
runs as it is, but finds stand-ins under the names of those functions, which use one kernel for both.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant._support.rebinding import beneath_decorators, with_globals
from tpquant.invariant.overridden import Overridden
from tpquant.invariant.recurrent_states import CachedStates, GeneratorStates, States
from tpquant.linear import NO_TP
from tpquant.nn.dispatch import linear_fn_of
from tpquant.nn.modules import author_of

_OLD_NAMES_OF_CACHE = ("cache_params", "past_key_values")
_ABOUT_PACKING = ("seq_idx", "cu_seq_lens_q")  # the actions say the same


def forward_for(module: nn.Module) -> Callable[..., Any] | None:
    """Returns an invariant `forward` for a recurrent layer, to be called with the module first, or else None."""
    owner = author_of(module)
    return None if _with_stand_ins(vars(owner)["forward"]) is None else RecurrentForward(owner)


def uses_states(module: nn.Module) -> bool:
    """Returns whether the module is a recurrent layer that `forward_for` knows."""
    return forward_for(module) is not None


class RecurrentForward:
    """The `forward` of a class of recurrent layers, on the invariant kernels.

    It takes two more keywords. `tpquant_actions` is each token's `Action`, as `[batch, tokens]`, if there is padding or
    packing. `tpquant_cache` holds the states in a Generator.
    """

    def __init__(self, owner: Any) -> None:
        if (forward := _with_stand_ins(owner.forward)) is None:
            raise RuntimeError(f"{owner.__name__} has changed, and tpquant can no longer make it invariant")
        self._owner, self._forward = owner, forward
        self._cache_index = list(inspect.signature(inspect.unwrap(owner.forward)).parameters).index("cache") - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return RecurrentForward, (self._owner,)

    def __call__(
        self, module: nn.Module, /, *args: Any, tpquant_actions: Any = None, tpquant_cache: Any = None, **kwargs: Any
    ) -> Any:
        index, cache = self._cache_index, None
        for name in (*_OLD_NAMES_OF_CACHE, "cache"):
            cache = kwargs.pop(name, cache)
        cache = args[index] if index < len(args) else cache
        states = CachedStates(cache, tpquant_actions) if tpquant_cache is None else GeneratorStates(tpquant_cache)
        kwargs = {name: value for name, value in kwargs.items() if name not in _ABOUT_PACKING}
        if tpquant_cache is not None and "attention_mask" in kwargs:
            kwargs["attention_mask"] = None  # a step has no padding, and Mamba hands on the mask made for attention
        if index < len(args):
            return self._forward(module, *args[:index], states, *args[index + 1 :], **kwargs)
        return self._forward(module, *args, cache=states, **kwargs)


# The stand-ins. Each has the parameters of transformers' function, and gets a `States` where that gets a cache.


def _convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: States,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    from transformers.activations import ACT2FN

    out = cache.convolve(hidden_states.mT, conv1d.weight.squeeze(1), conv1d.bias, layer_idx, state_idx)
    return (out if activation is None else ACT2FN[activation](out)).mT


def _dynamic_convolution(
    hidden_states: Tensor,
    static_weight: Tensor,
    dynamic_weights: Tensor,
    cache: States,
    layer_idx: int,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    """Each token adds taps of its own for each head. Here the first tap is the one for the token itself."""
    heads, taps = dynamic_weights.shape[-2:]
    weight = static_weight.float().T.view(heads, -1, taps) + dynamic_weights.float().unsqueeze(-2)
    return cache.convolve(hidden_states, weight.flatten(2, 3).flip(-1), None, layer_idx, state_idx)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: States,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    log_decay = g[..., None] if g.ndim == 4 else g[..., None, None]  # Kimi has one for each feature of a key
    scale = key.shape[-1] ** -0.5
    out = initial_state.recur(query, key, value, log_decay, beta, scale=scale, normalizes=use_qk_l2norm_in_kernel)
    return out.to(query.dtype), None


def _mamba2_scan(
    module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: States, **kwargs: Any
) -> Tensor:
    x = torch.unflatten(hidden_states, -1, (module.num_heads, module.head_dim)).float()
    query, key = (torch.unflatten(part, -1, (module.n_groups, module.ssm_state_size)) for part in (C, B))
    steps = F.softplus(dt.float() + module.dt_bias.float()).clamp(*module.time_step_limit)
    log_decay = (steps * -module.A_log.float().exp())[..., None, None]
    states = cache.get_recurrent_state(module.layer_idx)
    out = states.recur(query, key, x * steps[..., None], log_decay, None, layout="hvk")
    return (out + x * module.D[:, None]).flatten(2)


def _mamba_scan(
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: States,
    **kwargs: Any,
) -> Tensor:
    """Mamba-1 is one head, with a decay for each element of its state."""
    x, steps, dt_proj = hidden_states.mT.float(), time_step.mT.contiguous(), module.dt_proj
    if isinstance(dt_proj, _Deferred):
        dt_proj = dt_proj.layer
        steps = linear_fn_of(dt_proj)(steps, dt_proj.weight, None, NO_TP)
    steps = F.softplus(steps.float() if dt_proj.bias is None else steps.float() + dt_proj.bias.float())
    log_decay = steps[:, :, None, None] * -module.A_log.float().exp().T.contiguous()
    states = cache.get_recurrent_state(module.layer_idx)
    out = states.recur(C[:, :, None], B[:, :, None], (x * steps)[:, :, None], log_decay, None, layout="vk")
    return ((out[:, :, 0] + x * module.D) * F.silu(gate.mT.float())).mT


class _Deferred:
    """An identity layer in the place of Mamba-1's `dt_proj`, which the scan then applies as a linear layer.

    The model multiplies by that layer's weight itself, and so would skip its training recipe.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.weight = torch.eye(layer.weight.shape[1], dtype=layer.weight.dtype, device=layer.weight.device)
        self.bias = self.weight.new_zeros(1)

    def __call__(self, x: Tensor) -> Tensor:
        return x


def _deferring_projection(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(Overridden(module, dt_proj=_Deferred(module.dt_proj)), *args, **kwargs)

    return run


def _no_fused_kernel(*args: Any, **kwargs: Any) -> None:
    """None has the layer go on step by step, as it does where mamba_ssm is not installed."""


# Small calls, to check that a function computes what its stand-in does. `random(*shape)` makes their operands.


def _try_convolution(function: Any, random: Any, cache: Any) -> Tensor:
    conv1d = SimpleNamespace(weight=random(6, 1, 3), bias=random(6), kernel_size=(3,), dilation=(1,))
    return function(conv1d, random(2, 6, 5), cache, 0, activation="silu")


def _try_dynamic_convolution(function: Any, random: Any, cache: Any) -> Tensor:
    return function(random(2, 5, 6), random(3, 6), random(2, 5, 2, 3), cache, 0)


def _try_delta_rule(function: Any, random: Any, cache: Any, decay_shape: tuple[int, ...] = ()) -> Tensor:
    operands = random(2, 5, 2, 4), random(2, 5, 2, 4), random(2, 5, 2, 3)
    gates = {"g": -random(2, 5, 2, *decay_shape).abs(), "beta": random(2, 5, 2)}
    state = None if cache is None else cache.get_recurrent_state(0)
    return function(*operands, **gates, initial_state=state, output_final_state=False, use_qk_l2norm_in_kernel=True)[0]


def _try_mamba2_scan(function: Any, random: Any, cache: Any) -> Tensor:
    sizes = {
        "num_heads": 4,
        "head_dim": 3,
        "intermediate_size": 12,
        "n_groups": 2,
        "ssm_state_size": 2,
        "chunk_size": 4,
    }
    weights = {"A_log": random(4), "D": random(4), "dt_bias": random(4)}
    module = SimpleNamespace(layer_idx=0, time_step_limit=(0.3, 1.5), **sizes, **weights)
    return function(module, random(2, 5, 12), random(2, 5, 4), random(2, 5, 4), random(2, 5, 4), cache)


def _try_mamba_scan(function: Any, random: Any, cache: Any) -> Tensor:
    weights = {"A_log": random(6, 3), "D": random(6), "dt_proj": SimpleNamespace(bias=random(6))}
    module = SimpleNamespace(layer_idx=0, use_mambapy=False, use_associative_scan=False, **weights)
    return function(module, random(2, 6, 5), random(2, 6, 5), random(2, 5, 3), random(2, 5, 3), random(2, 6, 5), cache)


_try_kimi_rule = functools.partial(_try_delta_rule, decay_shape=(4,))
_STAND_INS: dict[str, tuple[Any, Any]] = {
    "causal_conv1d_forward": (_convolution, _try_convolution),
    "dynamic_causal_conv1d_forward": (_dynamic_convolution, _try_dynamic_convolution),
    "torch_chunk_gated_delta_rule": (_delta_rule, _try_delta_rule),
    "torch_recurrent_gated_delta_rule": (_delta_rule, _try_delta_rule),
    "chunk_kimi_delta_attention": (_delta_rule, _try_kimi_rule),
    "recurrent_kimi_delta_attention": (_delta_rule, _try_kimi_rule),
    "mamba2_scan_forward": (_mamba2_scan, _try_mamba2_scan),
    "mamba_scan_forward": (_mamba_scan, _try_mamba_scan),
}
_FUSED_KERNELS = dict.fromkeys(("mamba2_split_conv1d_scan_combined", "mamba_inner_fn"), _no_fused_kernel)


@functools.cache
def _with_stand_ins(forward: Any) -> Callable[..., Any] | None:
    """Returns a copy of `forward` that calls the stand-ins, if they cover all that it keeps in its cache."""
    inner = inspect.unwrap(forward)
    if not inspect.isfunction(inner) or "cache" not in inspect.signature(inner).parameters:
        return None
    names = set(inner.__code__.co_names)
    stand_ins = {name: _STAND_INS[name][0] for name in names & _STAND_INS.keys() & inner.__globals__.keys()}
    has_other_recurrence = "get_recurrent_state" in names and _delta_rule not in stand_ins.values()
    if not stand_ins or has_other_recurrence or names & {"get_conv_state", "update_conv_state"}:
        return None
    try:
        for name in stand_ins:
            _compare(inner.__globals__[name], *_STAND_INS[name])
        forward = with_globals(forward, stand_ins | _FUSED_KERNELS)
        return beneath_decorators(forward, _deferring_projection) if "mamba_scan_forward" in names else forward
    except (AssertionError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        logger.info("%s is not a recurrent layer that tpquant knows: %s", inner.__qualname__, error)
        return None


def _compare(function: Any, stand_in: Any, attempt: Any) -> None:
    """Raises unless the function computes what the stand-in does. Each model has its own copy, which may differ."""
    function = _undecorated(function)
    called = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    plain = with_globals(function, {name: _undecorated(value) for name, value in called.items() if callable(value)})

    def result(function: Any, cache: Any) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return attempt(function, lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32), cache)

    with torch_private.without_torch_functions(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.testing.assert_close(
            result(stand_in, CachedStates(None, None)), result(plain, None), rtol=0.03, atol=0.03
        )


def _undecorated(function: Any) -> Any:
    """Returns the plain torch beneath a function's decorators, which needs no GPU and logs nothing."""
    if isinstance(function, nn.Module):  # the `kernels` package wraps a function in one, to be able to swap it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)
