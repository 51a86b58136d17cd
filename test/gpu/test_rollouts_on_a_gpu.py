"""Needs an NVIDIA GPU, and is skipped without one."""

import pytest
import torch
from support.selection import Needs

if not torch.cuda.device_count():
    Needs.GPU.skip()

from hypothesis import given, seed, settings
from support import cuda_cases, invariant_cases
from support.helpers import assert_equal
from support.models import tiny

import tpquant
from tpquant.kernels.functions import Function

PROMPTS = [[7], list(range(1, 40)), list(range(1, 40)), [9, 2, 77], [3] * 17]


@pytest.mark.parametrize("part", range(3))
def test_the_invariant_kernels(part):
    @seed(part)
    @settings(max_examples=5)
    @given(invariant_cases.row_problems, invariant_cases.attention_problems)
    def check(rows, attention):
        invariant_cases.check_rows("cuda", *rows)
        invariant_cases.check_attention("cuda", **attention)

    check()
    invariant_cases.check_values_that_are_not_finite("cuda")


@pytest.mark.parametrize("function", Function, ids=lambda function: function.name)
def test_each_function(function):
    invariant_cases.check_rows("cuda", torch.bfloat16, 960, function)
    if function in invariant_cases.PRECISE:
        invariant_cases.check_over_all_floats("cuda", function)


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


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("gemma2", torch.float32), ("qwen3_moe", torch.bfloat16)]
)
def test_a_sampler_with_graphs_agrees_with_a_trainer(family, dtype):
    sampler = tpquant.quantize_(tiny(family).to("cuda", dtype), "int8-exact")
    trainer = tpquant.invariant_(tpquant.quantize_for_training_(tiny(family).to("cuda", dtype), "int8-exact"))
    generator = tpquant.Generator(sampler)
    completions = generator.generate(PROMPTS, 12, temperature=1.0, top_p=0.9, seeds=range(5))
    assert generator._runner.graphs.kept and all(generator._runner.graphs.kept.values())
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = trainer(torch.tensor([prompt + completion.token_ids], device="cuda")).logits[0, len(prompt) - 1 : -1]
        (scored := tpquant.logprobs(logits, completion.token_ids)).sum().backward()
        assert_equal(scored.detach().cpu(), completion.logprobs)


def test_a_refusal_leaves_the_device_usable():
    model, ids = tpquant.invariant_(tiny("llama").to("cuda")), torch.tensor([[1, 2, 3]], device="cuda")
    gap = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool, device="cuda")
    with pytest.raises(RuntimeError, match="consecutive"):
        model(ids, attention_mask=gap[None, None])
    with pytest.raises(RuntimeError, match="-100"):
        tpquant.logprobs(model(ids).logits, torch.full_like(ids, -100))
    assert model(ids).logits.isfinite().all()
