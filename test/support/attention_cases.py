"""Checks of paged attention against plain torch in float64, for whichever backend serves a device."""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from support.helpers import assert_close, dtypes
from support.invariant_cases import assert_same_bits, normal
from tpquant.kernels import attention as kernels
from tpquant.kernels.functions import PAGE

KV_DTYPES = [torch.float16, torch.bfloat16, torch.int8]
NARROW = [x for x in itertools.product([torch.float32, torch.bfloat16, torch.float16], KV_DTYPES) if x[0] != x[1]]
problems = st.fixed_dictionaries(
    {
        "dtype": dtypes,
        "kv_dtype": st.none() | st.sampled_from(KV_DTYPES),
        "kv_heads": st.integers(1, 2),
        "group": st.sampled_from([1, 3, 7]),
        "sizes": st.sampled_from([(64, 64), (5, 5), (24, 40), (80, 80)]),
        "length": st.integers(1, 40) | st.just(70),
        "window": st.sampled_from([100, 1, 19]),
        "cap": st.sampled_from([0.0, 1.5]),
        "has_sinks": st.booleans(),
    }
)


def as_cached(x, kv_dtype):
    """Returns, in float64, what a cache of this type stands for. It is for values within the type's range."""
    if kv_dtype != torch.int8:
        return x.to(kv_dtype or x.dtype).double()
    scale = (x.double().abs().amax(-1, keepdim=True) / 127).float()
    return (x.float() / scale).round().nan_to_num(0).double() * scale.double()


def plain_attention(query, key, value, seen, sinks=None, cap=0.0):
    """Takes `[tokens, heads, size]`, and a mask of `[queries, keys]`."""
    key, value = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * 0.3
    scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~seen, -torch.inf).exp()
    totals = scores.sum(-1, keepdim=True) + (1e-300 if sinks is None else sinks.double().exp().view(-1, 1, 1))
    return torch.einsum("hqk,khd->qhd", scores / totals, value)


def filled_cache(key, value, kv_dtype):
    """Returns a cache and its table, whose second sequence has these keys in shuffled pages. All else is NaN."""
    pages, at = len(key) // PAGE + 2, torch.arange(len(key), device=key.device)
    shuffled = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    table, cache = torch.stack([shuffled * 0, shuffled]).to(key.device), kernels.new_cache(key, value, pages, kv_dtype)
    assert cache.keys.dtype == cache.values.dtype == (kv_dtype or key.dtype)
    for part in cache:
        if part is not None:
            part.fill_(torch.nan if part.is_floating_point() else 127)
    kernels.store(*cache, key, value, table[1, at // PAGE] * PAGE + at % PAGE)
    return cache, table


def check_attention(device, dtype, kv_dtype, kv_heads, group, sizes, length, window, cap, has_sinks):
    query = normal(length, kv_heads * group, sizes[0], seed=0, dtype=dtype)
    key, value = (normal(length, kv_heads, size, seed=seed, dtype=dtype) for seed, size in enumerate(sizes, 1))
    sinks = normal(kv_heads * group, seed=3, dtype=dtype) if has_sinks else None
    at = torch.arange(length)
    seen = (at[:, None] >= at) & (at[:, None] - at < window)
    expected = plain_attention(query, as_cached(key, kv_dtype), as_cached(value, kv_dtype), seen, sinks, cap)

    query, key, value, at, seen = (x.to(device) for x in (query, key, value, at, seen))
    sinks, (cache, table) = sinks.to(device) if has_sinks else None, filled_cache(key, value, kv_dtype)
    spans = torch.stack([torch.ones_like(at), (at + 1 - window).clamp(min=0), at + 1], -1)
    together = kernels.attend(query, *cache, table, spans, sinks, 0.3, cap)
    assert_close(together.cpu(), expected, scale=expected.abs().clamp(min=1))

    token = slice(length * 2 // 3, length * 2 // 3 + 1)
    assert_same_bits(kernels.attend(query[token], *cache, table, spans[token], sinks, 0.3, cap), together[token])
    # The last head alone, as another rank would hold it, after three tokens of padding.
    padded = (F.pad(x[:, -1:].transpose(0, 1), (0, 0, 3, 0), value=torch.nan)[None] for x in (query, key, value))
    last_sink = sinks[-1:] if has_sinks else None
    alone = kernels.attend_masked(*padded, F.pad(seen, (3, 0, 3, 0))[None], kv_dtype, last_sink, 0.3, cap)
    assert_same_bits(alone[0, 3:], together[:, -1:])


def check_rounding(device, dtype, kv_dtype):
    """A cache holds the oracle's values. A large one stays finite, and one that is not finite is not hidden."""
    x = normal(7, 1, 24, seed=0, dtype=dtype) * torch.tensor([1, 1e-3, 300, 0, 1, 1, 1], dtype=dtype)[:, None, None]
    largest = min(torch.finfo(dtype).max, 3e38)
    x[4, 0, :2], x[5, 0, 3], x[6, 0, 3] = torch.tensor([largest, -largest]), torch.inf, torch.nan
    cache = kernels.new_cache(x.to(device), x.to(device), 1, kv_dtype)
    kernels.store(*cache, x.to(device), x.to(device), torch.arange(len(x), device=device))
    for which, pages in enumerate(cache[:2]):
        held = pages[0, 0, : len(x), None].cpu().double()
        if kv_dtype == torch.int8:
            held *= cache.scales[0, 0, which, : len(x), None, None].cpu()
        assert torch.equal(held[:4], as_cached(x[:4], kv_dtype))
        assert held[4].to(dtype).isfinite().all() and held[4, 0, 0] == -held[4, 0, 1] > 65000
        assert not held[5:, 0, 3].isfinite().any()
        assert torch.equal(kernels.round_kv(x[:5], kv_dtype), held[:5].float().to(dtype))
