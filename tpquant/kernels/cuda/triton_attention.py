"""Attention over a paged cache, with the same bits in prefill, in decode and in any batch.

A token's keys are cut into segments at fixed distances from its first key. Each segment gets an online softmax of its
own, and the segments are folded in order. So one program can take them all (`attend`), or several can share them out
(`attend_split`) and leave the folding to `merge`, as in flash decoding.

A softmax under way is a triple: the highest score, the sum of the weights, and the weighted sum of the values.
KEY_SIZE and VALUE_SIZE are the powers of two that cover a head's sizes.
"""

import triton
import triton.language as tl

from tpquant.kernels import functions
from tpquant.kernels.cuda.triton_rows import soft_cap

TAIL = 4  # floats after a segment's weighted sum in `partials`: its peak, its total, and padding to 16 bytes
_TAIL = tl.constexpr(TAIL)
_PAGE = tl.constexpr(functions.PAGE)
_LAST = tl.constexpr(2**62)
_LOWEST = tl.constexpr(-1e38)  # unlike minus infinity, it can be taken from itself
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds a small float32 to an integer
_MERGED_AT_ONCE = tl.constexpr(16)


@triton.jit
def _scale_of(scales: tl.tensor, slots: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """Returns the address of a key's scale, or with WHICH of 1 a value's. Here slots count through the heads too."""
    return scales + (slots // _PAGE * 2 + WHICH) * _PAGE + slots % _PAGE


@triton.jit
def _encoded(
    x: tl.tensor, scales: tl.tensor | None, slot: tl.tensor, WHICH: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """Returns one head's key or value within the range of the cache's type, and writes its scale if it has one."""
    if scales is not None:
        x = x.to(tl.float32)
        peak_bits = tl.max(tl.abs(x).to(tl.int32, bitcast=True), 0)  # as integers, NaN is the largest
        scale = tl.div_rn(peak_bits.to(tl.float32, bitcast=True), 127.0)
        tl.store(_scale_of(scales, slot, WHICH), scale)
        x = tl.div_rn(x, scale)
        x = tl.where(x == x, tl.minimum(tl.maximum(x, -127.0), 127.0), 0.0) + _ROUNDER - _ROUNDER
    elif LARGEST is not None:
        x = x.to(tl.float32)
        x = tl.where(tl.abs(x) < float("inf"), tl.minimum(tl.maximum(x, -LARGEST), LARGEST), x)
    return x


@triton.jit
def _decoded(
    tile: tl.tensor,
    scales: tl.tensor | None,
    slots: tl.tensor,
    is_stored: tl.tensor,
    WHICH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of the cache in the queries' dtype."""
    if scales is not None:
        tile = tile.to(tl.float32) * tl.load(_scale_of(scales, slots, WHICH), mask=is_stored, other=0.0)
    elif tile.dtype != dtype:
        tile = tile.to(tl.float32)
    return tile.to(dtype)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store(
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    key_size: tl.tensor,
    value_size: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Writes each token's key and value to its slot. The grid is (tokens, KV heads)."""
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    k, v, slot, source = tl.arange(0, KEY_SIZE), tl.arange(0, VALUE_SIZE), tl.load(slots + token), token * heads + head
    new_key = tl.load(key + source * key_size + k, mask=k < key_size, other=0.0)
    new_value = tl.load(value + source * value_size + v, mask=v < value_size, other=0.0)
    target = (slot // _PAGE * heads + head) * _PAGE + slot % _PAGE
    new_key = _encoded(new_key, scales, target, 0, LARGEST).to(keys.dtype.element_ty)
    new_value = _encoded(new_value, scales, target, 1, LARGEST).to(values.dtype.element_ty)
    tl.store(keys + target * key_size + k, new_key, mask=k < key_size)
    tl.store(values + target * value_size + v, new_value, mask=v < value_size)


@triton.jit
def _no_keys(ROWS: tl.constexpr, VALUE_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.full((ROWS,), _LOWEST, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, VALUE_SIZE), tl.float32),
    )


@triton.jit
def _before_any_key(
    sinks: tl.tensor | None, heads: tl.tensor, VALUE_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak, total, mixed = _no_keys(heads.shape[0], VALUE_SIZE)
    if sinks is not None:
        peak, total = tl.load(sinks + heads).to(tl.float32), total + 1.0
    return peak, total, mixed


@triton.jit
def _folded(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Joins a softmax with the next segment's. All is elementwise, so every kernel gets the same bits."""
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp(peak - top), tl.exp(next_peak - top)
    return top, total * old + next_total * new, mixed * old[:, None] + next_mixed * new[:, None]


@triton.jit
def _result(total: tl.tensor, mixed: tl.tensor) -> tl.tensor:
    # Masked keys can change the sign of a zero, and adding zero drops that sign.
    return (mixed + 0.0) * tl.div_rn(1.0, tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def _segment(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    pages: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    row_stops: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax over the segment that starts at `first`, for the KV head of the grid's second dim."""
    k, v = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, VALUE_SIZE)[None, :]
    peak, total, mixed = _no_keys(queries.shape[0], VALUE_SIZE)
    for tile in tl.range(first, tl.minimum(first + SEGMENT, stop), KEYS, num_stages=STAGES):
        at = tile + tl.arange(0, KEYS)
        place, is_stored = at.to(tl.uint32), (at < stop)[:, None]  # unsigned, it divides by a shift
        page = tl.load(pages + place // _PAGE, mask=at < stop, other=0).to(tl.uint32)
        slots = ((page * tl.num_programs(1) + tl.program_id(1)) * _PAGE + place % _PAGE).to(tl.int64)[:, None]
        tile_keys = tl.load(keys + slots * key_size + k, mask=is_stored & (k < key_size), other=0.0)
        tile_values = tl.load(values + slots * value_size + v, mask=is_stored & (v < value_size), other=0.0)
        tile_keys = _decoded(tile_keys, scales, slots, is_stored, 0, queries.dtype)
        tile_values = _decoded(tile_values, scales, slots, is_stored, 1, queries.dtype)
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee") * scale
        if cap is not None:
            scores = soft_cap(scores, cap)
        scores = tl.where(at[None, :] < row_stops, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = tl.dot(weights.to(tile_values.dtype), tile_values, mixed * kept[:, None], input_precision="ieee")
        total, peak = total * kept + tl.sum(weights, 1), new_peak
    return peak, total, mixed


@triton.jit
def _rows(
    within: tl.tensor, rows_each: tl.tensor, tokens: tl.tensor, group: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For rows of this program's run: their tokens, their heads, whether they exist, and their places in the query."""
    rows = tl.program_id(0) * rows_each + within
    token, head = rows // group, tl.program_id(1) * group + rows % group
    places = token.to(tl.int64) * tl.num_programs(1) * group + head
    return token, head, (within < rows_each) & (token < tokens), places[:, None]


@triton.jit(do_not_specialize=["tokens", "group", "table_width", "rows_each"])
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    table: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    table_width: tl.tensor,
    rows_each: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes attention. The grid is (runs of `rows_each` rows, KV heads), and a row is one token's query head.

    Rows whose keys start at the same place share a pass over them. A run makes as many passes as it needs.
    """
    k, v = tl.arange(0, KEY_SIZE)[None, :], tl.arange(0, VALUE_SIZE)[None, :]
    token, head, exists, places = _rows(tl.arange(0, ROWS), rows_each, tokens, group)
    queries = tl.load(query + places * key_size + k, mask=exists[:, None] & (k < key_size), other=0.0)
    sequences = tl.load(spans + 3 * token, mask=exists, other=0)
    starts = tl.where(exists, (sequences << 32) + tl.load(spans + 3 * token + 1, mask=exists, other=0), _LAST)
    stops = tl.load(spans + 3 * token + 2, mask=exists, other=0).to(tl.int32)

    peak, total, mixed = _before_any_key(sinks, head, VALUE_SIZE)
    start = tl.min(starts, 0)
    while start < _LAST:
        row_stops, pages = tl.where(starts == start, stops, 0), table + (start >> 32) * table_width
        stop = tl.max(row_stops, 0)
        for first in range(start.to(tl.int32), stop, SEGMENT):
            segment = _segment(
                queries,
                keys,
                values,
                scales,
                pages,
                first,
                stop,
                row_stops[:, None],
                scale,
                cap,
                key_size,
                value_size,
                VALUE_SIZE,
                SEGMENT,
                KEYS,
                STAGES,
            )
            joined = _folded(peak, total, mixed, segment[0], segment[1], segment[2])
            # A segment that is there only for other rows must leave this one exactly as it was.
            has_keys = first < row_stops
            peak, total = tl.where(has_keys, joined[0], peak), tl.where(has_keys, joined[1], total)
            mixed = tl.where(has_keys[:, None], joined[2], mixed)
        start = tl.min(tl.where(starts > start, starts, _LAST), 0)
    # This adds zero, unknown to the compiler. It then finds the rows again, and keeps no registers for them meanwhile.
    _, _, exists, places = _rows(tl.arange(0, ROWS) + (start - _LAST).to(tl.int32), rows_each, tokens, group)
    result = _result(total, mixed).to(out.dtype.element_ty)
    tl.store(out + places * value_size + v, result, mask=exists[:, None] & (v < value_size))


@triton.jit(do_not_specialize=["group", "table_width", "segments"])
def attend_split(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    table: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    group: tl.tensor,
    table_width: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor | None,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Leaves each segment's softmax in `partials`, which is `[tokens, heads, segments, value width + TAIL]`.

    The grid is (each token's runs of heads, KV heads, splits), and the splits take segments in turn.
    """
    k, v = tl.arange(0, KEY_SIZE)[None, :], tl.arange(0, VALUE_SIZE)[None, :]
    runs = tl.cdiv(group, ROWS)
    token, rows = tl.program_id(0) // runs, tl.program_id(0) % runs * ROWS + tl.arange(0, ROWS)
    places, exists = (token * tl.num_programs(1) + tl.program_id(1)) * group + rows, rows < group
    pages = table + tl.load(spans + 3 * token) * table_width
    start, stop = tl.load(spans + 3 * token + 1).to(tl.int32), tl.load(spans + 3 * token + 2).to(tl.int32)
    queries = tl.load(query + places[:, None] * key_size + k, mask=exists[:, None] & (k < key_size), other=0.0)
    for segment in range(tl.program_id(2), tl.cdiv(stop - start, SEGMENT), tl.num_programs(2)):
        first = start + segment * SEGMENT
        peak, total, mixed = _segment(
            queries,
            keys,
            values,
            scales,
            pages,
            first,
            stop,
            stop,
            scale,
            cap,
            key_size,
            value_size,
            VALUE_SIZE,
            SEGMENT,
            KEYS,
            STAGES,
        )
        cells = partials + (places * segments + segment) * (VALUE_SIZE + _TAIL)
        tl.store(cells[:, None] + v, mixed, mask=exists[:, None])
        tl.store(cells + VALUE_SIZE, peak, mask=exists)
        tl.store(cells + VALUE_SIZE + 1, total, mask=exists)


@triton.jit(do_not_specialize=["segments"])
def merge(
    partials: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    segments: tl.tensor,
    value_size: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Folds the segments that `attend_split` left in `partials`. The grid is (tokens, heads)."""
    token, head, v = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1), tl.arange(0, VALUE_SIZE)[None, :]
    place = token * tl.num_programs(1) + head
    count = tl.cdiv(tl.load(spans + 3 * token + 2) - tl.load(spans + 3 * token + 1), SEGMENT).to(tl.int32)
    peak, total, mixed = _before_any_key(sinks, head, VALUE_SIZE)
    for first in range(0, count, _MERGED_AT_ONCE):
        for index in tl.static_range(_MERGED_AT_ONCE):  # unrolled, so that the loads are all under way at once
            cell = partials + (place * segments + first + index) * (VALUE_SIZE + _TAIL)
            exists = first + index + tl.arange(0, 1) < count
            next_peak = tl.load(cell + VALUE_SIZE, mask=exists, other=_LOWEST)
            next_total = tl.load(cell + VALUE_SIZE + 1, mask=exists, other=0.0)
            next_mixed = tl.load(cell[:, None] + v, mask=exists[:, None], other=0.0)
            peak, total, mixed = _folded(peak, total, mixed, next_peak, next_total, next_mixed)
    tl.store(out + place[:, None] * value_size + v, _result(total, mixed).to(out.dtype.element_ty), mask=v < value_size)


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    size: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    head, d = first + tl.arange(0, HEADS)[:, None], tl.arange(0, cos.shape[1])[None, :]
    starts, exists = (tl.program_id(0).to(tl.int64) * heads + head) * size, (head < heads) & (d < size)
    values = tl.load(x + starts + d, mask=exists).to(tl.float32)
    partners = tl.load(x + starts + (d + size // 2) % size, mask=exists).to(tl.float32)
    # Each of torch's three ops rounds.
    straight = (values * cos).to(out.dtype.element_ty).to(tl.float32)
    turned = (partners * tl.where(d < size // 2, -1.0, 1.0) * sin).to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + starts + d, (straight + turned).to(out.dtype.element_ty), mask=exists)


@triton.jit
def rotate(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    size: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Applies a rotary embedding. The grid is (tokens, tiles of HEADS heads of the query and then of the key)."""
    d, tile, query_tiles = tl.arange(0, SIZE)[None, :], tl.program_id(1), (heads + HEADS - 1) // HEADS
    places = tl.program_id(0).to(tl.int64) * size + d
    cosines, sines = (
        tl.load(cos + places, mask=d < size).to(tl.float32),
        tl.load(sin + places, mask=d < size).to(tl.float32),
    )
    if tile < query_tiles:
        _rotate_heads(query, query_out, cosines, sines, tile * HEADS, heads, size, HEADS)
    else:
        _rotate_heads(key, key_out, cosines, sines, (tile - query_tiles) * HEADS, kv_heads, size, HEADS)
