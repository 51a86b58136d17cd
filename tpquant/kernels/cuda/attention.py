"""The paged attention of reference/attention.py, on an NVIDIA GPU. Importing this needs Triton."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.kernels import scaled_mm
from tpquant.kernels.cuda import triton_attention
from tpquant.kernels.cuda.choice import next_power_of_2
from tpquant.kernels.cuda.launch import launch, packed, tiles_in
from tpquant.kernels.functions import PAGE, largest_cached
from tpquant.kernels.reference.attention import new_pages

__all__ = ["attend", "new_pages", "rotate", "store"]

# Keys get a softmax of their own in segments of this many, counted from a token's first key. It decides the last bits.
SEGMENT = 256
# These only decide whether one program takes all of a token's segments, or several share them out.
_ENOUGH_PROGRAMS = 128
_SPLIT_PROGRAMS = 512
_MOST_PARTIALS = 1 << 26  # floats
_ROTATED_HEADS = 8


class Tiles(NamedTuple):
    """A program's tiles. They follow from the layer and the GPU, and are the same in every phase."""

    rows: int
    keys: int
    warps: int
    stages: int  # two for each tile that is loaded ahead, since its page is looked up first


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, heads, size), kv_heads = query.shape, key.shape[1]
    outputs = query.new_empty(query.shape), key.new_empty(key.shape)
    grid = tokens, tiles_in(heads, _ROTATED_HEADS) + tiles_in(kv_heads, _ROTATED_HEADS), 1
    bound = {"heads": heads, "kv_heads": kv_heads, "size": size, "SIZE": next_power_of_2(size), "HEADS": _ROTATED_HEADS}
    launch(triton_attention.rotate, grid, (*map(packed, (query, key, cos, sin)), *outputs), 4, **bound)
    return outputs


def store(keys: Tensor, values: Tensor, scales: Tensor | None, key: Tensor, value: Tensor, slots: Tensor) -> None:
    arguments = keys, values, scales, packed(key), packed(value), slots.contiguous()
    sizes = _head_sizes(keys.shape[-1], values.shape[-1])
    largest = None if keys.dtype in (key.dtype, torch.int8) else largest_cached(key.dtype, keys.dtype)
    launch(triton_attention.store, (slots.shape[0], keys.shape[1], 1), arguments, 1, **sizes, LARGEST=largest)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor | None,
    table: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
) -> Tensor:
    (tokens, heads, key_size), (_, kv_heads, _, value_size), (sequences, pages) = query.shape, values.shape, table.shape
    sizes, group = _head_sizes(key_size, value_size), heads // kv_heads
    tiles = _tiles_for(max(sizes["KEY_SIZE"], sizes["VALUE_SIZE"]), query.itemsize, bool(cap), query.device)
    bound = {"scale": scale, "cap": cap or None, "SEGMENT": SEGMENT, **sizes}
    bound |= {"ROWS": tiles.rows, "KEYS": tiles.keys, "STAGES": tiles.stages, "avoids_spills": True}
    inputs = packed(query), keys, values, scales, packed(table), (spans := packed(spans))
    out, sinks = query.new_empty(tokens, heads, value_size), None if sinks is None else packed(sinks)

    runs, segments = tokens * tiles_in(group, tiles.rows), tiles_in(pages * PAGE, SEGMENT)
    width = sizes["VALUE_SIZE"]
    shape = tokens * heads, segments, width + triton_attention.TAIL
    if 0 < runs * kv_heads < _ENOUGH_PROGRAMS and segments > 1 and math.prod(shape) <= _MOST_PARTIALS:
        partials = query.new_empty(shape, dtype=torch.float32)
        grid = runs, kv_heads, min(segments, _SPLIT_PROGRAMS // (runs * kv_heads))
        launch(triton_attention.attend_split, grid, (*inputs, partials, group, pages, segments), tiles.warps, **bound)
        arguments, warps = (partials, spans, sinks, out, segments), min(tiles_in(width, 32), 8)
        bound = {"value_size": value_size, "VALUE_SIZE": width, "SEGMENT": SEGMENT}
        launch(triton_attention.merge, (tokens, heads, 1), arguments, warps, **bound)
    else:
        rows_each = min(tiles.rows, group) if tokens <= sequences else tiles.rows
        grid, counts = (tiles_in(tokens * group, rows_each), kv_heads, 1), (tokens, group, pages, rows_each)
        launch(triton_attention.attend, grid, (*inputs, sinks, out, *counts), tiles.warps, **bound)
    return out


@functools.cache
def _head_sizes(key_size: int, value_size: int) -> dict[str, int]:
    """Returns the sizes, and the widths of the tiles that hold them."""
    key_width, value_width = (next_power_of_2(max(size, 16)) for size in (key_size, value_size))
    return {"key_size": key_size, "value_size": value_size, "KEY_SIZE": key_width, "VALUE_SIZE": value_width}


def _tiles_for(width: int, itemsize: int, has_cap: bool, device: torch.device) -> Tiles:
    """Returns the largest tiles that spill no registers and fit 99 KiB of shared memory."""
    if itemsize == 2 and width <= 128:
        has_wgmma = scaled_mm.capability(device)[0] == 9  # without it, the queries take up registers
        return Tiles(64 if has_wgmma or width <= 64 else 32, 16 if has_cap else 32, warps=4, stages=7)
    return Tiles(16, 16, warps=8, stages=3) if itemsize == 2 or width <= 128 else Tiles(16, 16, warps=16, stages=1)
