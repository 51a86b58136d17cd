import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle
from support.helpers import (
    ALL_PRESETS,
    CONFIGS,
    GRAD_MODES,
    assert_close,
    assert_equal,
    configs,
    dtypes,
    quantized,
    varied,
)
from support.selection import quick_and_slow

from tpquant import Int8Config, QuantizedTensor
from tpquant.formats.configs import resolve

weight_only = st.sampled_from([config for config in CONFIGS if resolve(config).activations is None])
# Each takes a weight [n, k], and a function that makes plain operands.
MATMULS = {
    "mm": lambda w, make, n, k: make(3, k).mm(w.t()),
    "mm untransposed": lambda w, make, n, k: make(3, n).mm(w),
    "mm on the left": lambda w, make, n, k: w.mm(make(k, 3)),
    "mm on the left, transposed": lambda w, make, n, k: w.t().mm(make(n, 3)),
    "addmm": lambda w, make, n, k: torch.addmm(make(n), make(3, k), w.t()),
    "addmm scaled": lambda w, make, n, k: torch.addmm(make(3, 1), make(3, k), w.t(), beta=0.5, alpha=-2),
    "addmm ignoring NaN": lambda w, make, n, k: torch.addmm(make(3) * torch.nan, w, make(k, 3), beta=0),
    "addmm on the left": lambda w, make, n, k: torch.addmm(make(3), w, make(k, 3)),
    "matmul": lambda w, make, n, k: make(2, 3, k) @ w.t(),
    "matmul strided": lambda w, make, n, k: make(3, 2, k).transpose(0, 1) @ w.t(),
    "matmul on the left": lambda w, make, n, k: w @ make(2, k, 3),
    "matmul vector": lambda w, make, n, k: w @ make(k),
    "dot": lambda w, make, n, k: make(k) @ w[0],
    "linear": lambda w, make, n, k: F.linear(make(2, 3, k), w, make(n)),
    "linear vector": lambda w, make, n, k: F.linear(make(k), weight=w),
    "linear of the weight": lambda w, make, n, k: F.linear(w, make(3, k), make(3)),
}


@pytest.mark.parametrize("name", MATMULS)
@settings(max_examples=25)
@given(
    config=weight_only,
    dtype=dtypes,
    mode=st.sampled_from(GRAD_MODES),
    n=st.integers(1, 20),
    k=st.integers(1, 70),
)
def test_matmuls_match_float64(name, config, dtype, mode, n, k):
    weight = quantized(n + 1, k + 3, config=config, dtype=dtype)[1:, 3:]
    with mode():
        actual = MATMULS[name](weight, lambda *shape: varied(*shape, seed=1, dtype=dtype), n, k)
    exact = weight.float().dequantize().double()
    assert actual.dtype == dtype
    expected = MATMULS[name](exact, lambda *shape: varied(*shape, seed=1, dtype=dtype).double(), n, k)
    terms = MATMULS[name](exact.abs(), lambda *shape: varied(*shape, seed=1, dtype=dtype).double().abs(), n, k)
    assert_close(actual, expected, scale=terms.abs().maximum(expected.abs()))


@pytest.mark.parametrize(
    "config", quick_and_slow([*ALL_PRESETS, Int8Config("tensor"), Int8Config(32, torch.int8)], CONFIGS), ids=str
)
def test_a_layer_matches_the_oracle(config):
    floats, x, bias = varied(140, 300), varied(5, 300, seed=1), varied(140, seed=2) / 100
    weight = QuantizedTensor.from_float(floats, config)
    assert_equal(weight.dequantize(), oracle.weight(floats, config).float())
    for tokens in (x, x[:1]):
        assert_close(F.linear(tokens, weight, bias), oracle.linear(tokens, floats, bias, config), 2e-6)
    assert_equal(x @ weight.t(), F.linear(x, weight))


@given(config=configs)
@settings(max_examples=20)
def test_stacked_experts(config):
    floats, x = varied(3, 10, 40), varied(3, 5, 40, seed=1)
    stack = QuantizedTensor.from_float(floats, config)
    expected = torch.stack([F.linear(x[e], QuantizedTensor.from_float(floats[e], config)) for e in range(3)])
    assert_equal(torch.bmm(x, stack.transpose(1, 2)), expected)
    assert_equal(F.linear(x[1], stack[1]), expected[1])
    assert_equal(torch.bmm(x[[2, 0]], stack[torch.tensor([-1, 0])].mT), expected[[2, 0]])
    ends = torch.tensor([5, 5, 10], dtype=torch.int32)
    assert_equal(torch._grouped_mm(x[[0, 2]].flatten(0, 1), stack.mT, ends), expected[[0, 2]].flatten(0, 1))


@given(config=configs, dtype=dtypes)
@settings(max_examples=30)
def test_embedding_rows(config, dtype):
    table, ids = quantized(150, 40, config=config, dtype=dtype)[5:, 3:], torch.tensor([[0, 144], [7, 130]])
    assert_equal(F.embedding(ids, table), table.dequantize()[ids])


@pytest.mark.parametrize("preset", ALL_PRESETS)
@pytest.mark.parametrize("linear_fn", [F.linear, lambda x, w, b: x @ w.t() + b])
def test_gradients_reach_the_input_and_the_bias(preset, linear_fn):
    weight, grad = quantized(20, 150, config=preset), varied(2, 3, 20, seed=2)
    x, bias = varied(2, 3, 150, seed=1).requires_grad_(), varied(20).requires_grad_()
    linear_fn(x, weight, bias).backward(grad)
    assert_close(x.grad, grad.double() @ weight.dequantize().double())
    assert_close(bias.grad, grad.sum((0, 1)))


def test_autocast_sets_the_dtype():
    weight, x = quantized(4, 8), varied(2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = F.linear(x, weight, torch.ones(4))
    assert out.dtype == torch.bfloat16
    assert_close(out, x @ weight.dequantize().T + 1)


def test_bad_operands_are_named():
    weight = quantized(4, 8)
    with pytest.raises(RuntimeError, match=r"\[2, 7\].*\[4, 8\]"):
        F.linear(torch.ones(2, 7), weight)
    with pytest.raises(RuntimeError, match=r"bfloat16.*float32"):
        F.linear(torch.ones(2, 8, dtype=torch.bfloat16), weight)
    with pytest.raises(NotImplementedError, match="two quantized"):
        weight @ weight.t()


def test_matmuls_into_a_tensor_that_exists():
    weight, x, start = quantized(12, 64, config="int4"), varied(5, 12, seed=1), varied(5, 64, seed=2)
    product, buffer = x.double() @ weight.dequantize().double(), torch.zeros(5, 80)
    torch.mm(x, weight, out=buffer[:, :64])
    assert_close(buffer, F.pad(product, (0, 16)))
    assert_close(torch.mm(x, weight, out=torch.empty(0)), product)
    assert_close(start.clone().addmm_(x, weight, beta=2, alpha=3), 2 * start + 3 * product)
    total, half = start.clone(), x.bfloat16()
    torch.addmm(total, half, weight.bfloat16(), out_dtype=torch.float32, out=total)
    assert_close(total, start + half.double() @ weight.dequantize().double())
    for out, message in [(buffer, "has the shape"), (start.double(), "has the dtype")]:
        with pytest.raises(RuntimeError, match=message):
            torch.mm(x, weight, out=out)
