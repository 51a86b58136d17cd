"""Needs an NVIDIA GPU, and is skipped without one."""

import pytest
import torch
from support.selection import Needs

if not torch.cuda.device_count():
    Needs.GPU.skip()

from hypothesis import given, seed, settings
from support import attention_cases, cuda_cases, invariance, invariant_cases
from support.architectures import MODEL_TYPES
from support.helpers import assert_equal
from support.models import tiny

import tpquant
from tpquant.kernels.functions import Function

PROMPTS = [[7], list(range(1, 40)), list(range(1, 40)), [9, 2, 77], [3] * 17]


@pytest.mark.parametrize("part", range(3))
def test_the_invariant_kernels(part):
    @seed(part)
    @settings(max_examples=5)
    @given(invariant_cases.row_problems, attention_cases.problems)
    def check(rows, attention):
        invariant_cases.check_rows("cuda", *rows)
        attention_cases.check_attention("cuda", **attention)

    check()
    invariant_cases.check_values_that_are_not_finite("cuda")


@pytest.mark.parametrize("function", Function, ids=lambda function: function.name)
def test_each_function(function):
    invariant_cases.check_rows("cuda", torch.bfloat16, 960, function)
    if function in invariant_cases.PRECISE:
        invariant_cases.check_over_all_floats("cuda", function)


@pytest.mark.parametrize(("dtype", "kv_dtype"), attention_cases.NARROW, ids=str)
def test_a_narrow_cache(dtype, kv_dtype):
    attention_cases.check_rounding("cuda", dtype, kv_dtype)
    attention_cases.check_attention("cuda", dtype, kv_dtype, 2, 3, (64, 64), 300, 1000, 0.0, False)


@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_large_matmuls(dtype, is_layer):
    for shape in invariant_cases.LARGE_MATMULS:
        invariant_cases.check_matmul("cuda", dtype, *shape, is_layer)


def test_small_matmuls_and_long_sums():
    @settings(max_examples=3)
    @given(invariant_cases.matmul_problems, invariant_cases.dense_problems)
    def check(matmul, attention):
        invariant_cases.check_matmul("cuda", **matmul)
        invariant_cases.check_dense_attention("cuda", **attention)

    check()
    invariant_cases.check_matmul_edges("cuda")
    invariant_cases.check_a_long_row("cuda")


@pytest.mark.parametrize(
    ("dtype", "sizes", "group"),
    [
        (torch.bfloat16, (128, 128), 4),
        (torch.bfloat16, (192, 128), 1),
        (torch.bfloat16, (512, 512), 17),
        (torch.float16, (64, 64), 7),
        (torch.float32, (80, 40), 2),
        (torch.float32, (512, 512), 2),
    ],
    ids=str,
)
def test_attention_keeps_its_bits_when_a_context_is_split(dtype, sizes, group):
    cuda_cases.check_long_attention("cuda", dtype, sizes, group, 37, 5000, has_sinks=group % 2 == 1)


def check_against_a_trainer(generator, trainer, prompts):
    """The first call runs its prefill in Python, the second captures it, and the third replays it."""
    options = {"temperature": 1.0, "top_p": 0.9, "seeds": range(len(prompts)), "stop_token_ids": []}
    calls = [generator.generate(prompts, 12, **options) for _ in range(3)]
    kept = generator._engine.runner.graphs.kept
    assert len(kept) >= 2 and all(kept.values())
    for prompt, *completions in zip(prompts, *calls, strict=True):
        tokens = completions[0].token_ids
        logits = trainer(torch.tensor([prompt + tokens], device="cuda")).logits[0, len(prompt) - 1 : -1]
        (scored := tpquant.logprobs(logits, tokens)).sum().backward()
        assert_equal([completion.logprobs for completion in completions], [scored.detach().cpu()] * 3)


@pytest.mark.parametrize(
    ("family", "dtype", "preset"),
    [
        ("llama", torch.bfloat16, "int8-exact"),
        ("llama", torch.bfloat16, "int4-exact"),
        ("gemma2", torch.float32, "int8-exact"),
        ("qwen3_moe", torch.bfloat16, "int8-exact"),
    ],
    ids=str,
)
def test_a_sampler_with_graphs_agrees_with_a_trainer(family, dtype, preset):
    sampler, trainer = (tiny(family, max_position_embeddings=1024).to("cuda", dtype) for _ in range(2))
    generator = tpquant.Generator(tpquant.quantize_(sampler, preset))
    tpquant.invariant_(tpquant.quantize_for_training_(trainer, preset))
    check_against_a_trainer(generator, trainer, [*PROMPTS, list(range(1, 91)) * 6])  # decode splits the last


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Gemma3ForCausalLM", "DeepseekV3ForCausalLM"])
def test_hybrid_windowed_and_latent_models_agree_with_their_trainer(name):
    floats, sampler = (model.to("cuda") for model in invariance.models(name, MODEL_TYPES[name], torch.bfloat16))
    trainer, generator = (
        tpquant.invariant_(tpquant.quantize_for_training_(floats, "int8-exact")),
        tpquant.Generator(sampler),
    )
    assert invariance.route_of(generator) == "paged"
    check_against_a_trainer(generator, trainer, [*PROMPTS, invariance.TOKENS[0].tolist()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_rotary_kernel_has_the_bits_of_torchs_ops(dtype):
    for sizes in [(32, 8, 128), (9, 1, 80)]:
        cuda_cases.check_rotation("cuda", dtype, *sizes)


def test_a_refusal_leaves_the_device_usable():
    model, ids = tpquant.invariant_(tiny("llama").to("cuda")), torch.tensor([[1, 2, 3]], device="cuda")
    gap = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool, device="cuda")
    with pytest.raises(RuntimeError, match="consecutive"):
        model(ids, attention_mask=gap[None, None])
    with pytest.raises(RuntimeError, match="-100"):
        tpquant.logprobs(model(ids).logits, torch.full_like(ids, -100))
    assert model(ids).logits.isfinite().all()
