"""Checks of the GPU's kernels against the reference, for a real GPU and for the interpreter alike."""

from unittest import mock

import torch
from hypothesis import strategies as st
from transformers.models.llama import modeling_llama

from support.helpers import CONFIGS, assert_close, assert_equal, configs, dtypes, quantized, size_of_terms, varied
from tpquant import Float8Config, Int4Config, Int8Config, QuantizedTensor
from tpquant.kernels import reference
from tpquant.kernels.cuda import attention, backend
from tpquant.kernels.cuda.choice import choose
from tpquant.kernels.cuda.problem import describe
from tpquant.kernels.functions import PAGE
from tpquant.kernels.interface import Weight
from tpquant.linear.layer import quantized_linear
from tpquant.tensor.quantized import as_weight

# Blocks that are wider than a chunk, or no power of two, or narrower than a dot.
MORE_CONFIGS = [
    *(Int8Config(48), Int8Config(320, torch.int8), Int8Config(64, torch.int16), Float8Config(1)),
    *(Int8Config(8, torch.int8), Int4Config(128), Int4Config(4), Int4Config(6, activations=torch.int16)),
    *(Int4Config(128, activations=torch.int16), Int4Config(192, activations=torch.int8), Int4Config(256)),
    *(Int4Config(96, activations=torch.int16, nested=True), Int4Config(6, activations=torch.int16, nested=True)),
]
ALL_CONFIGS = [*CONFIGS, *MORE_CONFIGS]
FP8_SUMS = 2e-2  # FP8 tensor cores keep fewer bits in their sums than float32 has


def moved(device, *values):
    return [_moved(device, value) for value in values]


def _moved(device, x):
    """Returns `x` on the device, with the strides and offset that `.to` would drop."""
    if isinstance(x, Weight):
        return Weight(*moved(device, *x))
    if not isinstance(x, torch.Tensor):
        return x
    storage = x.untyped_storage().to(device=device)
    return torch.empty(0, dtype=x.dtype, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


@st.composite
def layers(draw):
    """Draws operands cut from a larger weight, at multiples of 16 bytes or anywhere, and sometimes transposed."""
    unit = draw(st.sampled_from([16, 1]))
    rows, cols = draw(st.integers(0, 70)), draw(st.integers(0, 400 // unit)) * unit
    top, left, right = (
        draw(st.integers(0, 130)),
        draw(st.integers(0, 130 // unit)) * unit,
        draw(st.integers(0, 3)) * unit,
    )
    weight = quantized(top + rows, left + cols + right, config=draw(configs | st.sampled_from(MORE_CONFIGS)))
    weight = as_weight(weight[top:, left : left + cols])
    if draw(st.integers(0, 5)) == 5:
        weight, rows, cols = weight.transposed(), cols, rows
    tokens, dtype = draw(st.sampled_from([1, 3, 8, 13, 37, 0])), draw(dtypes)
    x = varied(cols, tokens, seed=1, dtype=dtype).t() if draw(st.booleans()) else varied(tokens, cols, dtype=dtype)
    bias = varied(rows, 2, dtype=dtype)[:, 0] if draw(st.booleans()) else None
    return x, weight, bias


def layer(config, tokens, outputs, inputs, dtype=torch.bfloat16, bias=False):
    weight = quantized(outputs, inputs, config=config)
    x = varied(tokens, inputs, seed=1, dtype=dtype)
    return x, as_weight(weight), varied(outputs, dtype=dtype) if bias else None


def assert_matches(actual, expected, spec, dtype, device, scale=None):
    if spec.exact:
        return assert_equal(actual.cpu(), expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    has_fp8_inputs = spec.activations and not spec.activation_element.is_integer
    tolerances = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-5}
    tolerance = FP8_SUMS if has_fp8_inputs and device == "cuda" else tolerances[dtype]
    assert_equal(actual.isfinite().cpu(), expected.isfinite())
    assert_close(actual.cpu().nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), tolerance, scale)


def check_linear(device, x, weight, bias):
    actual = backend.linear(*moved(device, x, weight, bias))
    assert actual.is_contiguous()
    assert_matches(
        actual, reference.linear(x, weight, bias), weight.spec, x.dtype, device, size_of_terms(x, weight, bias)
    )


def check_stages(device, x, weight, bias):
    x_scales, spec = None, weight.spec
    if spec.activations:
        x_scales = reference.activation_scales(x, spec)
        assert_equal(backend.activation_scales(*moved(device, x, spec)).cpu(), x_scales)
        x_scales = x_scales * 2  # as if another rank had larger inputs
    sums = reference.accumulate(x, weight, x_scales)
    assert_matches(
        backend.accumulate(*moved(device, x, weight, x_scales)),
        sums,
        spec,
        x.dtype,
        device,
        size_of_terms(x, weight, None),
    )
    operands = sums, weight, bias, x_scales, x.dtype
    assert_equal(backend.finish(*moved(device, *operands)).cpu(), reference.finish(*operands))


def unusual_inputs(config):
    """Returns a layer whose tokens hold NaN, infinity, only zeros, subnormals, huge values, and rounding ties."""
    x, *weight = layer(config, 8, 16, 160, torch.float32)
    x[0, 5], x[1, 140], x[2] = torch.nan, -torch.inf, 0
    x[3], x[4] = x[3] * 1e-38, x[4] * 1e30
    x[5], x[6] = torch.arange(160) - 32.5, torch.arange(160) * 2 + 130
    x[5, 0] = 127
    return x, *weight


def check_unusual_inputs(device, config):
    x, *weight = unusual_inputs(config)
    check_stages(device, x, *weight)
    check_linear(device, x[[0, 1, 2, 5, 6, 7]], *weight)


HALVED_CONFIGS = ["int4", "mxfp4", "nvfp4", Int4Config("row"), Int4Config(256)]
HALVED_CONFIGS += [Int4Config(128, activations=torch.int16), Int4Config(192, activations=torch.int8)]


def check_halves(device, config):
    """Takes two steps through an aligned shard that starts and ends within the larger groups."""
    weight = as_weight(quantized(20, 1280, config=config)[1:, 96:1248])
    for tokens, dtype in [(2, torch.bfloat16), (7, torch.float16)]:
        x = varied(tokens, weight.inputs, seed=1, dtype=dtype)
        assert choose(describe(tokens, dtype, dtype, weight, None), (9, 0)).tiles.in_halves
        check_linear(device, x, weight, None)


NESTED_CUTS = [(0, 1280), (96, 1248), (48, 1000), (7, 300)]  # aligned twice, in a group, and in a byte


def check_nested(device, config, tokens, start, stop):
    """Against int64 arithmetic on the stored bytes, which shares nothing with the reference."""
    whole = quantized(40, 1280, config=config)
    packed, pairs = whole.qdata.long().view(40, -1), whole.scale.long().repeat_interleave(whole.block_size[1], 1)
    values = torch.stack([packed & 15, packed >> 4], -1).flatten(1) * (pairs & 255) + (pairs >> 8)
    weight = as_weight(whole[3:, start:stop])
    largest = int(weight.spec.activation_element.largest)
    x = torch.randint(-largest, largest + 1, (tokens, stop - start), generator=torch.Generator().manual_seed(0))
    sums = backend.accumulate(*moved(device, x.float(), weight, torch.ones(tokens, 1)))
    assert_equal(sums.cpu(), x @ values[3:, start:stop].T)
    check_linear(device, x.bfloat16(), weight, varied(37, dtype=torch.bfloat16))


def check_sums_past_int32(device, tokens, inputs=70_000, outputs=3):
    weight = quantized(outputs, inputs, config="int8-exact")
    weight.qdata[0], weight.qdata[1] = -128, 127
    x = torch.randint(-32767, 32768, (tokens, inputs))
    x[0], x[1] = -32767, 32767
    operands = x.float(), as_weight(weight), torch.ones(tokens, 1)
    assert_equal(backend.accumulate(*moved(device, *operands)).cpu(), x @ weight.qdata.long().T)
    check_linear(device, x.float(), as_weight(weight), varied(outputs))


def expert_cases(config, tokens, inputs=80):
    """Returns the operands of a stack of experts, for the forward matmul and the backward one."""
    stack = quantized(6, 20, inputs, config=config)[1:]
    ends = torch.tensor([3, 3, tokens - 6, tokens - 1, tokens - 1], dtype=torch.int32)  # the last token has no expert
    return [(varied(tokens, inputs, seed=1), stack, ends), (varied(tokens, 20, seed=1), stack.mT, ends)]


def check_experts(device, config, tokens, as_gpu, inputs=80):
    for x, stack, ends in expert_cases(config, tokens, inputs):
        expected = quantized_linear(x, stack, ends=ends)
        codes, scale, extra = moved(device, stack.qdata, stack.scale, stack.extra)
        there = QuantizedTensor(codes, scale, stack.grid, stack.format, stack.dtype, extra, stack.packing)
        with as_gpu():
            actual = quantized_linear(x.to(device), there, ends=ends.to(device))
        assert_matches(actual, expected, stack.spec, x.dtype, device)


def check_long_attention(device, dtype, sizes, group, first, length, has_sinks):
    """The last tokens of a context of several segments, whose pages before the first key have been released."""
    generator, pages, kv_heads = torch.Generator().manual_seed(0), -(-length // PAGE), 2
    stops = torch.tensor([first, first + 1, first + attention.SEGMENT, length - 1, length])  # the first sees nothing
    query = torch.randn(len(stops), kv_heads * group, sizes[0], generator=generator).to(dtype)
    key, value = (torch.randn(length, kv_heads, size, generator=generator).to(dtype) for size in sizes)
    sinks, scale = query[0, :, 0] if has_sinks else None, sizes[0] ** -0.5

    at, table = torch.arange(length), torch.randperm(pages, generator=generator)[None]
    scores = torch.einsum("qhd,khd->qhk", query.double(), key.double().repeat_interleave(group, 1)) * scale
    weights = scores.exp() * ((at >= first) & (at < stops[:, None]))[:, None]
    totals = weights.sum(-1, keepdim=True) + (sinks.double().exp()[:, None] if has_sinks else 1e-300)
    expected = torch.einsum("qhk,khd->qhd", weights / totals, value.double().repeat_interleave(group, 1))

    slots = table[0, at // PAGE] * PAGE + at % PAGE
    table[0, : first // PAGE] = 1 << 40
    spans = torch.stack([stops * 0, stops * 0 + first, stops], -1)
    cache = [torch.full((pages, kv_heads, PAGE, size), torch.nan, dtype=dtype, device=device) for size in sizes]
    cache.append(None)  # it has no scales
    attention.store(*cache, *moved(device, key[first:], value[first:], slots[first:]))
    query, table, spans, sinks = moved(device, query, table, spans, sinks)
    with mock.patch.object(attention, "_ENOUGH_PROGRAMS", 0):  # as in a prefill or a large batch
        together = attention.attend(query, *cache, table, spans, sinks, scale, 0.0)
    assert_close(together.cpu(), expected, scale=expected.abs().clamp(min=1))
    assert_equal(attention.attend(query, *cache, table, spans, sinks, scale, 0.0), together)
    with mock.patch.multiple(attention, _ENOUGH_PROGRAMS=4, _SPLIT_PROGRAMS=4):  # fewer programs than segments
        assert_equal(attention.attend(query[-1:], *cache, table, spans[-1:], sinks, scale, 0.0), together[-1:])


def check_rotation(device, dtype, heads, kv_heads, size):
    """Against transformers' own ops."""
    query, key = (varied(5, count * size, dtype=dtype).view(5, count, size) for count in (heads, kv_heads))
    cos, sin = (varied(5, size, seed=seed, dtype=dtype) for seed in (1, 2))
    operands = moved(device, query, key, cos, sin)
    assert_equal(list(attention.rotate(*operands)), list(modeling_llama.apply_rotary_pos_emb(*operands)))
