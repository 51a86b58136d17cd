"""Inputs and oracles that several test files share."""

import copy

import torch
from hypothesis import strategies as st
from torch import nn

from tpquant import Float8Config, Int4Config, Int8Config, MXConfig, QuantizedTensor, quantize_
from tpquant.formats import casts
from tpquant.formats.configs import PRESETS
from tpquant.formats.format import EXTRAS, OFFSET, ZERO_POINT
from tpquant.nn.modules import slot_named
from tpquant.parallel.state.state_dict import gather
from tpquant.tensor.quantized import as_weight

ALL_PRESETS = list(PRESETS)
EXACT_PRESETS = ["int8-exact", "int8-dynamic", "int4-exact"]
INT4_IN_UNITS = Int4Config(activations=torch.int16)  # exact, with a float scale for each group
GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
# Small blocks, so that small tensors have many.
CONFIGS = [
    *ALL_PRESETS,
    Int8Config("tensor"),
    Int8Config("tensor", torch.int16),
    Int8Config(4),
    Int8Config(32, torch.int8),
    Int8Config((3, 5)),
    Float8Config((4, 4), torch.float8_e4m3fn),
    Float8Config("tensor", dtype=torch.float8_e5m2),
    Float8Config(6, torch.float8_e5m2, torch.float8_e5m2),
    MXConfig(scale_rounding="floor"),
    MXConfig(activations=None, dtype=torch.float8_e5m2),
    Int8Config(16, torch.int16),
    Int4Config(5),
    Int4Config(48, symmetric=True, activations=torch.int8),
    Int4Config("row", activations=torch.int16),
    INT4_IN_UNITS,
    Int4Config(5, nested=True),
    Int4Config(64, activations=torch.int8, nested=True),
]
configs = st.sampled_from(CONFIGS)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def varied(*shape, seed=0, dtype=torch.float32):
    """Returns random values whose rows and columns differ widely in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    for dim, size in enumerate(shape):
        factors = 10 ** (-torch.rand(size, generator=generator) * 3 / len(shape))
        values *= factors.view([size if d == dim else 1 for d in range(len(shape))])
    return values.to(dtype)


def quantized(*shape, config="int8", **options):
    return QuantizedTensor.from_float(varied(*shape, **options), config)


def linear_layer(inputs, outputs, bias=True, seed=0):
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight.data = varied(outputs, inputs, seed=seed)
    if bias:
        layer.bias.data = varied(outputs, seed=seed + 1)
    return layer


class MLP(nn.Module):
    def __init__(self, width, hidden, bias=True):
        super().__init__()
        self.up, self.down = linear_layer(width, hidden, bias), linear_layer(hidden, width, bias, seed=2)

    def forward(self, x):
        return self.down(self.up(x).relu())


class GatedMLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.w1, self.w2 = linear_layer(width, hidden), linear_layer(width, hidden, seed=2)
        self.out = linear_layer(hidden, width, seed=4)

    def forward(self, x):
        return self.out(nn.functional.silu(self.w1(x)) * self.w2(x))


def with_reference(model, config):
    """Returns the model, quantized unless `config` is None, and a copy to leave unsharded."""
    if config is not None:
        quantize_(model, config)
    return model, copy.deepcopy(model)


def assert_close(actual, expected, tolerance=None, scale=None):
    """Asserts that each row is within `tolerance` of its largest expected value, so large rows hide no small one.

    Where a short row can cancel to almost nothing, `scale` gives the size of the terms instead.
    """
    assert type(actual) is torch.Tensor, type(actual)
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    if not expected.numel():
        return
    tolerance = tolerance or {torch.bfloat16: 2e-2, torch.float16: 2e-3}.get(actual.dtype, 1e-5)
    scale = (expected if scale is None else scale).detach().double().abs().amax(-1, keepdim=True)
    # Below this, float16 has no more bits to give.
    floor = 2e-7 if actual.dtype == torch.float16 else 1e-9
    error = (actual.detach().double() - expected.detach().double()).abs() / (scale + floor / tolerance)
    assert (error <= tolerance).all(), f"off by {error.max():.3g} of a row, with {tolerance:.3g} allowed"


def size_of_terms(x, weight, bias):
    """Returns how large each output would be if no terms cancelled. `weight` is the kernels' `Weight`."""
    spec, codes = weight.spec, weight.unpacked_codes()
    blocking, kind = [spec[:2], spec[2:4]], EXTRAS[spec.extra]
    sizes = casts.decode(codes, weight.scale, blocking, weight.element, weight.extra, kind).abs()
    if kind in (ZERO_POINT, OFFSET):  # a kernel may apply these to a group's sum
        sizes += casts.decode(codes, weight.scale, blocking, weight.element).abs()
    terms = x.double().nan_to_num(0, 0, 0).abs() @ sizes.double().T
    return terms + (0 if bias is None else bias.float().abs())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_weight(actual, expected):
    """Asserts equal values, and for quantized tensors equal codes, scales and blocks."""
    assert isinstance(actual, QuantizedTensor) == isinstance(expected, QuantizedTensor), (actual, expected)
    if not isinstance(expected, QuantizedTensor):
        return assert_equal(actual, expected)
    assert (repr(actual), actual.format) == (repr(expected), expected.format), (actual, expected)
    assert_equal(actual.codes.values().float(), expected.codes.values().float())
    assert_equal(actual.scale.float(), expected.scale.float())
    if expected.extra is not None:
        assert_equal(actual.scales.spelled_out().extra, expected.scales.spelled_out().extra)


def assert_same_state(actual, expected):
    assert expected and actual.keys() == expected.keys()
    for name in expected:
        assert_same_weight(actual[name], expected[name])


@st.composite
def linear_problems(draw, widest=4200):
    """Draws operands of any shape, cut from a larger weight so that rows are strided and blocks start midway."""
    rows, cols = (
        draw(st.integers(0, 110)),
        draw(st.integers(0, 70) | st.sampled_from([min(widest, n) for n in (256, 1024, 1055, 2100, 4200)])),
    )
    top, left, dtype = draw(st.integers(0, 130)), draw(st.integers(0, 130)), draw(dtypes)
    weight = quantized(top + rows, left + cols + draw(st.integers(0, 3)), config=draw(configs))
    weight = weight[top:, left : left + cols]
    tokens = draw(st.integers(0, 11) | st.sampled_from([16, 37, 47]))
    x = varied(cols, tokens, seed=1, dtype=dtype).t() if draw(st.booleans()) else varied(tokens, cols, dtype=dtype)
    bias = varied(rows, 2, dtype=dtype)[:, 0] if draw(st.booleans()) else None
    return x, as_weight(weight), bias


def assert_close_gradients(model, reference):
    trainable = {name: parameter for name, parameter in reference.named_parameters() if parameter.requires_grad}
    assert trainable
    for name, expected in trainable.items():
        slot = slot_named(model, name)
        is_narrow = expected.shape[-1] <= 4  # such as an adapter's rows, all of whose few entries can cancel
        scale = expected.grad.abs().max().expand(expected.shape) if is_narrow else None
        assert_close(gather(slot.get().grad, slot), expected.grad, 1e-4, scale)
