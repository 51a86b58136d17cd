"""The stages of a linear layer, which `Backend` describes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tpquant.formats import casts, units
from tpquant.formats.format import EXTRAS, SCALE_RULES
from tpquant.kernels.interface import HUGE_SCALE, LinearSpec, Weight

# The weight is dequantized this many elements at a time, never as a whole.
_PANEL_ELEMENTS = 1 << 20
# A weight in units has up to 38 bits. Half of them, times an int16, leave float64 room for half a million terms.
_LIMB_BITS = 19


def activation_scales(x: Tensor, spec: LinearSpec) -> Tensor:
    absmax = casts.block_absmax(x, _token_blocking(x, spec))
    if spec.static_scale is not None:
        scales = torch.full_like(absmax, spec.static_scale)
    else:
        scales = casts.scale_values(casts.scale_for(absmax, spec.activation_element.dtype, SCALE_RULES[spec.rule]))
    return torch.where(absmax.isfinite(), scales, torch.inf)


def accumulate(x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
    spec = weight.spec
    if x_scales is not None:
        blocking = _token_blocking(x, spec)
        x = casts.encode(x, x_scales, blocking, spec.activation_element.dtype)
        if not spec.exact:
            x = casts.decode(x, x_scales, blocking)
    # Every device multiplies float64, which holds these integer sums exactly.
    x = x.double() if spec.exact else x.float()
    sums = x.new_empty((*x.shape[:-1], weight.outputs), dtype=spec.sums_dtype)
    with torch.autocast(x.device.type, enabled=False):
        for rows, panel in _panels(weight):
            sums[..., rows] = _matmul_in_limbs(x, panel) if spec.unit_bits else x @ panel.T
    return sums


def finish(sums: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    spec = weight.spec
    if spec.exact:
        assert x_scales is not None
        row_scales: Tensor | float = 2.0**-spec.unit_bits
        if not spec.unit_bits:
            row_scales = casts.spread(weight.row_scales[:, 0], [weight.outputs], [(spec.row_block, spec.row_offset)])
        last = torch.ones_like(x_scales).masked_fill(x_scales > HUGE_SCALE, HUGE_SCALE)
        sums = sums.float() * (x_scales / last) * row_scales * last
    return add_bias(sums, bias).to(dtype)


def add_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    return sums if bias is None else sums + bias.to(sums.dtype)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    x_scales = activation_scales(x, weight.spec) if weight.spec.activations else None
    return finish(accumulate(x, weight, x_scales), weight, bias, x_scales, x.dtype)


def prepare(weight: Weight, dtype: torch.dtype) -> None:
    return None


def _token_blocking(x: Tensor, spec: LinearSpec) -> casts.Blocking:
    return [(1, 0)] * (x.ndim - 1) + [(spec.group, spec.group_offset)]


def _panels(weight: Weight) -> Iterator[tuple[slice, Tensor]]:
    height = max(1, _PANEL_ELEMENTS // max(1, weight.inputs))
    for start in range(0, weight.outputs, height):
        rows = slice(start, start + height)
        yield rows, _values(weight.rows(start, min(height, weight.outputs - start)))


def _values(weight: Weight) -> Tensor:
    """What the input is multiplied by: whole units, bare codes, or floats."""
    if weight.spec.exact and weight.spec.is_nested:
        weight = weight.expanded()
    codes, spec, blocking = weight.unpacked_codes(), weight.spec, weight.spec.blocking
    if not spec.exact:
        return casts.decode(codes, weight.scale, blocking, weight.element, weight.extra, EXTRAS[spec.extra])
    if not spec.unit_bits:
        return codes.double()
    ones = torch.ones_like(weight.scale, dtype=torch.float32)
    steps = casts.decode(codes, ones, blocking, weight.element, weight.extra, EXTRAS[spec.extra]).long()
    return steps * casts.repeated(units.multiples(weight.scale, spec.unit_bits), codes.shape, blocking)


def _matmul_in_limbs(x: Tensor, panel: Tensor) -> Tensor:
    high, low = panel >> _LIMB_BITS, panel & ((1 << _LIMB_BITS) - 1)
    return ((x @ high.double().T).long() << _LIMB_BITS) + (x @ low.double().T).long()
