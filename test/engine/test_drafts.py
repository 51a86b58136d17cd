"""Speculative decoding gives the bits of plain decoding, in fewer steps."""

import copy
from unittest import mock

import pytest
import torch
from support import invariance
from support.architectures import MODEL_TYPES
from support.helpers import assert_equal
from support.models import tiny
from support.ranks import on_ranks
from support.requests import finished
from support.selection import quick_and_slow

from tpquant import Generator, parallelize, quantize_
from tpquant.engine import drafts
from tpquant.engine.sampler import take_step

PROMPTS = [[5, 6, 7, 8] * 5, [9], list(range(20, 45))]
SETTINGS = [
    {"logit_bias": {5: 3.0, 6: 3.0}, "top_logprobs": 2},
    {"temperature": 0.8, "seed": 1},
    {"temperature": 1.0, "seed": 2, "top_k": 3, "frequency_penalty": 0.2, "stop_token_ids": [0, 1, 2, 3]},
    {"temperature": 1.0, "seed": 3, "allowed_tokens": lambda tokens: [len(tokens) % 3, 50], "prompt_logprobs": True},
]


def run(generator):
    """Returns the results, and the tokens in each update."""
    ids = [generator.add(prompt, 30, **settings) for prompt in PROMPTS for settings in SETTINGS]
    updates = []
    while generator.pending:
        updates += generator.step()
    results = finished(generator, updates)
    outputs = [(results[each].token_ids, results[each].logprobs.tolist(), results[each].top_logprobs) for each in ids]
    return outputs, [len(update.token_ids) for update in updates]


def at_no_cost(token_cost=0.01):
    return mock.patch.multiple(drafts, _TOKEN_COST={"cpu": token_cost}, _step_cost=mock.Mock(side_effect=[1, 99] * 9))


@pytest.mark.parametrize(
    ("kind", "cache_tokens"),
    quick_and_slow(
        [("lookup", 80), ("a near copy", 80), ("a stranger", None)],
        [("lookup", None), ("a near copy", None), ("a stranger", 80)],
    ),
)
def test_changes_no_bit(kind, cache_tokens):
    model = quantize_(tiny("gemma2"), "int8-exact")
    others = {"a near copy": quantize_(tiny("gemma2"), "int4"), "a stranger": tiny("llama", vocab_size=90)}
    expected, _ = run(Generator(model))
    with at_no_cost():
        actual, counts = run(Generator(model, 4, cache_tokens, others.get(kind, kind)))
    assert actual == expected
    assert max(counts) > 3 or kind == "a stranger"


def test_a_draft_model_samples_with_the_requests_own_numbers():
    model = quantize_(tiny("llama"), "int8-exact")
    with at_no_cost():
        generator = Generator(model, draft=model)
        generator.add([9], 40, temperature=1.5, seed=0)
        counts = [len(update.token_ids) for _ in range(7) for update in generator.step()]
    assert sum(counts) == 40 and max(counts) == drafts.MOST_GUESSES + 1


def test_guessing_stops_when_it_does_not_pay():
    model, guessed = quantize_(tiny("llama", max_position_embeddings=128), "int8-exact"), []

    def count(chunks, *others):
        guessed.append(sum(max(chunk.rows - 1, 0) for chunk in chunks))
        take_step(chunks, *others)

    with mock.patch("tpquant.engine.sampler.take_step", count), at_no_cost(0.15):
        small = tiny("qwen2", hidden_size=24, intermediate_size=24, num_hidden_layers=1, max_position_embeddings=128)
        Generator(model, draft=small).generate([[9]], 100, 1.0, seeds=[0])
        assert guessed[1] > 1 and sum(guessed[20:]) < 60
        guessed.clear()
        Generator(model, draft=small).generate([[9]] * 32, 10)
        assert not any(guessed)


@on_ranks(3, slow=[2])
def test_on_ranks_with_a_sharded_or_a_whole_draft(mesh):
    model, small = quantize_(tiny("llama"), "int8-exact"), quantize_(tiny("llama"), "int4")
    expected = Generator(model).generate(PROMPTS, 20, 0.5, seeds=[1, 2, 3])
    sharded = parallelize(copy.deepcopy(model), mesh)
    for draft in ("lookup", small, parallelize(copy.deepcopy(small), mesh)):
        with at_no_cost():
            actual = Generator(sharded, draft=draft).generate(PROMPTS, 20, 0.5, seeds=[1, 2, 3])
        assert_equal([each.logprobs for each in actual], [each.logprobs for each in expected])


def test_a_recurrent_model_runs_with_no_draft_and_cannot_be_one():
    _, hybrid = invariance.models("Qwen3_5ForCausalLM", MODEL_TYPES["Qwen3_5ForCausalLM"])
    with pytest.warns(UserWarning, match="no draft"):
        (actual,) = Generator(hybrid, draft="lookup").generate(PROMPTS[:1], 6)
    assert torch.equal(actual.logprobs, Generator(hybrid).generate(PROMPTS[:1], 6)[0].logprobs)
    with pytest.raises(ValueError, match="no recurrent layers"):
        Generator(tiny("llama"), draft=hybrid).generate(PROMPTS, 2)
    with pytest.raises(ValueError, match='"lookup" or a loaded model'):
        Generator(hybrid, draft="gpt2")
