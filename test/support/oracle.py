"""docs/formats.md written out again in numpy, a block at a time. It shares no code with tpquant."""

import ml_dtypes
import numpy as np
import torch

PRESETS = {  # codes, the block of (outputs, inputs) with 0 for all, the scale's rule, and the input's codes
    "int8": (torch.int8, (1, 0), "float", None),
    "int8-exact": (torch.int8, (1, 0), "float", torch.int16),
    "int8-dynamic": (torch.int8, (1, 0), "float", torch.int8),
    "fp8": (torch.float8_e4m3fn, (1, 0), "float", None),
    "fp8-dynamic": (torch.float8_e4m3fn, (1, 0), "float", torch.float8_e4m3fn),
    "fp8-block": (torch.float8_e4m3fn, (128, 128), "float", torch.float8_e4m3fn),
    "mxfp8": (torch.float8_e4m3fn, (1, 32), "rceil", torch.float8_e4m3fn),
    "int4": ("int4", (1, 32), "zero points", None),
    "int4-exact": ("int4", (1, 32), "nested", torch.int16),
    "mxfp4": (torch.float4_e2m1fn_x2, (1, 32), "floor", None),
    "nvfp4": (torch.float4_e2m1fn_x2, (1, 16), "two levels", None),
}
F = np.float32


def described(config):
    if isinstance(config, str):
        return PRESETS[config]
    if hasattr(config, "scale_rounding"):
        return config.dtype, (1, 32), config.scale_rounding, config.activations
    block = {"tensor": (0, 0), "row": (1, 0)}.get(config.granularity, config.granularity)
    block = (1, block) if isinstance(block, int) else block
    if getattr(config, "nested", False):
        return "int4", block, "nested", config.activations
    if hasattr(config, "symmetric"):
        return "int4", block, "symmetric" if config.symmetric else "zero points", config.activations
    return getattr(config, "dtype", torch.int8), block, "float", config.activations


def searched_block(values, is_symmetric, unit):
    low, high = min(values.min(), F(0)), max(values.max(), F(0))
    covering = max(high * F(1 / 7), low * F(-1 / 8)) if is_symmetric else high * F(1 / 15) - low * F(1 / 15)
    tried = []
    for stretch in (1.06, 0.98, 0.9, 0.82):
        mantissa, exponent = np.frexp(covering * F(stretch))
        scale = np.ldexp(np.floor(mantissa * 16 + 0.5) / 16, exponent)
        scale = F(np.ceil(scale / unit) * unit if unit else scale)
        centering = np.floor(F(7.5) - (high + low) * F(0.5) * (1 / scale))
        for zero in [8] if is_symmetric else np.clip([centering, centering + 1], 0, 15):
            tried.append(np.clip(np.rint(values / scale), -zero, 15 - zero).astype(np.float64) * scale)
    errors = [np.square(candidate - values).sum() for candidate in tried]
    return tried[np.argmin(errors)]


def nested_block(values, row_peak):
    """Returns the values of one group of a nested weight. Short groups often tie, so the sums are in float32."""
    row_scale = max(row_peak / F(127), F(2.0**-126))
    exact, count = values / row_scale, F(values.size)
    units = np.rint(exact * F(1024)) / F(1024)
    low, high, tried = units.min(), units.max(), []
    for narrowing in (0, 1, 2):
        step = F(np.clip(np.ceil((high - low) * F(1 / 15)) - narrowing, 1, 17))
        for shift in (0, -0.375, 0.375):
            base = F(np.clip(np.rint((low + high) / 2 + (shift - 7.5) * step), -128, 127 - 15 * step))
            steps = units * (F(1) / step) - base * (F(1) / step)
            missed = steps - np.clip(np.rint(steps), F(0), F(15))
            pull, error = np.cumsum(missed)[-1] * step, np.cumsum(missed * missed)[-1] * step * step
            moved = F(np.clip(base + np.rint(pull / count), -128, 127 - 15 * step)) - base
            tried.append((error + moved * (moved * count - F(2) * pull), step, base + moved))
    _, step, base = min(tried, key=lambda candidate: candidate[0])
    return (np.clip(np.rint((exact - base) / step), 0, 15).astype(np.float64) * step + base) * row_scale


def rounded_block(values, dtype, rule, unit, whole_peak):
    peak = np.abs(values).max()
    if peak == 0:
        return values
    if dtype == "int4":
        return searched_block(values, rule == "symmetric", unit)
    name = str(dtype).removeprefix("torch.").removesuffix("_x2")
    small_float = getattr(ml_dtypes, name) if dtype.is_floating_point else None
    largest = F(ml_dtypes.finfo(small_float).max if small_float else torch.iinfo(dtype).max)
    scale = F(np.ceil(peak / largest / unit) * unit) if unit else peak / largest
    if rule == "rceil":
        scale = F(2 ** np.ceil(np.log2(np.float64(scale))))
    if rule == "floor":
        scale = F(2 ** (np.floor(np.log2(np.float64(peak))) - np.floor(np.log2(largest))))
    if rule == "two levels":
        inner = F(np.float64(peak) / whole_peak * 448).astype(ml_dtypes.float8_e4m3fn)
        scale = F(inner) / F(6 * 448 / np.float64(whole_peak))
    scaled = np.clip(values / (scale or np.inf), -largest, largest)
    return (scaled.astype(small_float) if small_float else np.rint(scaled)).astype(np.float64) * np.float64(scale)


def unit_of(config):
    """Returns the unit of which all scales are multiples, if sums over groups are exact."""
    dtype, (_, group), rule, activations = described(config)
    if dtype == "int4":
        return None if rule == "nested" else activations and 2.0**-24
    return 2.0**-28 if group and activations == torch.int16 else None


def rounded(matrix, dtype, block, rule, unit=None):
    values = matrix.detach().float().numpy()
    out = np.empty(values.shape)
    height, width = (part or size for part, size in zip(block, values.shape))
    for top in range(0, values.shape[0], height):
        for left in range(0, values.shape[1], width):
            place = np.s_[top : top + height, left : left + width]
            if rule == "nested":
                out[place] = nested_block(values[place], np.abs(values[top]).max())
            else:
                out[place] = rounded_block(values[place], dtype, rule, unit, np.abs(values).max())
    return torch.from_numpy(out)


def weight(floats, config):
    """Returns the dequantized weight, in float64."""
    return rounded(floats, *described(config)[:3], unit_of(config))


def linear(x, floats, bias, config):
    """Returns the layer's output for a matrix of tokens, in float64."""
    _, (_, group), rule, activations = described(config)
    if unit_of(config) or rule == "nested":
        group, rule = 0, "float"
    x = x.double() if activations is None else rounded(x, activations, (1, group), rule)
    return x @ weight(floats, config).T + (0 if bias is None else bias.detach().double())
