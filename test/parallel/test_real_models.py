"""SmolLM2 and GPT-2. Rank 0 alone runs the unsharded model. In CI, the README's example checks SmolLM2's bits."""

import copy
import functools

import pytest
import torch
from support.helpers import assert_equal
from support.models import GPT2, SMOLLM_135M, SMOLLM_360M, prefill_and_decode, pretrained, real_tokenizer
from support.ranks import on_ranks

from tpquant import load, parallelize, quantize_

TEXT = (
    "A lighthouse keeper had three duties: to keep the lamp burning, to keep the glass clean, and to write down "
    "the weather. The first two saved ships. The third, which he thought pointless, turned out a century later "
    "to be the longest unbroken record of storms on that coast, and scientists still use it to test their models."
)


def tokens_for(name):
    return real_tokenizer(name)(TEXT, return_tensors="pt").input_ids


@functools.lru_cache(maxsize=1)
def quantized_once(name, preset):
    return load(name, config=preset, dtype=torch.float32)


def check_exact(mesh, name, preset, dtypes):
    tokens = tokens_for(name)[:, :21]
    for dtype in dtypes:
        model = copy.deepcopy(quantized_once(name, preset)).to(dtype)
        expected = prefill_and_decode(model, tokens) if mesh.get_local_rank() == 0 else None
        logits = prefill_and_decode(parallelize(model, mesh), tokens)
        if expected is not None:
            assert_equal(logits, expected)
    return model


@pytest.mark.parametrize("preset", ["int8-exact", "int8-dynamic"])
@on_ranks(slow=[1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_smollm_135m_has_the_same_bits(mesh, preset, dtype):
    model = check_exact(mesh, SMOLLM_135M, preset, [dtype])
    heads = model.model.layers[0].self_attn.q_proj(torch.zeros(576, dtype=dtype)).numel() // 64
    assert heads == {1: [9], 2: [6, 3], 3: [3, 3, 3], 4: [2, 1, 3, 3]}[mesh.size()][mesh.get_local_rank()]


@on_ranks(slow=[2, 3, 4])
def test_smollm_360m_has_the_same_bits(mesh):
    check_exact(mesh, SMOLLM_360M, "int8-exact", [torch.float32])


@on_ranks(slow=[3])
def test_gpt2_has_the_same_bits(mesh):
    check_exact(mesh, GPT2, "int8-exact", [torch.float32])


@pytest.mark.slow
@torch.no_grad()
def test_exact_mode_keeps_weight_only_quality():
    tokens, floats = tokens_for(SMOLLM_135M), pretrained(SMOLLM_135M)
    expected = floats(tokens).logits[0].log_softmax(-1)

    def divergence(preset):
        actual = quantize_(copy.deepcopy(floats), preset)(tokens).logits[0].log_softmax(-1)
        return (expected.exp() * (expected - actual)).sum(-1).mean()

    assert divergence("int8-exact") < 1.05 * divergence("int8") < 0.01
