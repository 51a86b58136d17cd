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
}


def described(config):
    if isinstance(config, str):
        return PRESETS[config]
    if hasattr(config, "scale_rounding"):
        return config.dtype, (1, 32), config.scale_rounding, config.activations
    block = {"tensor": (0, 0), "row": (1, 0)}.get(config.granularity, config.granularity)
    block = (1, block) if isinstance(block, int) else block
    return getattr(config, "dtype", torch.int8), block, "float", config.activations


def rounded_block(values, dtype, rule):
    fp8 = getattr(ml_dtypes, str(dtype).removeprefix("torch.")) if dtype.is_floating_point else None
    largest = np.float32(ml_dtypes.finfo(fp8).max if fp8 else torch.iinfo(dtype).max)
    peak = np.abs(values).max()
    if peak == 0:
        return values
    scale = peak / largest
    if rule == "rceil":
        scale = np.float32(2 ** np.ceil(np.log2(np.float64(scale))))
    if rule == "floor":
        scale = np.float32(2 ** (np.floor(np.log2(np.float64(peak))) - np.floor(np.log2(largest))))
    scaled = np.clip(values / scale, -largest, largest)
    return (scaled.astype(fp8) if fp8 else np.rint(scaled)).astype(np.float64) * np.float64(scale)


def rounded(matrix, dtype, block, rule):
    values = matrix.detach().float().numpy()
    out = np.empty(values.shape)
    height, width = (part or size for part, size in zip(block, values.shape))
    for top in range(0, values.shape[0], height):
        for left in range(0, values.shape[1], width):
            place = np.s_[top : top + height, left : left + width]
            out[place] = rounded_block(values[place], dtype, rule)
    return torch.from_numpy(out)


def weight(floats, config):
    """What the quantized weight stands for, in float64."""
    return rounded(floats, *described(config)[:3])


def linear(x, floats, bias, config):
    """The layer's output for a matrix of tokens, in float64."""
    _, (_, group), rule, activations = described(config)
    x = x.double() if activations is None else rounded(x, activations, (1, group), rule)
    return x @ weight(floats, config).T + (0 if bias is None else bias.detach().double())
