"""Needs an NVIDIA GPU, and is skipped without one. The CPU's results are the oracle."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from support.selection import Needs

if not torch.cuda.device_count():
    Needs.GPU.skip()

import triton
from hypothesis import given, seed, settings
from support import cuda_cases
from support.cuda_cases import FP8_SUMS, check_linear, check_stages, layer
from support.helpers import ALL_PRESETS, INT4_IN_UNITS, GatedMLP, assert_close, assert_equal, quantized, varied
from support.models import TOKENS, tiny

from tpquant import Int4Config, QuantizedTensor, quantize_, quantize_for_training_
from tpquant.engine.graphs import CudaGraphs
from tpquant.kernels import scaled_mm
from tpquant.kernels.cuda import routes
from tpquant.tensor.quantized import as_weight
from tpquant.training.recipes import RECIPES


@pytest.mark.parametrize("part", range(4))  # most examples compile a kernel, so workers share them
def test_any_layer_matches_the_reference(part):
    @seed(part)
    @settings(max_examples=12)
    @given(cuda_cases.layers())
    def check(operands):
        check_linear("cuda", *operands)
        check_stages("cuda", *operands)

    check()


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_each_route_matches_the_reference(preset):
    for tokens in (1, 30, 129, 1101):
        x, weight, bias = layer(preset, tokens, 1024, 1024, bias=preset != "fp8-block")
        check_linear("cuda", x, weight, bias)
    check_stages("cuda", x, weight, bias)
    check_linear("cuda", *layer(preset, 1101, 4096, 512))
    backward = quantized(1024, 1024, config=preset).t()
    check_linear("cuda", x, as_weight(backward), None)


@pytest.mark.parametrize("preset", ["int8", "fp8", "int8-exact"])
def test_every_code_keeps_its_value(preset):
    weight = quantized(256, 16, config=preset)
    weight.qdata.view(torch.uint8).copy_(torch.arange(256).view(-1, 1))
    weight.qdata.view(torch.uint8)[~weight.qdata.float().isfinite()] = 0
    weight.scale.fill_(1)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = torch.eye(1, 16, dtype=dtype, device="cuda")
        out = torch.nn.functional.linear(x, weight.to("cuda", dtype))
        torch.testing.assert_close(out[0].float().cpu(), weight.qdata[:, 0].float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize("preset", ["int4", "mxfp4", "nvfp4"])
def test_every_4_bit_code_keeps_its_value(preset):
    weight = quantized(16, 64, config=preset)
    weight.qdata.copy_(torch.arange(512).view(16, 32))
    for tokens in (8, 64):
        out = torch.nn.functional.linear(
            torch.eye(tokens, 64).to("cuda", torch.bfloat16), weight.to("cuda", torch.bfloat16)
        )
        torch.testing.assert_close(out.float().cpu(), weight.dequantize().T[:tokens], rtol=2**-7, atol=0)


@pytest.mark.parametrize(("start", "stop"), cuda_cases.NESTED_CUTS)
def test_nested_weights_are_int8_ones_at_any_cut(start, stop):
    for tokens in (1, 7, 30, 100, 600):
        cuda_cases.check_nested("cuda", "int4-exact", tokens, start, stop)


def test_nested_experts_with_aligned_rows():
    for tokens in (11, 150):
        cuda_cases.check_experts("cuda", "int4-exact", tokens, contextlib.nullcontext, inputs=544)


@pytest.mark.parametrize("config", [*cuda_cases.MORE_CONFIGS, INT4_IN_UNITS, Int4Config(nested=True)], ids=str)
def test_other_groups(config):
    for tokens in (3, 40):
        check_linear("cuda", *layer(config, tokens, 64, 1280))


@pytest.mark.parametrize("config", cuda_cases.HALVED_CONFIGS, ids=str)
def test_even_and_odd_inputs_in_dots_of_their_own(config):
    cuda_cases.check_halves("cuda", config)


@pytest.mark.parametrize("preset", ["int8", "fp8", "int8-exact", "int4-exact", "fp8-block"])
def test_the_kernels_chosen_for_sm_80(preset):
    routes.route_for.cache_clear()
    with mock.patch.object(scaled_mm, "capability", lambda device: (8, 0)):
        for tokens in (1, 129):
            check_linear("cuda", *layer(preset, tokens, 1024, 1024, bias=True))
    routes.route_for.cache_clear()


@pytest.mark.parametrize("preset", ["int8-exact", "int8-dynamic", "fp8-block", "mxfp8"])
def test_unusual_inputs(preset):
    cuda_cases.check_unusual_inputs("cuda", preset)


@pytest.mark.parametrize("tokens", [2, 9])
def test_sums_past_int32_are_exact(tokens):
    cuda_cases.check_sums_past_int32("cuda", tokens)


@pytest.mark.parametrize("preset", ["int8", "int8-exact", "fp8-block", "int4-exact", "mxfp4"])
def test_experts(preset):
    for tokens in (11, 150):
        cuda_cases.check_experts("cuda", preset, tokens, contextlib.nullcontext)


@pytest.mark.parametrize("preset", ["int8", "int8-exact"])
def test_a_model_with_experts(preset):
    model = quantize_(tiny("mixtral"), preset)
    with torch.no_grad():
        expected = model(TOKENS).logits
        assert_close(model.to("cuda")(TOKENS.cuda()).logits.cpu(), expected, 1e-3)


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_quantizing_gives_the_cpus_weights(preset):
    actual = QuantizedTensor.from_float(varied(200, 300).cuda(), preset)
    assert_equal(actual.dequantize().cpu(), quantized(200, 300, config=preset).dequantize())


def test_a_new_token_count_compiles_nothing():
    weight = quantized(256, 512, config="int8-exact")
    on_gpu, x = weight.to("cuda"), varied(64, 512)
    for tokens in (1, 2, 4, 8, 16, 32, 64):
        torch.nn.functional.linear(x[:tokens].cuda(), on_gpu)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("a kernel was looked up")):
        for tokens in range(1, 64):
            actual = torch.nn.functional.linear(x[:tokens].cuda(), on_gpu)
            assert_equal(actual.cpu(), torch.nn.functional.linear(x[:tokens], weight))


@pytest.mark.parametrize("preset", ["int8", "int8-exact", "fp8-block", "mxfp8"])
def test_a_cuda_graph_captures_a_compiled_model(preset):
    model = quantize_(GatedMLP(256, 392).bfloat16(), preset)
    compiled = torch.compile(copy.deepcopy(model).to("cuda"), fullgraph=True)
    for rows in (1, 300):
        x = varied(rows, 256, dtype=torch.bfloat16)
        with torch.no_grad():
            graphs, static = CudaGraphs(), torch.zeros_like(x, device="cuda")
            graphs.run(rows, functools.partial(compiled, static))
            static.copy_(x)
            assert_close(graphs.run(rows, None).cpu(), model(x), 0.1)


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_matches_the_emulation(recipe):
    linear, results = quantize_for_training_(GatedMLP(40, 100).w1, recipe), []
    for device in ("cpu", "cuda"):
        on_device, x = copy.deepcopy(linear).to(device), varied(2, 7, 40).to(device).requires_grad_()
        (out := on_device(x)).backward(varied(2, 7, 100, seed=1).to(device))
        results.append([value.detach().cpu() for value in (out, x.grad, on_device.weight.grad)])
    for expected, actual in zip(*results):
        assert_close(actual, expected, FP8_SUMS)
