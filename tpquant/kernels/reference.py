"""The definition of each kernel, in plain torch. It serves any device that has no faster one.

A layer is three stages, so that ranks can meet between them: `activation_scales`, `accumulate`, `finish`.
"""

import struct
from collections.abc import Iterator

import torch
from torch import Tensor

from tpquant.formats import casts
from tpquant.kernels.spec import DTYPES, SCALE_RULES, LinearSpec

# The weight is widened this many elements at a time, never as a whole.
_PANEL_ELEMENTS = 1 << 20


def activation_scales(x: Tensor, spec: LinearSpec) -> Tensor:
    """Float32 `[..., groups]`. Infinity marks a group that is not finite: unlike NaN it survives a max."""
    absmax = casts.block_absmax(x, token_blocking(x, spec))
    if spec.static_scale_bits:
        (static,) = struct.unpack("f", struct.pack("i", spec.static_scale_bits))
        scales = torch.full_like(absmax, static)
    else:
        scales = casts.scale_values(casts.scale_for(absmax, _element(spec), SCALE_RULES[spec.rule]))
    return torch.where(absmax.isfinite(), scales, torch.inf)


def activation_codes(x: Tensor, spec: LinearSpec, x_scales: Tensor) -> Tensor:
    return casts.encode(x, x_scales, token_blocking(x, spec), _element(spec))


def accumulate(x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, x_scales: Tensor | None) -> Tensor:
    """`x @ weight.T`: unscaled int64 sums if the spec is exact, else float32."""
    if x_scales is not None:
        x = activation_codes(x, spec, x_scales)
        if not spec.exact:
            x = casts.decode(x, x_scales, token_blocking(x, spec))
    # Every device multiplies float64, which holds these integer sums exactly.
    x = x.double() if spec.exact else x.float()
    sums = x.new_empty((*x.shape[:-1], len(codes)), dtype=torch.int64 if spec.exact else torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        for rows, panel in _panels(codes, scale, spec):
            sums[..., rows] = x @ panel.T
    return sums


def finish(
    sums: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    x_scales: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if spec.exact:
        assert x_scales is not None
        row_scales = casts.spread(scale[:, 0], codes.shape[:1], [(spec.row_block, spec.row_offset)])
        sums = sums.float() * x_scales * row_scales
    return (sums if bias is None else sums + bias.float()).to(dtype)


def linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: LinearSpec) -> Tensor:
    x_scales = activation_scales(x, spec) if spec.activations else None
    return finish(accumulate(x, codes, scale, spec, x_scales), codes, scale, bias, spec, x_scales, x.dtype)


def _element(spec: LinearSpec) -> torch.dtype:
    element = DTYPES[spec.activations]
    assert element is not None
    return element


def token_blocking(x: Tensor, spec: LinearSpec) -> casts.Blocking:
    return [(1, 0)] * (x.ndim - 1) + [(spec.group, spec.group_offset)]


def _panels(codes: Tensor, scale: Tensor, spec: LinearSpec) -> Iterator[tuple[slice, Tensor]]:
    height = max(1, _PANEL_ELEMENTS // max(1, codes.shape[1]))
    for start in range(0, len(codes), height):
        rows = slice(start, start + height)
        if spec.exact:
            yield rows, codes[rows].double()
            continue
        first, offset = divmod(spec.row_offset + start, spec.row_block) if spec.row_block else (0, 0)
        touched = scale[first : first + casts.block_count(len(codes[rows]), spec.row_block, offset)]
        blocking = [(spec.row_block, offset), (spec.col_block, spec.col_offset)]
        yield rows, casts.decode(codes[rows], touched, blocking)
