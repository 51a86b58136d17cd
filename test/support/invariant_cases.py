"""Checks of the invariant kernels against plain torch in float64, for whichever backend serves a device."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from support.helpers import assert_close, assert_equal, dtypes
from tpquant.kernels import dense_attention
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import Function

PLAIN = {
    Function.SILU: F.silu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Function.GELU: lambda x: x / 2 * torch.erfc(-x / math.sqrt(2)),
    Function.SOFT_CAP: lambda x: torch.tanh(x / 2.5) * 2.5,
    Function.COS: torch.cos,
    Function.SIN: torch.sin,
    Function.EXP: torch.exp,
    Function.LOG: torch.log,
    Function.SIGMOID: torch.sigmoid,
    Function.TANH: torch.tanh,
    Function.SOFTPLUS: F.softplus,
    Function.SQRT: torch.sqrt,
    Function.RSQRT: torch.rsqrt,
}
PRECISE = [function for function in Function if function >= Function.EXP]
widths = st.integers(3, 70) | st.sampled_from([960, 1031])
row_problems = st.tuples(dtypes, widths, st.sampled_from(Function))
matmul_problems = st.fixed_dictionaries(
    {
        "dtype": dtypes,
        "batch": st.integers(1, 3),
        "rows": st.integers(1, 20),
        "depth": st.integers(1, 70),
        "columns": st.integers(1, 70),
        "is_layer": st.booleans(),
    }
)
# Past each of the C++ kernel's blocks, and enough work for several threads.
LARGE_MATMULS = [(2, 270, 300, 40), (1, 3, 4200, 50), (1, 5, 70, 1100), (2, 600, 40, 1)]
dense_problems = st.fixed_dictionaries(
    {
        "dtype": dtypes,
        "kv_heads": st.integers(1, 2),
        "group": st.sampled_from([1, 3]),
        "queries": st.integers(1, 20),
        "keys": st.integers(1, 20),
        "cap": st.sampled_from([0.0, 1.5]),
        "has_sinks": st.booleans(),
        "is_causal": st.booleans(),
    }
)


def normal(*shape, seed, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=wide).to(dtype)


def assert_same_bits(actual, expected):
    """As `assert_equal`, but the sign of a zero counts."""
    assert_equal(actual, expected)
    assert_equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def assert_accurate(actual, expected, scale):
    assert_close(actual.cpu(), expected, 1e-13 if actual.dtype == torch.float64 else None, scale)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def spread(x, dim, filler):
    """Returns `x` with 19 `filler`s among its entries along `dim`, and the places of those entries."""
    size = x.shape[dim]
    places = torch.randperm(size + 19, generator=torch.Generator().manual_seed(0))[:size].sort().values.to(x.device)
    shape = list(x.shape)
    shape[dim] += 19
    return x.new_full(shape, filler).index_copy(dim, places, x), places


def strided(x):
    """Returns the same values, laid out so that no dim is contiguous."""
    return torch.stack([x, x], -1)[..., 1]


def check_rows(device, dtype, width, function):
    check_sum(device, dtype, width)
    check_norm(device, dtype, width)
    check_softmax(device, dtype, width)
    check_elementwise(device, dtype, width, function)


def exact_sum(row, divisor):
    """The definition of `row_sum`, in Python's integers."""
    unit = 2.0 ** (math.frexp(max(map(abs, row)))[1] - 41)
    return sum(round(term / unit) for term in row) * unit / divisor


def check_sum(device, dtype, width):
    sizes = 2 ** (normal(4, width, seed=1, dtype=torch.float64) * (2 if dtype == torch.float16 else 12))
    x = (normal(4, width, seed=0, dtype=torch.float64) * sizes).to(dtype)
    x[0, :2] = x[0].abs().max() * torch.tensor([1, -1])  # these cancel, which shows how the rest were rounded
    total = kernels.row_sum(x := x.to(device), width)
    true_means = torch.tensor([[math.fsum(row) / width] for row in x.tolist()], dtype=torch.float64)
    assert_accurate(total, true_means, x.cpu())
    if dtype != torch.float64:
        assert_same_bits(total.cpu(), torch.tensor([[exact_sum(row, width)] for row in x.tolist()]).to(dtype))
    for same in (x.flip(-1), strided(x), spread(x, -1, 0)[0]):
        assert_same_bits(kernels.row_sum(same, width), total)
    assert_same_bits(kernels.row_sum(x[2], width), total[2])


def check_norm(device, dtype, width):
    x = (normal(4, 2 * width, seed=0, dtype=dtype) * 3).to(device)[:, :width]
    gain, bias = normal(2, width, seed=1, dtype=dtype).to(device)
    layer_norm = kernels.normalize(x, gain, bias, 1e-5, True, False, False)
    expected = F.layer_norm(x.double(), [width], gain.double(), bias.double()).cpu()
    assert_accurate(layer_norm, expected, expected.abs().clamp(min=1))
    assert_same_bits(kernels.normalize(strided(x[3]), gain, bias, 1e-5, True, False, False), layer_norm[3])

    wide = x.to(torch.promote_types(dtype, torch.float32))
    scaled = wide * kernels.elementwise(kernels.row_sum(wide * wide, width) + 0.1, None, Function.RSQRT, 0.0)
    llama, gemma = (kernels.normalize(x, gain, None, 0.1, False, is_gemma, not is_gemma) for is_gemma in (False, True))
    assert_same_bits(llama, gain * scaled.to(dtype))
    assert_same_bits(gemma, (scaled * (1 + gain.to(wide.dtype))).to(dtype))
    expected = F.rms_norm(x.double(), [width], 1 + gain.double(), 0.1).cpu()
    assert_accurate(gemma, expected, expected.abs().clamp(min=1))


def check_softmax(device, dtype, width):
    x = (normal(3, width, seed=0, dtype=dtype) * 3).to(device)
    for temperature, takes_log, masked in [(0.7, True, -torch.inf), (1.0, False, torch.finfo(dtype).min)]:
        expected = (F.log_softmax if takes_log else F.softmax)(x.cpu().double() / temperature, -1)
        actual = kernels.softmax(x, temperature, takes_log)
        assert_accurate(actual, expected, expected.abs().clamp(min=1))
        padded, places = spread(x[1], 0, masked)
        assert_same_bits(kernels.softmax(padded, temperature, takes_log)[places], actual[1])


def check_elementwise(device, dtype, width, function):
    x, up = (normal(3, 2 * width, seed=0, dtype=dtype) * 2).to(device).chunk(2, -1)
    if function in (Function.LOG, Function.SQRT, Function.RSQRT):
        x.abs_()
    actual, expected = kernels.elementwise(x, None, function, 2.5), PLAIN[function](x.cpu().double())
    assert_accurate(actual, expected, expected.abs().clamp(min=1))
    for view in (lambda x: x[1, 2], lambda x: x[:, 1:], lambda x: x[:, 2:3], lambda x: x.T, lambda x: x[:0]):
        assert_same_bits(kernels.elementwise(view(x), None, function, 2.5), view(actual))
    assert_same_bits(kernels.elementwise(x, up, function, 2.5), actual * up)


def check_over_all_floats(device, function, step=2**17 + 1):
    """Checks every `step`th float32, and the special ones, to an ulp. `RSQRT` rounds twice, and may be 2 off."""
    x = torch.arange(-(2**31), 2**31, step).int().view(torch.float32)
    edges = torch.tensor([0, torch.inf, torch.nan, 1e-45, 1e-38, 1, 1 + 2**-23, 1 - 2**-24, 20, 88.72, 88.73, 103.9])
    x = torch.cat([x, edges, -edges, torch.linspace(-25, 25, 1001)])
    actual, expected = kernels.elementwise(x.to(device), None, function, 0.0).cpu(), PLAIN[function](x.double())
    nearest = expected.float()
    is_special = ~nearest.isfinite() | (x == 0)
    if function == Function.GELU:  # torch's own kernels disagree at the infinities
        is_special &= ~x.isinf()
    assert_same_bits(actual[is_special], nearest[is_special])
    ulp = 2.0 ** (torch.frexp(expected).exponent - 24).clamp(min=-149).double()
    assert ((actual - expected).abs() / ulp)[nearest.isfinite()].max() <= (2 if function == Function.RSQRT else 1)
    if function in (Function.SQRT, Function.RSQRT):
        root = x.double().sqrt().float()
        assert_same_bits(actual, root if function == Function.SQRT else 1 / root)


def check_values_that_are_not_finite(device):
    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[1, -inf, 2], [1, nan, 2], [1, inf, 2], [0, 0, 0], [inf, 1, -inf], [-inf] * 3])
    torch.testing.assert_close(kernels.softmax(x.to(device), 1.0, True).cpu(), x.log_softmax(-1), equal_nan=True)
    normalized = kernels.normalize(x.to(device), None, None, 1e-6, False, False, False)
    torch.testing.assert_close(normalized.cpu(), x * (x.square().mean(-1, True) + 1e-6).rsqrt(), equal_nan=True)
    extremes = torch.tensor([[3e38, 3e38, -3e38], [3e38, 3e38, -inf], [3e38, 3e38, 0], [1e-45, 3e-45, 0], [-0.0] * 3])
    for rows in (x, extremes, x[:, :0], x[:0]):
        assert_same_bits(kernels.row_sum(rows.to(device), 1).cpu(), rows.double().sum(-1, keepdim=True).float())
    assert kernels.row_sum(x[:, :0].to(device), 0).isnan().all()
    assert_equal(kernels.matmul(x[None].to(device), x.T[None].to(device), False).cpu(), (x @ x.T)[None])


def check_a_long_row(device):
    """Threads share it out, and its units are too many for one int64."""
    x = torch.full((5 << 20,), 2 - 2**-23, device=device)
    assert_equal(kernels.row_sum(x, len(x)), x[:1])
    x = normal(70_001, seed=0, dtype=torch.float32).to(device)
    with threads(3):
        whole = kernels.elementwise(x, x, Function.TANH, 0.0)
    assert_same_bits(torch.cat([kernels.elementwise(part, part, Function.TANH, 0.0) for part in x.split(7000)]), whole)


def chain_of_fmas(a, b):
    total = torch.zeros(*a.shape[:2], b.shape[2])
    for k in range(a.shape[2]):
        total = (a[:, :, k, None].double() * b[:, None, k].double() + total).float()
    return total.to(a.dtype)


def check_matmul(device, dtype, batch, rows, depth, columns, is_layer, adds_by_fmas=True):
    a, b = normal(batch, rows, depth, seed=0, dtype=dtype), normal(batch, depth, columns, seed=1, dtype=dtype)
    expected, scale = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    a, b = a.to(device), b.to(device)
    out, weight = kernels.matmul(a, b, is_layer), b.mT.contiguous().mT
    assert_accurate(out, expected, scale)
    if adds_by_fmas and not (is_layer and dtype.itemsize == 2):
        assert_same_bits(out.cpu(), chain_of_fmas(a.cpu(), b.cpu()))
    with threads(3):
        for left, right in [(a, weight), (a.mT.contiguous().mT, strided(b)), (strided(a), b)]:
            assert_same_bits(kernels.matmul(left, right, is_layer), out)
    assert_same_bits(kernels.matmul(a[-1:, -1:], weight[-1:], is_layer), out[-1:, -1:])
    assert_same_bits(kernels.matmul(a, b[..., -1:], is_layer), out[..., -1:])
    assert_same_bits(kernels.matmul(a, weight[-1].expand_as(b), is_layer)[-1], out[-1])
    if not is_layer:
        assert_same_bits(kernels.matmul(spread(a, 2, 0)[0], spread(b, 1, -3)[0], False), out)


def check_matmul_edges(device):
    for batch, rows, depth, columns in itertools.product([0, 2], repeat=4):
        a, b = torch.ones(batch, rows, depth, device=device), torch.ones(batch, depth, columns, device=device)
        assert_same_bits(kernels.matmul(a, b, False), a @ b)
    a, b = torch.tensor([[[1e-30, 0]]], device=device), torch.tensor([[[-1e-30], [1]]], device=device)
    assert_same_bits(kernels.matmul(a[..., :1], b[:, :1], False), kernels.matmul(a, b, False))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.matmul(a, a, False)
    with pytest.raises(RuntimeError, match="same dtype"):
        kernels.matmul(a, b.half(), False)
    with pytest.raises(TypeError, match="take floats"):
        kernels.matmul(a.long(), b.long(), False)


def plain_attention(query, key, value, bias, sinks, cap):
    query, key, value, bias = (x.cpu().double() for x in (query, key, value, bias))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * 0.3
    shares = ((torch.tanh(scores / cap) * cap if cap else scores) + bias).exp()
    total = shares.sum(-1, keepdim=True) + (0 if sinks is None else sinks.cpu().double().exp().view(-1, 1, 1))
    return (shares / total).nan_to_num(0) @ value


def check_dense_attention(device, dtype, kv_heads, group, queries, keys, cap, has_sinks, is_causal):
    heads = kv_heads * group
    query = normal(2, queries, heads, 8, seed=0, dtype=dtype).to(device).transpose(1, 2)
    key, value = (normal(2, kv_heads, keys, size, seed=size, dtype=dtype).to(device) for size in (8, 5))
    sinks = normal(heads, seed=1, dtype=dtype).to(device) if has_sinks else None
    seen = normal(2, 1, queries, keys, seed=2, dtype=dtype).to(device) > -0.5
    seen[0, 0, -1] = False
    allowed = torch.ones_like(seen[0, 0]).tril(0 if is_causal else keys)
    bias = normal(heads, queries, keys, seed=3, dtype=dtype).to(device).masked_fill(~seen, -torch.inf)

    def attend(mask, is_causal=is_causal, key=key, value=value):
        return kernels.attend_dense(query, key, value, mask, sinks, 0.3, cap, is_causal)

    biased = attend(bias)
    expected = plain_attention(query, key, value, bias.masked_fill(~allowed, -torch.inf), sinks, cap)
    assert_accurate(biased, expected, expected.abs().clamp(min=1))
    assert not biased[0, :, -1].any()
    assert_same_bits(attend(None), attend(allowed, False))
    masked = attend(seen)
    for hidden in (-torch.inf, torch.finfo(dtype).min):
        assert_same_bits(attend(torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, hidden)), masked)
    padded = [spread(x, 2, torch.nan)[0] for x in (key, value)]
    assert_same_bits(attend(spread(seen & allowed, 3, False)[0], False, *padded), masked)
    with mock.patch.multiple(dense_attention, _CPU_SCORES=1, _GPU_SCORES=1, _FEWEST_QUERIES=7):
        assert_same_bits(attend(bias), biased)
    # One sequence's last query and last head, as another rank would decode it.
    last, mask = (slice(1, 2), slice(-1, None), slice(-1, None)), bias.masked_fill(~allowed, -torch.inf)
    operands = query[last], key[last[:2]], value[last[:2]], mask[last], sinks[-1:] if has_sinks else None
    assert_same_bits(kernels.attend_dense(*operands, 0.3, cap, False), biased[last])
