"""The kernels of reference.py for NVIDIA GPUs. Nothing here waits for the device, so CUDA graphs capture it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant import _torch
from tpquant.kernels import casts, reference, scaled_mm
from tpquant.kernels.reference import activation_scales, finish
from tpquant.kernels.scaled_mm import Scaled, padded, round_up
from tpquant.kernels.spec import LinearSpec, as_matrix

__all__ = ["accumulate", "activation_scales", "finish", "linear"]

Experts = tuple[Tensor, int, int]
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MOST_INT32_TERMS = 1 << 16  # products of int8 are at most 2^14


def supports(x: Tensor) -> bool:
    if scaled_mm.capability(x.device) >= (8, 0):
        return x.dtype in _FLOATS and _triton() is not None
    if x.is_cuda:
        _warn_of_slow_path("an NVIDIA GPU of compute capability 8.0")
    return False


def accumulate(
    x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, x_scales: Tensor | None, experts: Experts | None = None
) -> Tensor:
    if not spec.exact:
        return _product(x, codes, scale, None, spec, x_scales, torch.float32, experts)
    assert x_scales is not None
    tokens = as_matrix(reference.activation_codes(x, spec, x_scales))
    if tokens.dtype == torch.int8:
        (sums,) = _integer_products([tokens], codes, spec, experts)
    else:  # an int16 is 256 * high + low + 128, with both parts in int8's range
        parts = [tokens >> 8, (tokens & 255) - 128, torch.ones_like(tokens if experts else tokens[:1])]
        high, low, ones = _integer_products([part.to(torch.int8) for part in parts], codes, spec, experts)
        sums = low.add_(high, alpha=256).add_(ones, alpha=128)
    return sums.reshape(*x.shape[:-1], codes.shape[-2])


def linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: LinearSpec) -> Tensor:
    x_scales = activation_scales(x, spec) if spec.activations else None
    if spec.exact:
        return finish(accumulate(x, codes, scale, spec, x_scales), codes, scale, bias, spec, x_scales, x.dtype)
    return _product(x, codes, scale, bias, spec, x_scales, x.dtype, None)


def _product(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    experts: Experts | None,
) -> Tensor:
    shape = *x.shape[:-1], codes.shape[-2]
    if x_scales is not None:
        x = reference.activation_codes(x, spec, x_scales)
        if x.dtype == torch.int16 or 0 < spec.col_block < _triton().FINEST_TILED_BLOCK.value:
            x, x_scales = casts.decode(x, x_scales, reference.token_blocking(x, spec)), None
    if x_scales is not None and not experts and _fits_scaled_mm(x, codes, spec):
        rows = casts.spread(scale, codes.shape, [(spec.row_block, spec.row_offset), (0, 0)])
        # With a bias to add, the result must not be rounded yet.
        out = scaled_mm.on_device(
            Scaled(as_matrix(x), as_matrix(x_scales)), Scaled(codes, rows), dtype if bias is None else torch.float32
        )
        return (out if bias is None else (out + bias).to(dtype)).view(shape)
    x_scales = x_scales if x_scales is None else as_matrix(x_scales)
    return _triton().matmul(as_matrix(x), x_scales, codes, scale, bias, spec, dtype, experts).view(shape)


def _fits_scaled_mm(x: Tensor, codes: Tensor, spec: LinearSpec) -> bool:
    types = {x.dtype, codes.dtype}
    return torch.float8_e4m3fn in types and not spec.col_block and scaled_mm.is_supported(x.device)


def _integer_products(parts: list[Tensor], codes: Tensor, spec: LinearSpec, experts: Experts | None) -> list[Tensor]:
    """Each int8 `part @ codes.T`, as int64."""
    if experts:
        matmul = functools.partial(_triton().matmul, x_scales=None, scale=None, bias=None, spec=spec, experts=experts)
        return [_in_chunks(lambda a, b: matmul(a, codes=b, dtype=torch.int32), part, codes) for part in parts]
    stacked = torch.cat(parts) if len(parts) > 1 else parts[0]  # so that the weight is read once
    return list(_in_chunks(_int_mm, stacked, codes).split([len(part) for part in parts]))


def _in_chunks(multiply: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, codes: Tensor) -> Tensor:
    pairs = zip(tokens.split(_MOST_INT32_TERMS, -1), codes.split(_MOST_INT32_TERMS, -1))
    return functools.reduce(torch.add, (multiply(*pair).long() for pair in pairs))


def _int_mm(tokens: Tensor, codes: Tensor) -> Tensor:
    """torch wants more than 16 rows, and other sizes that are positive multiples of 8."""
    rows, (outputs, inputs) = round_up(max(len(tokens), 1), 32), (round_up(max(size, 1), 8) for size in codes.shape)
    return _torch.int_mm(padded(tokens, rows, inputs), padded(codes, outputs, inputs).t())[: len(tokens), : len(codes)]


@functools.cache
def _triton() -> Any:
    try:
        from tpquant.kernels import triton_matmul
    except ImportError as error:
        _warn_of_slow_path(f"Triton ({error})")
        return None
    return triton_matmul


@functools.cache
def _warn_of_slow_path(missing: str) -> None:
    warnings.warn(f"tpquant is on its slow plain-torch path: its GPU kernels need {missing}", stacklevel=2)
