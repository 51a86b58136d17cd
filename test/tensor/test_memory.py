"""No operand whose values are not at its address reaches a kernel."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_equal, quantized, varied
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from tpquant import QuantizedTensor

STAND_INS = {
    "zeros": lambda x: (torch._efficientzerotensor(x.shape), torch.zeros_like(x)),
    "negative": lambda x: (torch._neg_view(x), -x),
    "conjugate": lambda x: (torch.complex(x, x).conj().imag, -x),
    "sparse": lambda x: (x.to_sparse(), x),
}


def freed(x, kept_bytes=0):
    """A view that starts inside its storage, so that its address is not 0."""
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(kept_bytes)
    return view


@pytest.fixture(params=["int8", "int4-exact"])
def operands(request):
    return varied(3, 64), quantized(8, 64, config=request.param), varied(8, seed=1)


@pytest.mark.parametrize("kind", STAND_INS)
def test_an_input_or_bias_that_stands_for_other_values(operands, kind):
    x, weight, bias = operands
    (odd_x, plain_x), (odd_bias, plain_bias) = STAND_INS[kind](x), STAND_INS[kind](bias)
    assert_equal(F.linear(odd_x, weight, bias), F.linear(plain_x, weight, bias))
    assert_equal(F.linear(x, weight, odd_bias), F.linear(x, weight, plain_bias))


def test_wrappers_are_unwrapped(operands):
    x, weight, bias = operands
    expected = F.linear(x, weight, bias)
    assert_equal(F.linear(TwoTensor(x, x), weight, bias).a, expected)
    assert_equal(F.linear(x, weight, TwoTensor(bias, bias)).a, expected)
    assert_equal(torch._from_functional_tensor(F.linear(torch._to_functional_tensor(x), weight, bias)), expected)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert F.linear(mode.from_tensor(x), weight, bias).shape == expected.shape


@pytest.mark.parametrize("kept_bytes", [0, 16])
def test_freed_storage_is_refused(operands, kept_bytes):
    x, weight, bias = operands
    for given_x, given_bias in [(freed(x, kept_bytes), bias), (x, freed(bias, kept_bytes))]:
        with pytest.raises(RuntimeError, match="no values in memory"):
            F.linear(given_x, weight, given_bias)
    F.linear(x, weight)  # which prepares a call
    weight.qdata.untyped_storage().resize_(kept_bytes)
    with pytest.raises(RuntimeError, match="no values in memory"):
        F.linear(x, weight)


def test_a_weight_whose_scales_stand_for_other_values(operands):
    x, weight, _ = operands
    expected, part = F.linear(x, weight), "extra" if weight.format.is_nested else "scale"
    setattr(weight, part, torch._neg_view(getattr(weight, part)))
    assert_equal(F.linear(x, weight), -expected)
    setattr(weight, part, torch._efficientzerotensor(getattr(weight, part).shape))
    assert not F.linear(x, weight).any()


@pytest.mark.parametrize("kind", ["zeros", "negative"])
def test_quantizing_floats_that_stand_for_other_values(kind):
    odd, plain = (QuantizedTensor.from_float(floats, "int4") for floats in STAND_INS[kind](varied(8, 64)))
    assert_equal(odd.dequantize(), plain.dequantize())
