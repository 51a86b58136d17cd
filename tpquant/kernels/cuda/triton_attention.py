"""Attention over a paged cache. Tiles of keys start at a token's first key, and have one shape in every phase."""

import triton
import triton.language as tl

from tpquant.kernels import functions
from tpquant.kernels.cuda.triton_rows import soft_cap

_PAGE = tl.constexpr(functions.PAGE)
_LAST = tl.constexpr(2**62)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store(
    keys: tl.tensor,
    values: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    key_size: tl.tensor,
    value_size: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Writes each token's key and value to its slot. The grid is (tokens, KV heads)."""
    token, head, heads, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1), tl.arange(0, SIZE)
    slot = tl.load(slots + token)
    source, target = token * heads + head, (slot // _PAGE * heads + head) * _PAGE + slot % _PAGE
    tl.store(keys + target * key_size + d, tl.load(key + source * key_size + d, mask=d < key_size), mask=d < key_size)
    new_value = tl.load(value + source * value_size + d, mask=d < value_size)
    tl.store(values + target * value_size + d, new_value, mask=d < value_size)


@triton.jit(do_not_specialize=["tokens", "group", "table_width", "rows_each"])
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
    key_size: tl.tensor,
    value_size: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Computes attention. The grid is (runs of `rows_each` rows, KV heads), and a row is one token's query head.

    Rows whose keys start at the same place share a pass over them. A run makes as many passes as it needs.
    """
    kv_head, kv_heads, d = tl.program_id(1), tl.num_programs(1), tl.arange(0, SIZE)[None, :]
    rows = tl.program_id(0) * rows_each + tl.arange(0, ROWS)
    token, head = rows // group, kv_head * group + rows % group
    exists = (tl.arange(0, ROWS) < rows_each) & (token < tokens)
    places = (token.to(tl.int64) * kv_heads * group + head)[:, None]
    queries = tl.load(query + places * key_size + d, mask=exists[:, None] & (d < key_size), other=0.0)
    sequences = tl.load(spans + 3 * token, mask=exists, other=0)
    starts = tl.where(exists, (sequences << 32) + tl.load(spans + 3 * token + 1, mask=exists, other=0), _LAST)
    stops = tl.load(spans + 3 * token + 2, mask=exists, other=0).to(tl.int32)

    peak, total = tl.full((ROWS,), -1e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head, mask=exists, other=0.0).to(tl.float32)
        total += 1.0
    mixed = tl.zeros((ROWS, SIZE), tl.float32)
    start = tl.min(starts, 0)
    while start < _LAST:
        row_stops, pages = tl.where(starts == start, stops, 0), table + (start >> 32) * table_width
        stop = tl.max(row_stops, 0)
        for tile in range(start.to(tl.int32), stop, KEYS):
            at = tile + tl.arange(0, KEYS)
            page = tl.load(pages + at // _PAGE, mask=at < stop, other=0)
            slots, is_stored = ((page * kv_heads + kv_head) * _PAGE + at % _PAGE)[:, None], (at < stop)[:, None]
            tile_keys = tl.load(keys + slots * key_size + d, mask=is_stored & (d < key_size), other=0.0)
            tile_values = tl.load(values + slots * value_size + d, mask=is_stored & (d < value_size), other=0.0)
            scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee") * scale
            if cap is not None:
                scores = soft_cap(scores, cap)
            scores = tl.where(at[None, :] < row_stops[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            added = tl.dot(weights.to(tile_values.dtype), tile_values, mixed * kept[:, None], input_precision="ieee")
            # A tile that is there only for other rows must leave this one exactly as it was.
            mixed = tl.where((tile < row_stops)[:, None], added, mixed)
            total, peak = total * kept + tl.sum(weights, 1), new_peak
        start = tl.min(tl.where(starts > start, starts, _LAST), 0)
    result = tl.div_rn(mixed, tl.where(total == 0, 1.0, total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + places * value_size + d, result, mask=exists[:, None] & (d < value_size))
