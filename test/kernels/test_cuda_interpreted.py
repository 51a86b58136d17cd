"""The GPU's arithmetic, in Triton's interpreter."""

import contextlib
import json
import os
import sys
from unittest import mock

import pytest
import torch
import transformers
from support.selection import Needs, quick_and_slow

if sys.platform != "linux":
    Needs.TRITON.skip()

from hypothesis import given, settings
from hypothesis import strategies as st
from support import cuda_cases, grpo
from support.cuda_cases import ALL_CONFIGS, check_linear, check_stages, layer
from support.helpers import ALL_PRESETS, INT4_IN_UNITS, GatedMLP, assert_equal, quantized, varied
from support.hosts import run_python
from support.interpreter import interpreted_gpu
from support.models import tiny

from tpquant import Int4Config, Int8Config, invariant_, quantize_
from tpquant.invariant.fusion import fuse_
from tpquant.kernels import experts, reference
from tpquant.kernels.cuda import attention, backend, invariant, routes
from tpquant.kernels.cuda.choice import Gemm
from tpquant.kernels.cuda.quantizer import Quantizer
from tpquant.tensor.quantized import as_weight

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason=Needs.NO_GPU.value)
AMPERE, HOPPER = (8, 0), (9, 0)
# Each kind of code and of scale, and blocks that fit no tile.
QUICK_CONFIGS = ["int8", "int8-exact", "fp8-block", "mxfp8", "int4", "int4-exact", "mxfp4", "nvfp4"]
QUICK_CONFIGS += [
    Int8Config((3, 5)),
    Int8Config(320, torch.int8),
    Int4Config(5),
    INT4_IN_UNITS,
    Int4Config(5, nested=True),
]


@contextlib.contextmanager
def choosing_for_many_tokens():
    """The interpreter is too slow for the real sizes, so choices are made as if for those. Yields a list of them."""
    choose, chosen = routes.choose, []

    def as_if_large(problem, capability):
        chosen.append(choose(problem._replace(tokens=4096, layout=problem.layout._replace(outputs=1024)), capability))
        return chosen[-1]

    with mock.patch.object(routes, "choose", as_if_large):
        yield chosen


@settings(max_examples=settings().max_examples // 5)
@given(cuda_cases.layers(), st.sampled_from([HOPPER, AMPERE]))
def test_any_layer_matches_the_reference(operands, capability):
    with interpreted_gpu(capability):
        check_linear("cpu", *operands)
        check_stages("cpu", *operands)


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("config", quick_and_slow(QUICK_CONFIGS, ALL_CONFIGS), ids=str)
def test_every_format_with_few_tokens_and_many(config, tokens):
    with interpreted_gpu(HOPPER):
        check_linear("cpu", *layer(config, tokens, 16, 96))


@pytest.mark.parametrize("config", cuda_cases.HALVED_CONFIGS, ids=str)
def test_even_and_odd_inputs_in_dots_of_their_own(config):
    with interpreted_gpu(HOPPER):
        cuda_cases.check_halves("cpu", config)


@pytest.mark.parametrize("capability", [AMPERE, HOPPER])
@pytest.mark.parametrize("preset", ["int8-exact", "int8-dynamic", "fp8-block", "mxfp8", "int4-exact"])
def test_unusual_inputs(preset, capability):
    with interpreted_gpu(capability):
        cuda_cases.check_unusual_inputs("cpu", preset)


@pytest.mark.parametrize(
    ("tokens", "start", "stop"),
    quick_and_slow(
        [(3, 96, 1248), (20, 96, 1248), (3, 7, 300)],
        [(tokens, *cut) for tokens in (3, 20) for cut in cuda_cases.NESTED_CUTS],
    ),
)
def test_nested_weights_are_int8_ones_at_any_cut(tokens, start, stop):
    with interpreted_gpu(HOPPER):
        cuda_cases.check_nested("cpu", "int4-exact", tokens, start, stop)


@pytest.mark.parametrize(("start", "stop"), quick_and_slow([(96, 1248)], cuda_cases.NESTED_CUTS))
def test_a_nested_weight_is_expanded_for_many_tokens(start, stop):
    with interpreted_gpu(HOPPER), choosing_for_many_tokens() as chosen:
        cuda_cases.check_nested("cpu", "int4-exact", 3, start, stop)
    assert chosen and all(choice.tiles.expands_first for choice in chosen)


def test_nested_experts_with_aligned_rows():
    cuda_cases.check_experts("cpu", "int4-exact", 11, lambda: interpreted_gpu(HOPPER), inputs=96)


@pytest.mark.parametrize("preset", ["int8-exact", "int4-exact", INT4_IN_UNITS], ids=str)
def test_a_huge_token_does_not_overflow(preset):
    x, weight = torch.tensor([[1.0], [3e38]]).repeat(1, 64), as_weight(quantized(16, 64, config=preset).div_(64))
    with interpreted_gpu(HOPPER):
        check_linear("cpu", x, weight, None)
        check_stages("cpu", x, weight, None)


@pytest.mark.parametrize("preset", ["int8-exact", "fp8-dynamic"])
def test_a_calibrated_scale_saturates(preset):
    x, weight, bias = layer(preset, 3, 16, 64, torch.float32)
    weight = weight._replace(spec=weight.spec._replace(static_scale_bits=torch.tensor(1e-6).view(torch.int32).item()))
    with interpreted_gpu(HOPPER):
        check_linear("cpu", x, weight, bias)


@pytest.mark.parametrize("tokens", [2, pytest.param(9, marks=pytest.mark.slow)])
def test_sums_past_int32_are_exact(tokens):
    with interpreted_gpu(HOPPER):
        cuda_cases.check_sums_past_int32("cpu", tokens)


@pytest.mark.parametrize("tokens", [11, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "config",
    quick_and_slow(
        ["int8-exact", "fp8-block", "int4-exact"],
        ["int8", "int8-exact", "fp8-block", Int8Config("tensor", torch.int16), "int4-exact", "nvfp4"],
    ),
    ids=str,
)
def test_experts(config, tokens):
    cuda_cases.check_experts("cpu", config, tokens, lambda: interpreted_gpu(HOPPER))


def test_the_stages_of_split_experts():
    (x, stack, ends), _ = cuda_cases.expert_cases("int8-exact", 70)
    weight, results = as_weight(stack, ends), []
    with interpreted_gpu(HOPPER):
        for stages in (backend, experts.OneByOne(reference)):
            x_scales = stages.activation_scales(x, weight.spec)
            results.append(stages.finish(stages.accumulate(x, weight, x_scales), weight, None, x_scales, x.dtype))
    assert_equal(*results)


@pytest.mark.parametrize("preset", quick_and_slow(["int8", "int8-exact", "fp8-dynamic", "int4"], ALL_PRESETS))
def test_what_is_chosen_for_many_tokens_also_serves_a_few(preset):
    with interpreted_gpu(HOPPER), choosing_for_many_tokens() as chosen:
        x, weight, bias = layer(preset, 5, 128, 512, bias=preset != "fp8-block")
        check_linear("cpu", x, weight, bias)
        check_stages("cpu", x, weight, None)
    torchs_matmul = Gemm.SCALED_MM if "fp8-" in preset else Gemm.DECODED_MM
    expected = Gemm.MANY_TOKENS if weight.spec.exact else Gemm.GROUPED if weight.packing else torchs_matmul
    assert expected in [choice.gemm for choice in chosen]


@pytest.mark.slow
def test_sums_past_int32_are_exact_with_the_tiles_for_many_tokens():
    with interpreted_gpu(HOPPER), choosing_for_many_tokens():
        cuda_cases.check_sums_past_int32("cpu", 2, inputs=32_784)


@pytest.mark.parametrize("config", ["int8", "fp8-block", "mxfp8", Int8Config(48)], ids=str)
def test_a_backward_matmul_decodes_a_shard_that_starts_mid_block(config):
    weight = quantized(160, 200, config=config)[120:, 100:].t()
    choose = routes.choose
    with (
        interpreted_gpu(HOPPER),
        mock.patch.object(routes, "choose", lambda problem, gpu: choose(problem._replace(tokens=4096), gpu)),
    ):
        check_linear("cpu", varied(3, 40, dtype=torch.bfloat16), as_weight(weight), None)


@pytest.mark.parametrize(
    ("dtype", "sizes", "group", "has_sinks"),
    quick_and_slow([(torch.bfloat16, (24, 40), 2, True)], [(torch.float32, (64, 32), 17, False)]),
    ids=str,
)
def test_attention_keeps_its_bits_when_a_context_is_split(dtype, sizes, group, has_sinks):
    with interpreted_gpu(HOPPER), mock.patch.object(attention, "SEGMENT", 64):
        cuda_cases.check_long_attention("cpu", dtype, sizes, group, 37, 175, has_sinks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_rotary_kernel_has_the_bits_of_torchs_ops(dtype):
    with interpreted_gpu(HOPPER):
        cuda_cases.check_rotation("cpu", dtype, 9, 3, 12)


@pytest.mark.parametrize(("family", "is_fused"), [("llama", True), ("cohere", False)])
def test_only_the_usual_rotary_function_is_fused(family, is_fused):
    """Cohere's has the same name, and turns neighbours."""
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, num_hidden_layers=1, eos_token_id=1, bos_token_id=1)
    model, ids = invariant_(transformers.AutoModelForCausalLM.from_config(config)), torch.tensor([[4, 9]])
    with (
        interpreted_gpu(HOPPER),
        torch.no_grad(),
        mock.patch.object(invariant, "rotate", wraps=invariant.rotate) as rotate,
    ):
        expected = model(ids).logits
        fuse_(model)
        assert_equal(model(ids).logits, expected)
    assert rotate.called == is_fused


def test_an_eager_layer_is_prepared_and_sees_updates():
    linear, x = torch.nn.Linear(48, 20), varied(2, 3, 48)
    with interpreted_gpu(HOPPER), torch.no_grad():
        weight = quantized(20, 48, config="int8-exact")
        assert isinstance(weight.prepared, backend.PreparedLinear)
        for tokens, bias in [(x, linear.bias), (x[0, 0], None), (x[:, :0], linear.bias), (x, linear.bias)]:
            expected = reference.linear(tokens, as_weight(weight), bias)
            assert_equal(torch.nn.functional.linear(tokens, weight, bias), expected)
            weight.copy_(torch.randn(20, 48))


def test_compiled_layers_quantize_a_shared_input_once():
    model, x = quantize_(GatedMLP(32, 48), "int8-exact"), varied(3, 32)
    with torch.no_grad():
        expected = model(x)
        with (
            interpreted_gpu(HOPPER),
            torch._inductor.config.patch(force_disable_caches=True),
            mock.patch.object(Quantizer, "__call__", autospec=True, side_effect=Quantizer.__call__) as quantize,
        ):
            actual = torch.compile(lambda x: (model.w1(x), model.w2(x)), fullgraph=True)(x)
        assert quantize.call_count == 1
        assert_equal(model.out(torch.nn.functional.silu(actual[0]) * actual[1]), expected)


@pytest.mark.slow
def test_generate_gives_the_cpus_tokens(tmp_path):
    """The ranks are forked, so they inherit the interpreter. A real model's head would take it many minutes."""
    tiny("llama").save_pretrained(tmp_path), grpo.tokenizer().save_pretrained(tmp_path)
    command = "generate", tmp_path, "--quant", "int8-exact", "--prompt", "7 8 9", "--max-new-tokens", "3", "--json"
    script = "import support.interpreter as gpu, tpquant.cli\nwith gpu.interpreted_gpu((9, 0)): tpquant.cli.main()"
    interpreted = run_python("-c", script, *command, timeout=550)
    assert json.loads(interpreted)["token_ids"] == json.loads(run_python("-m", "tpquant", *command))["token_ids"]
