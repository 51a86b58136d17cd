"""`add`, `step` and `abort`. The oracles are the model's own forward pass, and transformers' logits processors."""

import collections
import copy
import math
import random

import peft
import pytest
import torch
import transformers
from support import invariance
from support.architectures import MODEL_TYPES
from support.helpers import assert_equal
from support.models import tiny
from support.ranks import on_ranks
from support.requests import finished, logits_for
from support.selection import quick_and_slow

from tpquant import Generator, invariant_, logprobs, parallelize, quantize_, update_weights_

LONG = list(range(30, 70))
SETTINGS = [
    {},
    {"temperature": 0.7, "seed": 1, "top_k": 9, "top_logprobs": 3},
    {"temperature": 1.3, "seed": 2, "top_p": 0.8, "min_p": 0.1, "raw_logprobs": True, "prompt_logprobs": True},
    {"repetition_penalty": 1.5, "logit_bias": {4: 2.0}, "max_new_tokens": 3},
    {"temperature": 0.7, "seed": 3, "presence_penalty": 0.5, "frequency_penalty": 1, "stop_token_ids": range(30)},
]


def exact(family="llama", **overrides):
    return quantize_(tiny(family, **overrides), "int8-exact")


def alone(model, prompt, seed=0, **settings):
    return Generator(model).generate([prompt], **{"max_new_tokens": 8} | settings, seeds=[seed])[0]


def assert_same(actual, expected):
    assert actual.token_ids == expected.token_ids
    assert_equal(actual.logprobs, expected.logprobs)


@on_ranks(3, slow=[1, 2])
def test_requests_come_and_go_and_get_what_they_would_alone(mesh):
    model, shuffler = exact("gemma2"), random.Random(0)
    generator = Generator(parallelize(copy.deepcopy(model), mesh), max_batch=3, cache_tokens=96)
    work = [(LONG[: shuffler.randrange(1, 40)], settings) for settings in SETTINGS * 3]
    updates, ids, aborted = [], [], set()
    for prompt, settings in work:
        ids.append(generator.add(prompt, **{"max_new_tokens": 8} | settings))
        for _ in range(shuffler.randrange(3)):
            updates += [update for update in generator.step() if update.request_id not in aborted or pytest.fail()]
        if len(ids) % 4 == 0:
            generator.abort(ids[-2])
            aborted.add(ids[-2])
        if len(ids) == 7:
            assert_same(generator.generate([LONG], 8)[0], alone(model, LONG))
    results, reference = finished(generator, updates), Generator(model)
    assert any(result.cached_tokens for result in results.values())
    for request_id, (prompt, settings) in zip(ids, work):
        if request_id not in aborted:
            settings = {"max_new_tokens": 8} | settings
            (expected,) = reference.generate([prompt], seeds=[settings.pop("seed", 0)], **settings)
            assert_same(results[request_id], expected)
            assert results[request_id].finish_reason == expected.finish_reason
    if mesh.size() > 1:
        with pytest.raises(ValueError, match="same request_id"):
            generator.abort(mesh.get_local_rank())


def test_penalties_biases_and_min_tokens_follow_their_definitions():
    model, prompt = invariant_(exact()), [5, 9, 5]
    stop = alone(model, prompt, logit_bias={7: 1.5}).token_ids[0]
    settings = {"repetition_penalty": 1.3, "presence_penalty": -1.0, "frequency_penalty": 0.4, "min_tokens": 12}
    result = alone(
        model, prompt, max_new_tokens=20, logit_bias={7: 1.5, 8: -math.inf}, stop_token_ids=[stop], **settings
    )
    logits = logits_for(model, prompt, result.token_ids)
    for index, (token, row) in enumerate(zip(result.token_ids, logits.clone(), strict=True)):
        row[7], row[8], earlier = row[7] + 1.5, -math.inf, result.token_ids[:index]
        row = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + earlier]), row[None])[0]
        counts = torch.bincount(torch.tensor(earlier, dtype=torch.int64), minlength=101)
        row -= 0.4 * counts - 1.0 * (counts > 0)
        row[stop] -= math.inf if index < 12 else 0
        assert token == row.argmax()
    assert len(result.token_ids) > 12
    assert_equal(result.logprobs, logprobs(logits, result.token_ids))  # none of them changes what is reported


def test_min_p_draws_as_transformers_would():
    model, count = tiny("llama", num_hidden_layers=1), 2000
    logits = model(torch.tensor([[5]])).logits[:, -1].detach() / 1.5
    kept = transformers.MinPLogitsWarper(0.4)(None, logits).softmax(-1)[0]
    drawn = Generator(model, max_batch=500).generate([[5]] * count, 1, 1.5, seeds=range(count), min_p=0.4)
    counts = collections.Counter(completion.token_ids[0] for completion in drawn)
    assert 1 < kept.count_nonzero() < 60
    for token, expected in enumerate((kept * count).tolist()):
        assert abs(counts[token] - expected) <= 4.5 * expected**0.5


@pytest.mark.parametrize("raw", [False, True])
def test_top_and_prompt_logprobs(raw):
    model, prompt = invariant_(exact(max_position_embeddings=1024)), [3 + index % 97 for index in range(600)]
    generator = Generator(model)
    generator.add(prompt, 1)  # its pages must not hide the prompt from the next
    request = generator.add(prompt, 3, 0.5, seed=0, top_logprobs=4, prompt_logprobs=True, raw_logprobs=raw)
    result, temperature = finished(generator)[request], 1 if raw else 0.5
    tokens = prompt[1:] + result.token_ids
    logits = logits_for(model, prompt[:1], tokens)
    assert_equal(torch.cat([result.prompt_logprobs, result.logprobs]), logprobs(logits, tokens, temperature))
    expected, tops = (
        (logits.double() / temperature).log_softmax(-1).topk(4),
        result.prompt_top_logprobs + result.top_logprobs,
    )
    assert [list(top) for top in tops] == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor([list(top.values()) for top in tops]), expected.values.float())


def test_of_equally_likely_tokens_the_first_leads():
    model = tiny("llama", tie_word_embeddings=False)
    model.lm_head.weight.data[:] = 0
    result = alone(model, [1], max_new_tokens=1, top_logprobs=3)
    assert (result.token_ids, list(result.top_logprobs[0])) == ([0], [0, 1, 2])


@on_ranks(2)
def test_a_request_that_fails_fails_alone(mesh):
    floats = tiny("llama", tie_word_embeddings=False)
    floats.model.embed_tokens.weight.data[13] = math.nan
    model = quantize_(floats, "int8-exact")
    generator, calls = Generator(parallelize(copy.deepcopy(model), mesh), cache_tokens=64), []

    def evens_then_a_fault(tokens):
        calls.append(len(tokens))
        return torch.arange(50) % 2 == 0 if len(tokens) < 3 else [][0]

    bad = [generator.add([13] * 20, 8), generator.add([2], 8, allowed_tokens=evens_then_a_fault)]
    bad += [generator.add([2], 8, allowed_tokens=lambda tokens: []), generator.add([13, 1], 1, prompt_logprobs=True)]
    good = [generator.add(LONG[:length], 8) for length in (3, 9, 20)]  # the last gets the pages that hold NaN
    results = finished(generator)
    assert [results[each].finish_reason for each in bad] == ["error"] * 4 and "NaN" in str(results[bad[0]].error)
    assert [token % 2 for token in results[bad[1]].token_ids] == [0, 0, 0]
    if mesh.get_local_rank() == 0:
        assert calls == [0, 1, 2, 3] and isinstance(results[bad[1]].error, IndexError)
        assert "no token" in str(results[bad[2]].error)
    for request, length in zip(good, (3, 9, 20)):
        assert_same(results[request], alone(model, LONG[:length]))


def test_allowed_tokens_may_be_ids_or_a_mask_of_any_kind():
    generator, mask = Generator(tiny("llama", num_hidden_layers=1)), torch.arange(101) == 7
    for allowed in (mask, mask.numpy(), mask.tolist(), [7], {7}, torch.tensor([7])):
        assert generator.generate([[1]], 2, allowed_tokens=lambda _, given=allowed: given)[0].token_ids == [7, 7]


def test_a_step_that_raises_loses_nothing():
    generator, steps = Generator(model := exact()), iter(range(100))

    def interrupt(*call):
        if next(steps) in (0, 3):
            raise KeyboardInterrupt

    ids, updates = [generator.add(LONG, 8) for _ in range(2)], []
    with model.model.layers[0].register_forward_hook(interrupt):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                while True:
                    updates += generator.step()
    generator.close()
    results = finished(generator, updates)
    for request in ids:
        assert_same(results[request], alone(model, LONG))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"min_p": 2}, ValueError, "min_p"),
        ({"min_tokens": 5}, ValueError, "min_tokens must be at most 4"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"frequency_penalty": math.nan}, ValueError, "frequency_penalty"),
        ({"logit_bias": {101: 1}}, ValueError, "vocabulary"),
        ({"logit_bias": {1: math.inf}}, ValueError, "logit_bias"),
        ({"logit_bias": [1]}, TypeError, "dict"),
        ({"top_logprobs": 101}, ValueError, "top_logprobs"),
        ({"prompt_logprobs": 5}, TypeError, "bool"),
        ({"allowed_tokens": [1]}, TypeError, "function"),
        ({"stop": "."}, TypeError, "no setting named stop"),
        ({"prompt": LONG}, ValueError, "the prompt and its new tokens come to 44, but the cache holds 32"),
    ],
)
def test_a_bad_request_is_not_taken(settings, error, message):
    generator = Generator(tiny("llama", num_hidden_layers=1), cache_tokens=32)
    with pytest.raises(error, match=message):
        generator.add(**{"prompt": [1], "max_new_tokens": 4} | settings)
    assert not generator.pending and generator.step() == []


def run(generator, prompt, **settings):
    request = generator.add(prompt, 8, **settings)
    return finished(generator)[request]


@pytest.mark.parametrize("name", quick_and_slow(["Gemma3ForCausalLM", "Qwen3_5ForCausalLM"], ["Mamba2ForCausalLM"]))
def test_the_next_turn_reuses_the_last(name):
    _, model = invariance.models(name, MODEL_TYPES[name])
    generator, prompt = Generator(model), invariance.TOKENS[0, :40].tolist()
    first = run(generator, prompt, stop_token_ids=[])
    run(generator, prompt[::-1])
    turn = [*prompt, *first.token_ids, 5, 6, 7]
    second = run(generator, turn, stop_token_ids=[])
    assert (first.cached_tokens, second.cached_tokens) == (0, 32)
    assert_same(second, alone(model, turn, stop_token_ids=[]))
    assert run(generator, turn, cache_salt="another user").cached_tokens == 0


def adapter(model):
    return model.get_decoder().layers[0].self_attn.v_proj.lora_B.default.weight


def an_optimizer(model):
    adapter(model).grad = torch.ones_like(adapter(model))
    torch.optim.AdamW([adapter(model)], lr=0.1, fused=True).step()


def scaled(model):
    return {name: value * 1.1 for name, value in model.state_dict().items() if "lora" in name}


def through_numpy(model):
    codes = model.get_decoder().layers[0].self_attn.k_proj.weight.qdata.numpy()
    codes[:] = codes[::-1].copy()


CHANGES = {
    "update_weights_": lambda model: update_weights_(
        model, {"model.layers.0.mlp.up_proj.weight": torch.randn(384, 96)}
    ),
    "an optimizer": an_optimizer,
    "load_state_dict": lambda model: model.load_state_dict(scaled(model), strict=False),
    "a write through data": lambda model: adapter(model).data.neg_(),
    "new data": lambda model: setattr(adapter(model), "data", adapter(model).data * 2),
    "a permutation through numpy": through_numpy,
    "two rows that trade places": lambda model: adapter(model).data[:2].copy_(adapter(model).data[[1, 0]]),
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "a hook": lambda model: model.get_decoder().embed_tokens.register_forward_hook(lambda *call: call[2] * 2),
}


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_no_page_outlives_its_weights(change, is_busy):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(exact(), config)
    model.add_adapter("other", config)
    before = run(generator := Generator(model), LONG)
    running, updates = generator.add(LONG, 8), []
    for _ in range(3 if is_busy else 8):
        updates += generator.step()
    assert updates[0].cached_tokens == 32
    CHANGES[change](model)
    request = generator.add(LONG, 8)
    results = finished(generator, updates)
    assert_same(results[request], alone(model, LONG))
    assert not torch.equal(results[request].logprobs, before.logprobs)
    if is_busy:
        tokens = results[running].token_ids
        assert tokens[3:] == alone(model, LONG + tokens[:3], max_new_tokens=5).token_ids


def test_no_page_outlives_weights_that_are_put_back_unseen():
    generator = Generator(model := exact())
    generator.add(LONG, 20)
    generator.step()
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.neg_()
    generator.step()
    model.model.layers[0].input_layernorm.weight.data.neg_()
    assert_same(run(generator, LONG), alone(model, LONG))


def test_no_page_outlives_what_a_hook_depends_on():
    model, factor = exact(), [1]
    model.model.embed_tokens.register_forward_hook(lambda *call: call[2] * factor[0])
    generator = Generator(model)
    generator.add(LONG, 8)
    generator.step()
    factor[0] = 2
    assert_same(run(generator, LONG), alone(model, LONG))
