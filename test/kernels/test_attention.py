import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import attention_cases
from support.attention_cases import KV_DTYPES, as_cached, filled_cache, plain_attention
from support.backends import BACKENDS, using
from support.helpers import assert_close
from support.invariant_cases import assert_same_bits, normal

from tpquant.kernels import attention as kernels


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("backend", "cost"), [*zip(BACKENDS, (1, 4, 25))], ids=BACKENDS)
def test_attention_matches_float64_in_any_phase(backend, cost):
    @settings(max_examples=max(settings().max_examples // cost, 2))
    @given(attention_cases.problems)
    def check(problem):
        attention_cases.check_attention("cpu", **problem)

    with using(backend):
        check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_narrow_cache_rounds_and_saturates(backend):
    with using(backend):
        for dtype, kv_dtype in attention_cases.NARROW:
            attention_cases.check_rounding("cpu", dtype, kv_dtype)
        for kv_dtype in (torch.float16, torch.int8):
            attention_cases.check_attention("cpu", torch.bfloat16, kv_dtype, 1, 2, (24, 40), 18, 100, 0.0, False)


@pytest.mark.parametrize(
    ("kv_dtype", "group", "sizes", "window"),
    [
        (torch.float16, 3, (64, 64), 1000),
        (torch.int8, 1, (24, 40), 300),
        (torch.bfloat16, 8, (16, 5), 257),
        (None, 2, (32, 80), 1000),
    ],
    ids=str,
)
def test_a_long_context_has_the_same_bits_in_any_chunks_on_any_threads(kv_dtype, group, sizes, window, set_threads):
    at, query = torch.arange(600), normal(600, 3 * group, sizes[0], seed=0, dtype=torch.float32)
    key, value = (normal(600, 3, size, seed=seed, dtype=torch.float32) for seed, size in enumerate(sizes, 1))
    spans, sinks = torch.stack([torch.ones_like(at), (at + 1 - window).clamp(min=0), at + 1], -1), query[0, :, 0]
    seen = (at >= spans[::7, 1:2]) & (at < spans[::7, 2:])
    expected = plain_attention(query[::7], as_cached(key, kv_dtype), as_cached(value, kv_dtype), seen, sinks)
    key[-1], value[-1] = torch.nan, torch.inf  # which only the last token sees
    cache, table = filled_cache(key, value, kv_dtype)
    together = kernels.attend(query, *cache, table, spans, sinks, 0.3, 0.0)
    assert_close(together[::7], expected, scale=expected.abs().clamp(min=1))
    assert together[-1].isnan().all() and together[:-1].isfinite().all()
    chunks = [slice(255, 256), slice(256, 257), slice(598, 599), slice(509, 515), slice(250, 290), slice(77, 599)]
    for threads, chunk in itertools.product((1, 2, 5), chunks):
        set_threads(threads)
        assert_same_bits(kernels.attend(query[chunk], *cache, table, spans[chunk], sinks, 0.3, 0.0), together[chunk])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 600), st.integers(0, 600)).map(sorted), min_size=1, max_size=30),
    st.sampled_from([None, *KV_DTYPES]),
    st.booleans(),
)
def test_spans_may_be_in_any_order_or_empty(ranges, kv_dtype, is_sorted):
    spans, at = torch.tensor([[1, *x] for x in (sorted(ranges) if is_sorted else ranges)]), torch.arange(600)
    query, key = normal(len(spans), 2, 8, seed=0, dtype=torch.float32), normal(600, 1, 8, seed=1, dtype=torch.float32)
    cache, table = filled_cache(key, key, kv_dtype)
    together = kernels.attend(query, *cache, table, spans, None, 0.3, 0.0)
    expected = plain_attention(query, *[as_cached(key, kv_dtype)] * 2, (at >= spans[:, 1:2]) & (at < spans[:, 2:]))
    assert_close(together, expected, scale=expected.abs().clamp(min=1))
    alone = [kernels.attend(x[None], *cache, table, span[None], None, 0.3, 0.0) for x, span in zip(query, spans)]
    assert_same_bits(torch.cat(alone), together)


def test_a_place_outside_the_cache_is_an_error():
    key = torch.ones(1, 1, 8)
    cache = kernels.new_cache(key, key, 1)
    with pytest.raises(IndexError, match="outside"):
        kernels.store(*cache, key, key, torch.tensor([16]))
    for page, span in [(1, [0, 0, 1]), (0, [1, 0, 1]), (0, [0, 0, 17])]:
        with pytest.raises(IndexError, match="outside"):
            kernels.attend(key, *cache, torch.tensor([[page]]), torch.tensor([span]), None, 1.0, 0.0)
