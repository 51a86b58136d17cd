"""The ops for what lies between the linear layers. reference/invariant.py says what each computes.

A backend is chosen by device and dtype alone, never by shape, since two backends can differ in the last bit.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant._support import oplib
from tpquant.kernels import cuda, dense_attention
from tpquant.kernels.cpu import invariant as cpu
from tpquant.kernels.functions import at_least_float32
from tpquant.kernels.memory import readable
from tpquant.kernels.reference import invariant as reference


def _backend(x: Tensor, *others: Tensor | None) -> Any:
    operands = [x, *(other for other in others if other is not None)]
    if any(operand.device != x.device for operand in operands):
        raise RuntimeError(f"the input is on {x.device}, but a weight or another input is not")
    if cpu.supports(*operands):
        return cpu
    if not x.is_floating_point():
        raise TypeError(f"the invariant kernels take floats; got {x.dtype}")
    return cuda.invariant_backend_for(*operands) or reference


def module_of_backend(name: str, x: Tensor, *others: Tensor | None) -> Any:
    """Returns another module of the backend that these kernels choose, such as its attention."""
    return _import(_backend(x, *others).__package__, name)


@functools.cache
def _import(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name}")


def check_shape(what: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise RuntimeError(f"{what} has shape {list(tensor.shape)}, but the input needs {list(shape)}")


def _row_sum(x: Tensor, divisor: int) -> Tensor:
    return _backend(x).row_sum(x, divisor).contiguous()


def _matmul(a: Tensor, b: Tensor, is_layer: bool) -> Tensor:
    if a.ndim != 3 or b.ndim != 3 or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise RuntimeError(f"stacks of matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if a.dtype != b.dtype:
        raise RuntimeError(f"a matmul's operands must have the same dtype; got {a.dtype} and {b.dtype}")
    backend, (batch, rows, depth) = _backend(a, b), a.shape
    if batch > 1 and not b.stride(0):  # as one matrix, it is read once
        return backend.matmul(a.reshape(1, batch * rows, depth), b[:1], is_layer).view(batch, rows, b.shape[2])
    return backend.matmul(a, b, is_layer)


def _normalize(x: Tensor, gain: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
    check_shape("a norm's weight", gain, x.shape[-1])
    check_shape("a norm's bias", bias, x.shape[-1])
    return _backend(x, gain, bias).normalize(x, gain, bias, *options).contiguous()


def _elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    check_shape("a gate's other half", factor, *x.shape)
    return _backend(x, factor).elementwise(x, factor, function, cap).contiguous()


def _softmax(x: Tensor, temperature: float, takes_log: bool) -> Tensor:
    if not x.numel():
        return _like_softmax(x)
    return _backend(x).softmax(x, temperature, takes_log).contiguous()


def can_rotate(device: torch.device) -> bool:
    """Whether `rotate` has a kernel there. It saves launches, which only a GPU pays for."""
    return hasattr(_backend(torch.empty(0, dtype=torch.float32, device=device)), "rotate")


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x * cos + rotate_half(x) * sin`, to the bits of those ops, for two `x` of `[tokens, heads, size]`."""
    tokens, _, size = query.shape
    check_shape("a key", key, tokens, key.shape[1], size)
    check_shape("the cosines", cos, tokens, size)
    check_shape("the sines", sin, tokens, size)
    assert query.dtype == key.dtype == cos.dtype == sin.dtype and size % 2 == 0
    return _backend(query, key, cos, sin).rotate(query, key, cos, sin)


def _attend_dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None, *options: Any
) -> Tensor:
    if any(x.ndim != 4 for x in (query, key, value)) or not key.shape[1] or query.shape[1] % key.shape[1]:
        raise RuntimeError(
            "attention takes [batch, heads, tokens, size], with a whole number of query heads for each KV head; got "
            f"a query of {list(query.shape)}, a key of {list(key.shape)} and a value of {list(value.shape)}"
        )
    check_shape("a key", key, len(query), *key.shape[1:3], query.shape[3])
    check_shape("a value", value, *key.shape[:3], value.shape[3])
    check_shape("the sinks", sinks, query.shape[1])
    if mask is not None:
        scores = [*query.shape[:3], key.shape[2]]
        if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1])):
            raise RuntimeError(f"an attention mask of shape {list(mask.shape)} does not fit scores of shape {scores}")
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"an attention mask must be bool or float; got {mask.dtype}")
    return dense_attention.attend_dense(_backend(query, key, value), query, key, value, mask, sinks, *options)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    def run_on_readable(*operands: Any) -> Any:
        return run(*(readable(x) if isinstance(x, Tensor) else x for x in operands))

    return functools.partial(oplib.call, oplib.define(schema, run_on_readable, fake))


def like_input(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _like_softmax(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=at_least_float32(x.dtype))


row_sum = define("row_sum(Tensor x, SymInt divisor) -> Tensor", _row_sum, lambda x, _: x.new_empty(*x.shape[:-1], 1))
matmul = define(
    "matmul(Tensor a, Tensor b, bool is_layer) -> Tensor",
    _matmul,
    lambda a, b, _: a.new_empty(*a.shape[:2], b.shape[2]),
)
normalize = define(
    "normalize(Tensor x, Tensor? gain, Tensor? bias, float eps, bool centers, bool adds_one, "
    "bool rounds_early) -> Tensor",
    _normalize,
    like_input,
)
elementwise = define(
    "elementwise(Tensor x, Tensor? factor, int function, float cap) -> Tensor", _elementwise, like_input
)
softmax = define("softmax(Tensor x, float temperature, bool takes_log) -> Tensor", _softmax, _like_softmax)
rotate = define(
    "rotate(Tensor query, Tensor key, Tensor cos, Tensor sin) -> (Tensor, Tensor)",
    _rotate,
    lambda query, key, *others: (like_input(query), like_input(key)),
)
attend_dense = define(
    "attend_dense(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, float scale, float cap, "
    "bool is_causal) -> Tensor",
    _attend_dense,
    lambda query, key, value, *others: query.new_empty(*query.shape[:3], value.shape[3]),
)
