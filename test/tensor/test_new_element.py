"""One more row in the table of elements is all that a new 8-bit type takes, until it needs to be fast."""

import pytest
import torch
from support import oracle
from support.helpers import assert_close, assert_equal, linear_layer, varied
from support.ranks import on_ranks

from tpquant import Float8Config, QuantizedTensor, full_state_dict, parallelize, quantize_
from tpquant.formats import casts, elements
from tpquant.kernels import cpu
from tpquant.tensor.quantized import as_weight

FNUZ = elements.Element(torch.float8_e4m3fnuz, 240.0, mantissa_bits=3, min_exponent=-7, max_exponent=7)


@on_ranks(3)
def test_a_new_element_is_cut_sharded_and_multiplied(mesh):
    elements.ELEMENTS.append(FNUZ)
    try:
        config, layer, x = Float8Config(16, FNUZ.dtype, FNUZ.dtype), linear_layer(70, 12), varied(3, 70)
        values, expected = oracle.weight(layer.weight, config).float(), oracle.linear(x, *layer.parameters(), config)
        weight = QuantizedTensor.from_float(layer.weight, config)
        assert_equal(
            torch.cat([weight[:, 3:20], weight[:, 41:]], 1).t().dequantize(),
            values[:, [*range(3, 20), *range(41, 70)]].T,
        )
        quantize_(parallelize(layer, mesh, {"": "rowwise_rep"}), config)
        assert_close(layer(x), expected)
        assert_equal(full_state_dict(layer)["weight"].dequantize(), values)
    finally:
        elements.ELEMENTS.remove(FNUZ)


def test_an_unknown_element_is_an_error():
    with pytest.raises(ValueError, match="dtype must be one of"):
        Float8Config(dtype=FNUZ.dtype)
    with pytest.raises(ValueError, match=r"no codes of torch\.float8_e4m3fnuz"):
        casts.round_to(torch.ones(3), FNUZ.dtype)
    for preset in ("int8", "int8-exact"):
        weight = as_weight(QuantizedTensor.from_float(varied(4, 8), preset))
        with pytest.raises(NotImplementedError, match="cannot read codes"):
            cpu.linear(varied(2, 8), weight._replace(codes=weight.codes.view(torch.float8_e8m0fnu)), None)


@pytest.mark.parametrize(
    "element",
    [element for element in elements.ELEMENTS if not element.is_packed],
    ids=lambda element: str(element.dtype),
)
def test_the_table_agrees_with_torch(element):
    if element.is_integer:
        assert element.largest == torch.iinfo(element.dtype).max
        return
    facts, codes = torch.finfo(element.dtype), torch.arange(128, dtype=torch.uint8)
    assert (element.largest, 2.0**-element.mantissa_bits) == (facts.max, facts.eps)
    assert 2.0**element.min_exponent == facts.smallest_normal and 1 <= facts.max / 2**element.max_exponent < 2
    assert_equal(codes.view(element.dtype).float().isfinite(), codes < element.first_special)
