"""Exact linear layers with enough tokens for the blocked kernels, at the edges of their tiles."""

import torch

from support.helpers import quantized, varied
from tpquant.tensor.quantized import as_weight

# Outputs, inputs, tokens, and the inputs that are cut off on the left.
SHAPES = [
    (64, 128, 16, 0),  # whole tiles
    (64, 100, 8, 0),  # the last row's last tile would end outside the weight
    (101, 1055, 23, 7),
    (33, 520, 47, 32),
    (50, 70, 80, 3),
    (1, 1, 13, 0),
    (3, 4200, 272, 0),  # more than one run of tokens
]


def many_token_problems():
    """Returns a list of (x, weight, bias)."""
    problems = []
    for preset in ("int8-exact", "int8-dynamic", "int4-exact"):
        for index, (outputs, inputs, tokens, left) in enumerate(SHAPES):
            dtype = torch.bfloat16 if index % 3 == 2 else torch.float32
            x = varied(tokens, inputs, seed=1, dtype=dtype)
            x[5, -1] = torch.nan
            bias = varied(1, outputs, dtype=dtype)[0] if index % 2 else None
            problems.append((x, as_weight(quantized(outputs, left + inputs, config=preset)[:, left:]), bias))
    return [*problems, _largest_sums("int8-exact", 66_000), _largest_sums("int8-dynamic", 133_000)]


def _largest_sums(preset, inputs):
    """Returns a problem whose products of bytes overflow int32 unless they are summed in parts."""
    weight, x = quantized(2, inputs, config=preset), torch.ones(16, inputs)
    weight.qdata[0], weight.qdata[1], x[1] = -128, 127, -1
    return x, as_weight(weight), None
