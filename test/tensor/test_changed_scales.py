"""However scales are changed, a layer agrees with `dequantize()` or raises."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import INT4_IN_UNITS, assert_close, assert_equal, linear_layer, quantized, varied

from tpquant import Int8Config, QuantizedTensor, quantize_

EXACT_GROUPS = pytest.mark.parametrize("config", [INT4_IN_UNITS, Int8Config(32, torch.int16)], ids=str)
X = varied(3, 64)


@EXACT_GROUPS
@pytest.mark.parametrize("factor", [2.0**10, 2.0**-20])
def test_scales_that_exact_sums_cannot_count_are_refused(config, factor):
    weight = quantized(8, 64, config=config)
    before = F.linear(X, weight)
    for change in (weight.mul_, lambda by: weight.div_(1 / by), lambda by: setattr(weight, "scale", weight.scale * by)):
        with pytest.raises(ValueError, match="too large or too fine for exact sums"):
            change(factor)
        assert_equal(F.linear(X, weight), before)


@EXACT_GROUPS
def test_a_write_in_place_is_found_by_the_next_call(config):
    layer = quantize_(linear_layer(64, 8, bias=False), config)
    compiled, before = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer(X)
    assert_equal(compiled(X), before)
    layer.weight.scale.mul_(2**10)
    for call in (layer, compiled, lambda x: x @ layer.weight.t(), lambda x: layer(x.clone().requires_grad_())):
        with pytest.raises(ValueError, match="too large or too fine for exact sums"):
            call(X)
    with pytest.raises(RuntimeError, match="too large or too fine for exact sums"):
        quantize_(linear_layer(64, 8, bias=False), config).load_state_dict(layer.state_dict())
    layer.weight.scale.div_(2**10)
    assert_equal(layer(X), before)
    layer.weight.scale.data = layer.weight.scale * 2**-20
    with pytest.raises(ValueError, match="too large or too fine for exact sums"):
        layer(X)


@pytest.mark.parametrize(
    "config", ["int4-exact", INT4_IN_UNITS, Int8Config(32, torch.int16), "int8-exact", "mxfp8", "nvfp4"], ids=str
)
@pytest.mark.parametrize("factor", [8, 1 / 8])
def test_a_moderate_factor_works(config, factor):
    weight = quantized(8, 64, config=config)
    values, before = weight.dequantize(), F.linear(X, weight)
    assert_equal(weight.mul_(factor).dequantize(), values * factor)
    assert_close(F.linear(X, weight), before * factor, 1e-3)


@pytest.mark.parametrize(("config", "factor"), [("mxfp4", 2.0**-140), ("int8", 2.0**140), ("nvfp4", 2.0**-140)])
def test_a_factor_that_the_scales_dtype_cannot_hold(config, factor):
    weight = quantized(8, 64, config=config)
    values = weight.dequantize()
    with pytest.raises(ValueError, match="cannot hold"):
        weight.mul_(factor)
    assert_equal(weight.dequantize(), values)


@pytest.mark.parametrize("config", [Int8Config("tensor"), "fp8-block", "nvfp4"], ids=str)
def test_dead_rows_are_no_reason_to_refuse(config):
    weight = torch.randn(32, 64)
    weight[:8], weight[8] = 1e-20, 1e-9
    assert_equal(QuantizedTensor.from_float(weight, config).dequantize().any(1), torch.arange(32) > 8)
