import copy
import io
import pickle

import pytest
import torch
from support.helpers import (
    ALL_PRESETS,
    GRAD_MODES,
    MLP,
    assert_close,
    assert_equal,
    assert_same_state,
    assert_same_weight,
    quantized,
    varied,
)
from support.selection import quick_and_slow
from torch import nn

from tpquant import QuantizedTensor, quantize_


@pytest.fixture(params=GRAD_MODES)
def mode(request):
    return request.param


@pytest.fixture(params=["int8-exact", "fp8-block", "mxfp8"])
def preset(request):
    return request.param


def through_torch_save(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
def test_copies_are_equal_and_separate(duplicate, preset, mode):
    weight = nn.Parameter(quantized(140, 200, config=preset)[3:, 40:].detach(), requires_grad=False)
    with mode():
        duplicated = duplicate(weight)
    assert isinstance(duplicated, nn.Parameter)
    assert_same_weight(duplicated, weight)
    assert_equal(duplicated.dequantize(), weight.dequantize())
    assert duplicated.qdata.data_ptr() != weight.qdata.data_ptr()


def test_to_changes_the_dtype_but_not_the_codes(preset, mode):
    model = quantize_(MLP(8, 40), preset)
    codes, x = model.up.weight.qdata.clone(), varied(3, 8)
    expected = model(x)
    with mode():
        model.to("cpu").to(torch.bfloat16)
        assert_close(model(x.bfloat16()), expected, 0.1)
    assert model.up.weight.dtype == model.up.weight.dequantize().dtype == torch.bfloat16
    assert_equal(model.up.weight.qdata.float(), codes.float())
    assert model.up.weight.qdata.dtype == codes.dtype


@pytest.mark.parametrize("made_in", GRAD_MODES)
def test_a_tensor_made_in_one_mode_works_in_another(made_in, mode):
    with made_in():
        weight = quantized(6, 40, config="mxfp8")
    with mode():
        out = varied(2, 30) @ weight[1:5, 10:].t().contiguous()
    assert_equal(out, varied(2, 30) @ quantized(6, 40, config="mxfp8")[1:5, 10:].t().contiguous())


def test_load_state_dict_in_every_direction(preset, mode):
    floats = MLP(8, 40)
    expected = quantize_(copy.deepcopy(floats), preset)
    for source in (floats, expected):
        target = quantize_(nn.ModuleDict({"up": nn.Linear(8, 40), "down": nn.Linear(40, 8)}), preset)
        with mode():
            target.load_state_dict(through_torch_save(source.state_dict()))
        assert_same_state(target.state_dict(), expected.state_dict())
    with mode():
        floats.load_state_dict(expected.state_dict())
    assert_equal(floats.up.weight.data, expected.up.weight.dequantize())


@pytest.mark.parametrize("assign", [True, False])
def test_a_meta_model_is_filled_from_a_state_dict(preset, assign, mode):
    expected = quantize_(MLP(8, 40), preset)
    with mode():
        model = quantize_(MLP(8, 40).to("meta"), preset)
        assert model.up.weight.qdata.is_meta
        assert model(torch.empty(3, 8, device="meta")).shape == (3, 8)
        if not assign:
            model.to_empty(device="cpu")
        model.load_state_dict(expected.state_dict(), assign=assign)
        assert_equal(model(varied(3, 8)), expected(varied(3, 8)))


def test_tied_weights_stay_one_tensor(mode):
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32, bias=False))
    model[1].weight = model[0].weight
    with mode():
        quantize_(model)
        for tied in (model, copy.deepcopy(model).to(torch.bfloat16), pickle.loads(pickle.dumps(model))):
            assert isinstance(tied[0].weight, QuantizedTensor)
            assert tied[0].weight is tied[1].weight
            assert tied(torch.tensor([3])).shape == (1, 32)


def test_assigning_data_replaces_the_codes():
    layer, other = quantize_(nn.Linear(4, 4)), quantized(4, 4, config="fp8")
    layer.weight.data = other
    assert_same_weight(layer.weight, other)
    with pytest.raises(TypeError, match="copy_"):
        layer.weight.data = torch.ones(4, 4)


def test_repr():
    assert repr(quantized(200, 300, config="fp8-block")) == (
        "QuantizedTensor(shape=[200, 300], codes=float8_e4m3fn, block_size=(128, 128), "
        "activations=float8_e4m3fn, dtype=float32)"
    )


@pytest.mark.parametrize("preset", quick_and_slow(["int8-exact"], ALL_PRESETS))
def test_compiled_model_matches_eager_and_can_then_be_cast(preset):
    model, x = quantize_(MLP(40, 70), preset), varied(2, 3, 40)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        assert_equal(compiled(x), model(x))
        model.to(torch.bfloat16)
        assert_equal(compiled(x.bfloat16()), model(x.bfloat16()))


def test_views_and_gradients_compile():
    weight, x = quantized(20, 100, config="mxfp8"), varied(3, 60).requires_grad_()

    def matmuls(x, weight):
        return x @ weight[2:, 40:].t() + nn.functional.linear(x, weight[:18, :60])

    compiled = torch.compile(matmuls, fullgraph=True)(x, weight)
    assert_close(compiled, matmuls(x, weight))
    assert_close(*(torch.autograd.grad(out.sum(), x)[0] for out in (compiled, matmuls(x, weight))))
