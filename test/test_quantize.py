import gc
import weakref

import pytest
import torch
from support.helpers import MLP, assert_close, assert_same_weight, varied
from torch import nn

from tpquant import Float8Config, Int8Config, MXConfig, QuantizedTensor, quantize_


def quantized_names(model):
    return [name for name, value in model.named_parameters() if isinstance(value, QuantizedTensor)]


def test_takes_every_linear_by_default():
    model = nn.Sequential(nn.Embedding(9, 8), MLP(8, 16), nn.LayerNorm(8), nn.Linear(8, 9))
    expected, up = model(torch.arange(9)), model[1].up.weight.detach()
    assert quantize_(model) is model
    assert quantized_names(model) == ["1.up.weight", "1.down.weight", "3.weight"]
    assert type(model[3]) is nn.Linear and not model[3].weight.requires_grad
    assert_same_weight(model[1].up.weight, QuantizedTensor.from_float(up, "int8"))
    assert_close(model(torch.arange(9)), expected, 0.03)


def test_a_filter_chooses_embeddings_and_stacks():
    model = nn.ModuleDict({"table": nn.Embedding(9, 8), "experts": nn.Module(), "head": nn.Linear(8, 9)})
    model.experts.stack = nn.Parameter(varied(2, 4, 8))
    quantize_(model, "fp8", lambda module, fqn: fqn != "head")
    assert quantized_names(model) == ["table.weight", "experts.stack"]


def test_torchs_own_transformer_layer_runs():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), varied(2, 5, 16)
    with torch.no_grad():
        expected = layer(x)
        assert_close(quantize_(layer)(x), expected, 0.03)


def test_float_weights_are_freed_without_a_collection():
    model = MLP(8, 16)
    weights = [weakref.ref(layer.weight) for layer in (model.up, model.down)]
    gc.disable()
    try:
        quantize_(model)
        assert [weight() for weight in weights] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_bad_weights_are_refused_before_anything_changes(bad):
    model = MLP(8, 16)
    model.down.weight.data[3, 3] = bad
    with pytest.raises(ValueError, match=r"down\.weight holds NaN or infinity"):
        quantize_(model)
    assert quantized_names(model) == []
    with pytest.raises(ValueError, match="NaN or infinity"):
        QuantizedTensor.from_float(model.down.weight)


def test_quantizing_twice_never_rounds_again():
    model = quantize_(MLP(8, 16))
    weight = model.up.weight
    assert quantize_(model).up.weight is weight
    for config in ("fp8", Int8Config(4)):
        with pytest.raises(ValueError, match=r"up\.weight is already quantized"):
            quantize_(model, config)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize_(MLP(2, 2), "int3"), "unknown preset 'int3'; choose from int8, "),
        (lambda: quantize_(MLP(2, 2), Int8Config), "config must be a preset name"),
        (lambda: quantize_(nn.ReLU()), "no linear layer"),
        (lambda: quantize_(MLP(2, 2), filter_fn=lambda module, fqn: False), "filter_fn chose no"),
        (lambda: quantize_(torch.ones(2, 2)), "from_float"),
        (lambda: quantize_(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))), "parametrization"),
        (lambda: QuantizedTensor.from_float(torch.ones(2, 2, dtype=torch.int32)), "got torch.int32"),
        (lambda: Int8Config("column"), "granularity must be"),
        (lambda: Int8Config(0), "granularity must be"),
        (lambda: Int8Config(activations=torch.float8_e4m3fn), "activations must be one of"),
        (lambda: Float8Config(dtype=torch.int8), "dtype must be one of"),
        (lambda: MXConfig(scale_rounding="even"), "scale_rounding must be one of"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
