import functools

import pytest
import torch
from helpers import (
    EXACT_PRESETS,
    assert_close,
    assert_equal,
    configs,
    linear_problems,
    quantized,
    size_of_terms,
    varied,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from tpquant.kernels import cpu, reference
from tpquant.kernels.cpu import native
from tpquant.tensor.quantized import as_weight


def test_the_native_library_is_in_use():
    assert native.instruction_set() in ("avx512", "avx2", "neon")


@settings(max_examples=max(400, settings().max_examples))
@given(linear_problems())
def test_matches_the_reference(problem):
    x, weight, bias = problem
    spec = weight.spec
    assert cpu.supports(x, weight, bias) or weight.codes.numel() == 0
    compare = assert_equal if spec.exact else functools.partial(assert_close, scale=size_of_terms(*problem))
    out = cpu.linear(*problem)
    compare(out, reference.linear(*problem))
    x_scales = None
    if spec.activations:
        x_scales = cpu.activation_scales(x, spec)
        assert_equal(x_scales, reference.activation_scales(x, spec))
    sums = cpu.accumulate(x, weight, x_scales)
    compare(sums, reference.accumulate(x, weight, x_scales))
    assert_equal(cpu.finish(sums, weight, bias, x_scales, x.dtype), out)


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("tokens", [1, 2, 3, 5])
def test_integer_sums_are_exact_over_the_full_range(backend, tokens):
    weight = quantized(6, 9000, config="int8-exact")
    weight.qdata.copy_(torch.randint(-128, 128, (6, 9000)))
    weight.qdata[0], weight.qdata[1] = -128, 127
    x = torch.randint(-32767, 32768, (tokens, 9000))
    x[0] = -32767
    sums = backend.accumulate(x.float(), as_weight(weight), torch.ones(tokens, 1))
    assert_equal(sums, x @ weight.qdata.long().T)


@pytest.mark.parametrize("preset", ["fp8", "int8", "int8-exact"])
def test_long_inputs_match_float64(preset):
    weight, x = quantized(100, 1100, config=preset), varied(600, 1100, seed=1)
    out = cpu.linear(x, as_weight(weight), None)
    assert_close(out, x.double() @ weight.dequantize().double().T, 3e-4)  # int16 rounds the input


@pytest.mark.parametrize("preset", EXACT_PRESETS)
def test_exact_outputs_depend_on_neither_threads_nor_batch(preset):
    weight, x = quantized(300, 2500, config=preset), varied(9, 2500, seed=1)
    operands, before = (as_weight(weight), None), torch.get_num_threads()
    expected = torch.cat([cpu.linear(row[None], *operands) for row in x])
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            assert_equal(cpu.linear(x, *operands), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@given(config=configs, tokens=st.sampled_from([3, 6]))
@settings(max_examples=34)
def test_a_bad_token_spoils_only_itself(backend, bad, config, tokens):
    weight, x = quantized(9, 70, config=config), varied(tokens, 70, seed=1)
    x[2] = 0
    clean = backend.linear(x, as_weight(weight), None)
    x[1, 40] = bad
    out = backend.linear(x, as_weight(weight), None)
    assert out[1].isnan().all() if bad != bad else not out[1].isfinite().any()
    assert_equal(out[0], clean[0])
    assert not out[2].any()
