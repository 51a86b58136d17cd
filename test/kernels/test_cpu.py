import functools
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import (
    EXACT_PRESETS,
    INT4_IN_UNITS,
    assert_close,
    assert_equal,
    configs,
    dtypes,
    linear_problems,
    quantized,
    size_of_terms,
    varied,
)

from tpquant import Int4Config, Int8Config, QuantizedTensor
from tpquant.formats import casts, nibbles
from tpquant.formats.elements import INT4
from tpquant.formats.format import ROW_SCALE
from tpquant.kernels import backend_for, cpu, reference
from tpquant.kernels.cpu import native, transposed
from tpquant.kernels.cpu import rounding as cpu_rounding
from tpquant.kernels.cpu import search as cpu_search
from tpquant.kernels.cpu.linear import dequantize
from tpquant.kernels.reference import search as reference_search
from tpquant.tensor.quantized import as_weight


def test_the_native_library_is_in_use():
    assert native.instruction_set() in (*native.X86_SETS, "neon")


@settings(max_examples=max(400, settings().max_examples))
@given(linear_problems())
def test_matches_the_reference(problem):
    x, weight, bias = problem
    spec = weight.spec
    if not weight.inputs if spec.is_nested else (weight.packing or spec.unit_bits) and spec.col_block % 16:
        assert not cpu.supports(x, weight, bias)
        return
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


@settings(max_examples=max(200, settings().max_examples))
@given(linear_problems())
def test_the_backward_matmul_matches_the_reference(problem):
    x, weight, _ = problem
    grad, weight = varied(*x.shape[:-1], weight.outputs, seed=2, dtype=x.dtype), weight.transposed()
    actual, expected = (backend.linear(grad, weight, None) for backend in (backend_for(grad, weight), reference))
    assert_close(actual, expected, scale=size_of_terms(grad, weight, None))


@pytest.mark.parametrize("config", ["int8-exact", "int4-exact", Int8Config((3, 5)), Int4Config(5, nested=True)])
def test_a_backward_matmul_of_several_panels_matches_float64(config):
    weight, grad = quantized(2100, 1100, config=config)[3:, 7:], varied(9, 2097, seed=1)
    stored = as_weight(weight)
    assert_equal(dequantize(stored), weight.dequantize())
    assert backend_for(grad, stored.transposed()) is transposed
    assert_close(transposed.linear(grad, stored.transposed(), None), grad.double() @ weight.dequantize().double(), 1e-5)


@pytest.mark.parametrize("config", ["int8-exact", "int4-exact"])
@pytest.mark.parametrize("outputs", [70, 9000], ids=["one panel", "several"])
def test_only_a_gradient_is_multiplied_in_bfloat16(monkeypatch, config, outputs):
    monkeypatch.setattr(transposed, "_HAS_BFLOAT16", True)
    weight = quantized(outputs, 300, config=config, dtype=torch.bfloat16)
    x, grad = varied(2, 3, 300, dtype=torch.bfloat16), varied(2, 3, outputs, seed=1, dtype=torch.bfloat16)
    values = dequantize(as_weight(weight))
    assert_equal(dequantize(as_weight(weight), torch.bfloat16), values.bfloat16())
    expected = grad.double() @ values.double()
    with mock.patch.object(transposed, "in_bfloat16", wraps=transposed.in_bfloat16) as spy:
        assert_close(grad @ weight, expected, 2**-8)  # rounded once
        assert not spy.called
        torch.nn.functional.linear(x.requires_grad_(), weight).backward(grad)
        assert spy.called
    assert_close(x.grad, expected, 1e-2)
    compiled = torch.compile(lambda x: torch.nn.functional.linear(x, weight), backend="aot_eager", fullgraph=True)
    assert_equal(torch.autograd.grad(compiled(x), x, grad)[0], x.grad)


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


@pytest.mark.parametrize("preset", ["fp8", "int8", "int8-exact", "int4", "int4-exact", "mxfp4", "nvfp4"])
def test_long_inputs_match_float64(preset):
    weight, x = quantized(100, 1100, config=preset), varied(600, 1100, seed=1)
    out = cpu.linear(x, as_weight(weight), None)
    assert_close(out, x.double() @ weight.dequantize().double().T, 3e-4)  # int16 rounds the input


@pytest.mark.parametrize("preset", [*EXACT_PRESETS, INT4_IN_UNITS], ids=str)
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
    backend = backend if cpu.supports(x, as_weight(weight)) else reference
    x[2] = 0
    clean = backend.linear(x, as_weight(weight), None)
    x[1, 40] = bad
    out = backend.linear(x, as_weight(weight), None)
    assert out[1].isnan().all() if bad != bad else not out[1].isfinite().any()
    assert_equal(out[0], clean[0])
    assert not out[2].any()


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("tokens", [1, 3, 7])
@pytest.mark.parametrize("multiples", [(1, 1), (1, 2184), (2185, 2185), (1 << 20, 15 << 20), (-5, 5), (0, 0)])
def test_sums_over_groups_are_exact_over_the_full_range(backend, tokens, multiples):
    """Small and large scales take the short and the long pieces of a panel, and those too large take no panel."""
    weight = quantized(37, 4480, config=INT4_IN_UNITS)
    codes, zeros = torch.randint(0, 16, (37, 4480)), torch.randint(0, 16, (37, 140))
    codes[0], zeros[0], codes[1], zeros[1] = 15, 0, 0, 15
    scales = torch.randint(multiples[0], multiples[1] + 1, (37, 140)).float()
    scales[::2] = multiples[1]
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    operand = as_weight(weight)._replace(codes=packed, scale=scales * 2.0**-24, extra=zeros.to(torch.uint8))
    x = torch.randint(-32767, 32768, (tokens, 4480))
    x[0] = -32767
    x[6:] //= 300
    values = (codes - zeros.repeat_interleave(32, 1)) * scales.long().repeat_interleave(32, 1)
    assert_equal(backend.accumulate(x.float(), operand, torch.ones(tokens, 1)), x @ values.T)


@given(st.sampled_from([1, 5, 32, 200]), dtypes, st.booleans(), st.booleans(), st.sampled_from([1, 1e-6, 1e-38, 1e4]))
def test_the_search_matches_the_reference(size, dtype, symmetric, is_weighted, magnitude):
    matrix = (varied(9, 4 * size) * magnitude).to(dtype)
    matrix[0], matrix[1], matrix[2], matrix[3, 0], matrix[4, -1] = 0, matrix[1].abs(), -1, torch.nan, -torch.inf
    importance = torch.rand(4 * size) if is_weighted else None
    for smallest in (2.0**-24, 2.0**-120):
        arguments = matrix, importance, size, symmetric, smallest
        assert_equal(cpu_search.search(*arguments), reference_search.search(*arguments))


@given(
    st.sampled_from([1, 5, 32, 200]), dtypes, st.booleans(), st.sampled_from([1, 1e-6, 1e-38, 1e4]), st.integers(0, 7)
)
def test_the_nested_search_matches_the_reference(size, dtype, is_weighted, magnitude, ragged):
    matrix = (varied(37, 4 * size + ragged) * magnitude).to(dtype)
    matrix[0], matrix[1], matrix[2], matrix[3, 0], matrix[4, -1] = 0, matrix[1].abs(), -1, torch.nan, -torch.inf
    importance = torch.rand(matrix.shape[1]).pow(8).clamp(min=2.0**-12) if is_weighted else None
    arguments = matrix, (matrix.float().abs().amax(1) / 127).clamp(min=2.0**-126), importance, size
    pairs = cpu_search.search_nested(*arguments)
    assert_equal(pairs, reference_search.search_nested(*arguments))
    assert (pairs & 255).min() >= 1 and ((pairs >> 8) + 15 * (pairs & 255)).max() <= 127


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 4480), (3, 65536), (7, 4480), (1, 200_000)])
def test_nested_sums_are_exact_over_the_full_range(backend, tokens, inputs):
    codes, steps = torch.randint(0, 16, (7, inputs)), torch.randint(0, 18, (7, inputs // 32))
    bases = (torch.rand(steps.shape) * (256 - 15 * steps)).long() - 128
    codes[0], steps[0], bases[0] = 15, 17, -128
    codes[1], steps[1], bases[1] = 0, 1, -128
    codes[2], steps[2], bases[2] = 15, 8, 7
    operand = as_weight(quantized(7, inputs, config="int4-exact"))._replace(
        codes=(codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scale=(256 * bases + steps).to(torch.int16)
    )
    x = torch.randint(-32767, 32768, (tokens, inputs))
    x[0], x[2:3] = 32767, -32767
    values = codes * steps.repeat_interleave(32, 1) + bases.repeat_interleave(32, 1)
    assert_equal(backend.accumulate(x.float(), operand, torch.ones(tokens, 1)), x @ values.T)


@given(
    st.sampled_from(["int8", Int8Config(5), "int4", Int4Config("row", True), "int4-exact", Int4Config(5, nested=True)]),
    st.sampled_from([(), (7,), (2, 9)]),
    st.integers(0, 20),
    dtypes,
)
def test_rounding_matches_plain_torch(config, leading, half_left, dtype):
    """The floats are not those that the scales were made for, so some saturate."""
    weight = quantized(*leading, 110, config=config)[..., 2 * half_left :]
    floats = varied(*leading, 110, seed=1, dtype=dtype)[..., 2 * half_left :]
    floats[..., :2] = (weight.dequantize()[..., :2] + weight.dequantize()[..., 2:4]) / 2  # often a tie
    floats[(0,) * len(leading)][-3:] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    blocking = weight.grid.blocking
    assert_equal(cpu_rounding.block_absmax(floats, blocking), casts.block_absmax(floats, blocking))
    arguments = floats, weight.scale, blocking, weight.format.element, weight.extra, weight.format.extra
    codes = casts.encode(*arguments)
    assert_equal(cpu_rounding.encode(*arguments), nibbles.pack(codes) if weight.packing else codes)


@given(st.sampled_from([5, 32, 64]), st.integers(1, 40), st.integers(1, 60), dtypes, st.sampled_from([1, 1e-38, 1e3]))
def test_rounding_a_nested_weight_at_once_matches_plain_torch(size, rows, half_width, dtype, magnitude):
    floats, blocking = (varied(rows, 2 * half_width) * magnitude).to(dtype), [(1, 0), (size, 0)]
    floats[0, : rows % 3 * size] = 0
    codes, pairs, row_scales = cpu_rounding.round_nested(floats, blocking)
    assert_equal(row_scales, casts.scale_for(floats.float().abs().amax(1, keepdim=True), torch.int8, "float"))
    assert_equal(pairs, reference_search.search_nested(floats, row_scales[:, 0], None, size))
    assert_equal(codes, nibbles.pack(casts.encode(floats, pairs, blocking, INT4, row_scales, ROW_SCALE)))


@pytest.mark.parametrize("tokens", [1, 40])
def test_flushing_denormals_keeps_subnormal_fp8_codes(tokens):
    floats, x = torch.full((16, 64), 2.0**-8), torch.ones(tokens, 64)
    floats[:, 0], x[:, 0] = 448, 0  # the scale is 1, and all the codes that count are subnormal
    weight = as_weight(QuantizedTensor.from_float(floats, "fp8"))
    with mock.patch.dict(os.environ, TPQUANT_NATIVE="avx2"):
        library = native._load()
    torch.set_flush_denormal(True)
    try:
        with mock.patch.object(native, "library", lambda: library):
            out = cpu.linear(x, weight, None)
        still_flushes = (torch.tensor(2.0**-126) / 2).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert_equal(out, torch.full((tokens, 16), 63 * 2.0**-8))
    assert still_flushes
