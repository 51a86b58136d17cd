"""Checks of the invariant kernels against plain torch in float64, for whichever backend serves a device."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from support.helpers import assert_close, assert_equal, dtypes
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import PAGE, Function

PLAIN = {
    Function.SILU: F.silu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Function.GELU: F.gelu,
    Function.SOFT_CAP: lambda x: torch.tanh(x / 2.5) * 2.5,
    Function.COS: torch.cos,
    Function.SIN: torch.sin,
}
row_problems = st.tuples(dtypes, st.integers(3, 70) | st.sampled_from([960, 1031]), st.sampled_from(Function))
attention_problems = st.fixed_dictionaries(
    {
        "dtype": dtypes,
        "kv_heads": st.integers(1, 2),
        "group": st.sampled_from([1, 3, 7]),
        "sizes": st.sampled_from([(64, 64), (5, 5), (24, 40), (80, 80)]),
        "length": st.integers(1, 40) | st.just(70),
        "window": st.sampled_from([100, 1, 19]),
        "cap": st.sampled_from([0.0, 1.5]),
        "has_sinks": st.booleans(),
    }
)


def normal(*shape, seed, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def check_rows(device, dtype, width, function):
    x, up = (normal(5, 2 * width, seed=0, dtype=dtype) * 3).chunk(2, -1)
    gain, bias, router = (normal(*shape, width, seed=1 + len(shape), dtype=dtype) for shape in ([], [1], [6]))
    bias, wide, shape = bias[0], x.double(), [width]
    cases = [
        (kernels.normalize, (gain, bias, 1e-5, True, False), F.layer_norm(wide, shape, gain.double(), bias.double())),
        (kernels.normalize, (gain, None, 0.1, False, True), F.rms_norm(wide, shape, 1 + gain.double(), 0.1)),
        (kernels.elementwise, (None, function, 2.5), PLAIN[function](wide)),
        (kernels.softmax, (0.7, True), (wide / 0.7).log_softmax(-1)),
        (kernels.softmax, (1.0, False), wide.softmax(-1)),
        (kernels.ordered_matmul, (router,), wide @ router.double().T),
    ]
    for kernel, options, expected in cases:
        options = [option.to(device) if isinstance(option, torch.Tensor) else option for option in options]
        actual = kernel(x.to(device), *options)
        assert_close(actual.cpu(), expected, scale=expected.abs().clamp(min=1))
        assert_equal(kernel(x[3].to(device), *options), actual[3])
    gated = kernels.elementwise(x.to(device), up.to(device), function, 2.5)
    assert_close(gated.cpu(), PLAIN[function](wide) * up.double(), scale=up.double() * wide.abs().clamp(min=1))
    assert_equal(kernels.elementwise(x[:, 1:].to(device), up[:, 1:].to(device), function, 2.5), gated[:, 1:])


def check_values_that_are_not_finite(device):
    x = torch.tensor([[1, -torch.inf, 2], [1, torch.nan, 2], [1, torch.inf, 2], [0, 0, 0]])
    torch.testing.assert_close(kernels.softmax(x.to(device), 1.0, True).cpu(), x.log_softmax(-1), equal_nan=True)
    normalized = kernels.normalize(x.to(device), None, None, 1e-6, False, False)
    assert normalized.isfinite().all(-1).tolist() == [False, False, False, True]


def check_attention(device, dtype, kv_heads, group, sizes, length, window, cap, has_sinks):
    query = normal(length, kv_heads * group, sizes[0], seed=0, dtype=dtype)
    key, value = (normal(length, kv_heads, size, seed=seed, dtype=dtype) for seed, size in enumerate(sizes, 1))
    sinks = normal(kv_heads * group, seed=3, dtype=dtype) if has_sinks else None
    at = torch.arange(length)
    seen = (at[:, None] >= at) & (at[:, None] - at < window)

    scores = torch.einsum("qhd,khd->hqk", query.double(), key.double().repeat_interleave(group, 1)) * 0.3
    scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~seen, -torch.inf).exp()
    weights = scores / (scores.sum(-1, keepdim=True) + (sinks.double().exp().view(-1, 1, 1) if has_sinks else 0))
    expected = torch.einsum("hqk,khd->qhd", weights, value.double().repeat_interleave(group, 1))

    query, key, value, at, seen = (x.to(device) for x in (query, key, value, at, seen))
    sinks, table = sinks.to(device) if has_sinks else None, torch.tensor([[0] * 5, [4, 1, 5, 2, 3]], device=device)
    cache = [pages.fill_(torch.nan) for pages in kernels.new_cache(key, value, 6)]
    kernels.store(*cache, key, value, table[1, at // PAGE] * PAGE + at % PAGE)
    spans = torch.stack([torch.ones_like(at), (at + 1 - window).clamp(min=0), at + 1], -1)
    together = kernels.attend(query, *cache, table, spans, sinks, 0.3, cap)
    assert_close(together.cpu(), expected, scale=expected.abs().clamp(min=1))

    token = slice(length * 2 // 3, length * 2 // 3 + 1)
    assert_equal(kernels.attend(query[token], *cache, table, spans[token], sinks, 0.3, cap), together[token])
    # The last head alone, as another rank would hold it, after three tokens of padding.
    padded = (F.pad(x[:, -1:].transpose(0, 1), (0, 0, 3, 0), value=torch.nan)[None] for x in (query, key, value))
    last_sink = sinks[-1:] if has_sinks else None
    alone = kernels.attend_masked(*padded, F.pad(seen, (3, 0, 3, 0))[None], last_sink, 0.3, cap)
    assert_equal(alone[0, 3:], together[:, -1:])
