"""One rank, against torchao's emulated training."""

import copy

import pytest
import torch
from support.helpers import GatedMLP, assert_close, assert_close_gradients, assert_equal, linear_layer, varied
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import config as mx
from torchao.quantization.quantize_.common import KernelPreference
from transformers.pytorch_utils import Conv1D

from tpquant import quantize_, quantize_for_training_
from tpquant.training.recipes import RECIPES


class TorchaoMX(nn.Linear):
    def forward(self, x):
        casts = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
        options = 32, KernelPreference.EMULATED, *casts, mx.ScaleCalculationMode.RCEIL, False
        return mx_mm.apply(x, self.weight, *[torch.float8_e4m3fn] * 3, *options) + self.bias


def torchao_config(name, **changes):
    return Float8LinearConfig(**vars(Float8LinearConfig.from_recipe_name(name)) | {"emulate": True} | changes)


def with_torchao(model, recipe):
    if recipe != "mxfp8":
        return convert_to_float8_training(model, config=torchao_config(recipe))
    for layer in model.children():
        layer.__class__ = TorchaoMX
    return model


def run(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    out.backward(varied(*out.shape, seed=5, dtype=out.dtype))
    return out.detach(), x.grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", RECIPES)
def test_matches_torchao(recipe, dtype):
    floats, x = GatedMLP(64, 96).to(dtype), varied(2, 16, 64, dtype=dtype)
    ours, theirs = quantize_for_training_(copy.deepcopy(floats), recipe), with_torchao(copy.deepcopy(floats), recipe)
    for actual, expected, exact in zip(run(ours, x), run(theirs, x), run(floats, x)):
        assert_close(actual, expected)
        assert (actual - expected).norm() < 0.1 * (exact - expected).norm()  # so the tolerance hides no missing cast
    for actual, expected in zip(ours.parameters(), theirs.parameters()):
        assert_close(actual.grad, expected.grad)


@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
def test_takes_torchaos_config(name):
    named, configured = (quantize_for_training_(GatedMLP(8, 12), recipe) for recipe in (name, torchao_config(name)))
    assert_equal(run(configured, varied(3, 8)), run(named, varied(3, 8)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_zeros_stay_zero_and_divergence_shows(recipe):
    layer = quantize_for_training_(linear_layer(40, 6, bias=False), recipe)
    assert not run(layer, torch.zeros(3, 40))[0].any() and not layer.weight.grad.any()
    assert run(layer, torch.zeros(0, 40))[1].shape == (0, 40)
    for bad in (torch.inf, torch.nan):
        assert not layer(torch.tensor([bad] + [1.0] * 39)).isfinite().any()
        layer(varied(40)).backward(torch.full((6,), bad))
        assert not layer.weight.grad.isfinite().any()
        layer.zero_grad()


@pytest.mark.parametrize("recipe", RECIPES)
def test_autocast_keeps_float32_masters(recipe):
    model = quantize_for_training_(GatedMLP(20, 40), recipe)
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = run(model, varied(5, 20))
    assert out.dtype == torch.bfloat16 and {p.grad.dtype for p in model.parameters()} == {torch.float32}
    assert_close(out, model(varied(5, 20)), 0.1)


def test_conv1d_trains_as_its_transpose():
    conv, layer = Conv1D(6, 40), linear_layer(40, 6)
    conv.load_state_dict({"weight": layer.weight.t(), "bias": layer.bias})
    assert_equal(*(run(quantize_for_training_(module, "mxfp8"), varied(3, 40)) for module in (conv, layer)))
    assert_equal(conv.weight.grad.t(), layer.weight.grad)


def test_parameters_and_copies_are_ordinary_and_the_result_can_be_served():
    model, x = GatedMLP(20, 40), varied(5, 20)
    before = dict(model.named_parameters())
    quantize_for_training_(model, "rowwise", lambda module, fqn: fqn != "out")
    assert all(model.get_parameter(name) is parameter for name, parameter in before.items())
    assert_equal(model.out(varied(40)), GatedMLP(20, 40).out(varied(40)))
    duplicated = copy.deepcopy(model)
    assert_equal(run(duplicated, x), run(model, x))
    assert_close_gradients(duplicated, model)
    assert_equal(quantize_(model)(x), quantize_(GatedMLP(20, 40))(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize(
    ("model", "recipe", "message"),
    [
        (GatedMLP(4, 4), "fp8", "unknown recipe 'fp8'; choose from tensorwise"),
        (GatedMLP(4, 4), None, "or torchao's Float8LinearConfig"),
        (GatedMLP(4, 4), torchao_config("rowwise_with_gw_hp"), "cast_config_input_for_grad_weight"),
        (GatedMLP(4, 4), torchao_config("tensorwise", enable_fsdp_float8_all_gather=True), "enable_fsdp"),
        (nn.ReLU(), "rowwise", "it has no linear layer"),
        (nn.Sequential(nn.Linear(4, 4), quantize_(nn.Linear(4, 4))), "rowwise", "1 is quantized and frozen"),
        (nn.Sequential(nn.Linear(4, 4), Doubled(4, 4)), "rowwise", "1 has a forward of its own"),
    ],
)
def test_mistakes_change_nothing(model, recipe, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        quantize_for_training_(model, recipe)
    assert not any("forward" in vars(module) for module in model.modules())
