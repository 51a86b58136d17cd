"""Exact sums with groups.

Each group's scale is taken as a whole number of units. A group's integer sum times that number then adds exactly in
an int64, and so does any part of a group. All rows have the same unit, so ranks need not agree on one.
"""

import warnings

import torch
from torch import Tensor

from tpquant.formats.elements import INT4, element_of
from tpquant.formats.format import Format

INT4_UNIT_BITS = 24  # every float16 is a whole number of these
INT8_UNIT_BITS = 28

_LARGEST_WEIGHT = 256.0  # a scale's units then fit an int32
_SUM_BITS = 63 - 15 - 1  # an int64, less an int16 activation, less what rounding can add to a weight
_FEWEST_UNITS = 16  # in a tensor's largest scale
_LARGEST_ERROR = 2.0**-12  # of a scale, as a share of the largest one
_SEARCH_MARGIN = 1.25  # by which a searched and rounded scale can exceed the one that just covers its group


def unit_bits(format: Format, group_size: int) -> int:
    """Returns n where a unit is 2^-n, or 0 if the format's sums are not counted in units."""
    if format.activations is None or format.activations.is_floating_point or format.static_scale is not None:
        return 0
    if format.element == INT4:
        return 0 if format.is_nested else INT4_UNIT_BITS
    return INT8_UNIT_BITS if group_size and format.activations == torch.int16 and not format.sums_floats else 0


def multiples(scale: Tensor, bits: int) -> Tensor:
    return (scale.float() * 2.0**bits).round().to(torch.int64)


def snapped(scale: Tensor, bits: int) -> Tensor:
    """Float32 scales, rounded up to whole units."""
    return (scale * 2.0**bits).ceil() * 2.0**-bits


def nearest(scale: Tensor, bits: int) -> Tensor:
    """Returns float32 scales, rounded to whole units as the kernels round them."""
    return (scale * 2.0**bits).round() * 2.0**-bits


def smallest_weight(bits: int, element: torch.dtype) -> float:
    """Returns the size that a tensor's largest weight must reach, for the unit to be fine enough."""
    return _FEWEST_UNITS * element_of(element).largest * 2.0**-bits


def largest_weight(bits: int, inputs: int) -> float:
    """Returns the size below which weights cannot overflow the sum of a row this long."""
    return min(_LARGEST_WEIGHT, 2.0 ** (_SUM_BITS - bits) / max(inputs, 1))


def are_close(actual: Tensor, wanted: Tensor) -> bool:
    """Whether scales are as wanted, but for errors that are small beside the largest."""
    return not wanted.numel() or bool((actual - wanted).abs().max() <= _LARGEST_ERROR * wanted.abs().max())


def can_count(scale: Tensor, bits: int, element: torch.dtype, inputs: int) -> bool:
    """Whether exact sums with these scales agree with the weight's values: each is whole units, and none too many."""
    scale = scale.float()
    limit = _SEARCH_MARGIN * largest_weight(bits, inputs) / element_of(element).largest
    return bool((scale.abs() < limit).all()) and are_close(nearest(scale, bits), scale)


def check_scales(scale: Tensor, bits: int, element: torch.dtype, inputs: int) -> None:
    if not can_count(scale, bits, element, inputs):
        raise ValueError(
            f"scales of up to {scale.float().abs().max():.3g} are too large or too fine for exact sums over groups, "
            f"which count them in units of 2^-{bits}. Quantize the scaled floats, or give this layer int8-exact"
        )


def has_limits(format: Format, group_size: int) -> bool:
    return bool(unit_bits(format, group_size)) or format.scale_dtype == torch.float16


def fitted(format: Format, peak: float, group_size: int, inputs: int, name: str) -> Format:
    """The format for a whole weight whose largest magnitude is `peak`."""
    bits = unit_bits(format, group_size)
    if format.scale_dtype == torch.float16 and peak > torch.finfo(torch.float16).max:
        raise ValueError(f"{name} holds {peak:.3g}, which is too large for its float16 scales")
    smallest, largest = smallest_weight(bits, format.element), largest_weight(bits, inputs)
    if not bits or not peak or smallest <= peak < largest:
        return format
    problem = (
        f"the largest weight of {name} is {peak:.3g}, but exact sums over groups need one between {smallest:.2g} and "
        f"{largest:.3g}"
    )
    if format.element == INT4:
        raise ValueError(f"{problem}. Give this layer int8-exact, which has no such limit")
    return with_float_sums(format, problem)


def with_float_sums(format: Format, problem: str) -> Format:
    warnings.warn(f"{problem}, so its last bits will depend on the world size", stacklevel=2)
    return format._replace(sums_floats=True)
