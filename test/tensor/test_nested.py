"""Nested 4-bit weights: int8 weights that are stored smaller."""

import io

import pytest
import torch
import torch.nn.functional as F
from support.helpers import INT4_IN_UNITS, assert_close, assert_equal, assert_same_weight, quantized, varied

from tpquant import Int4Config, QuantizedTensor
from tpquant.tensor.queries import is_exact, stored_bytes

NESTED = "int4-exact"


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("columns", [slice(None), slice(7, 150), slice(64, 128), slice(40, 40)], ids=str)
def test_it_is_an_int8_weight(columns, tokens):
    floats = varied(37, 200)
    nested, wide = (QuantizedTensor.from_float(floats, preset) for preset in (NESTED, "int8-exact"))
    wide.qdata.copy_((nested.dequantize() / wide.scale).round())
    assert_equal(nested.dequantize(), wide.dequantize())
    x, bias = varied(tokens, 200, seed=1)[:, columns], varied(37)
    assert_equal(F.linear(x, nested[:, columns], bias), F.linear(x, wide[:, columns], bias))


def test_its_size_and_its_error():
    floats = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    weight = QuantizedTensor.from_float(floats, Int4Config(granularity=32, nested=True, activations=torch.int16))
    assert_same_weight(weight, QuantizedTensor.from_float(floats, NESTED))
    assert 8 * stored_bytes(weight) / weight.numel() < 4.51
    assert (weight.dequantize() - floats).norm() < 0.08 * floats.norm()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_weight_may_have_any_size(size):
    floats, x = varied(8, 64), varied(3, 64, seed=1)
    floats[2], floats[3, :32] = 0, 0
    weight = QuantizedTensor.from_float(floats * size, NESTED)
    assert not weight.dequantize()[2].any() and not weight.dequantize()[3, :32].any()
    assert_close(F.linear(x, weight) / size, x @ (weight.dequantize() / size).T, 1e-3)


def test_whole_rows_take_floats_and_whole_groups_do_not():
    weight, floats = quantized(8, 64, config=NESTED), varied(8, 64, seed=1)
    weight[2:5].copy_(floats[2:5])
    assert_same_weight(weight[2:5], QuantizedTensor.from_float(floats, NESTED)[2:5])
    before = weight.dequantize()
    for part in (weight[:, :32], weight[:, :32].clone(), weight.view(8, 2, 32)):
        with pytest.raises(ValueError, match="cannot copy"):
            part.copy_(floats.flatten()[: part.numel()].view(part.shape))
    with pytest.raises(ValueError, match="shares scales"):
        weight[:, :32].copy_(quantized(8, 32, config=NESTED, seed=2))
    assert_equal(weight.dequantize(), before)


def test_rows_that_are_joined_from_two_weights_sum_in_floats():
    first, second, x = quantized(8, 64, config=NESTED), quantized(8, 40, config=NESTED, seed=1), varied(3, 104)
    joined = torch.cat([first, second], 1)
    assert_close(F.linear(x, joined), x @ torch.cat([first.dequantize(), second.dequantize()], 1).T)
    assert not is_exact(joined) and is_exact(torch.cat([first[:, 20:], first[:, :20]], 1))


def test_steps_and_bases_that_leave_int8_are_refused():
    weight, x = quantized(8, 64, config=NESTED), varied(3, 64)
    with pytest.raises(ValueError, match="no int8 holds"):
        weight.scale = weight.scale | 32
    F.linear(x, weight)
    weight.scale.bitwise_or_(32)
    with pytest.raises(ValueError, match="no int8 holds"):
        F.linear(x, weight)
    torch.save(weight, file := io.BytesIO())
    with pytest.raises(ValueError, match="no int8 holds"):
        torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("options", [{"symmetric": True}, {"granularity": "row"}, {"nested": "yes"}], ids=str)
def test_a_config_that_cannot_be_nested(options):
    with pytest.raises(ValueError, match="nested"):
        Int4Config(**{"nested": True, **options})


def test_the_earlier_format_is_not_rounded_again():
    with pytest.raises(ValueError, match=r"quantize the model with Int4Config\(activations=torch.int16\)"):
        quantized(8, 64, config=NESTED).copy_(quantized(8, 64, config=INT4_IN_UNITS))
