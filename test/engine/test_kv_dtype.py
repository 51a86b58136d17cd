"""A narrow KV cache, and the trainer that agrees with it."""

import pickle
from unittest import mock

import pytest
import torch
from support.attention_cases import KV_DTYPES, as_cached
from support.helpers import assert_equal
from support.models import tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from transformers.models.llama import modeling_llama

from tpquant import Generator, invariant_, logprobs, parallelize, quantize_, quantize_for_training_
from tpquant.cli import variations
from tpquant.engine import routes
from tpquant.invariant import attention

TOKENS = torch.randint(3, 100, (1, 37), generator=torch.Generator().manual_seed(0))


def decoded(generator):
    return generator._forced_logits([TOKENS[0].tolist()], 4)[0]


def exact(family="llama", **overrides):
    return quantize_(tiny(family, **overrides), "int8-exact")


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("family", "dtype", "kv_dtype"),
    [
        ("llama", torch.float32, torch.float16),
        ("gemma2", torch.bfloat16, torch.int8),
        pytest.param("gpt_oss", torch.float16, torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_trainer_has_the_generators_bits(family, dtype, kv_dtype):
    model = quantize_(tiny(family).to(dtype), "int8-exact")
    generator = Generator(model, kv_dtype=kv_dtype)
    generated, cache = decoded(generator), generator._engine.runner.cache
    assert {part.dtype for pages in cache.layers.values() for part in pages[:2]} == {kv_dtype}
    held = sum(part.nbytes for pages in cache.layers.values() for part in pages if part is not None)
    assert held == sum((pages + 1) * 16 * cache.layout.token_bytes(pool) for pool, pages in enumerate(cache.size.pages))
    assert not torch.equal(generated, decoded(Generator(model)))

    trainer = invariant_(quantize_for_training_(tiny(family).to(dtype), "int8-exact"), kv_dtype)
    logits = trainer(TOKENS).logits[0]
    assert_equal(logits[-5:].detach(), generated)
    with torch.no_grad():
        positions = torch.cat([torch.arange(5), torch.arange(37)])[None]
        assert_equal(trainer(torch.cat([TOKENS[:, -5:], TOKENS], 1), position_ids=positions).logits[0, 5:], logits)
        for name in ("left_padding", "phase"):
            rows, varied = variations.VARIATIONS[name](trainer, TOKENS)
            assert_equal(varied, logits[rows])


@pytest.mark.parametrize("kv_dtype", quick_and_slow([torch.int8], KV_DTYPES), ids=str)
def test_values_and_gradients_are_those_of_straight_through_rounding(kv_dtype):
    def rounding(module, query, key, value, *args, **kwargs):
        key, value = (x + (as_cached(x, kv_dtype) - x).detach() for x in (key, value))
        return eager(module, query, key, value, *args, **kwargs)

    eager, ours = modeling_llama.eager_attention_forward, invariant_(tiny("llama", num_hidden_layers=1), kv_dtype)
    oracle = tiny("llama", num_hidden_layers=1, attn_implementation="eager").double()
    with mock.patch.object(modeling_llama, "eager_attention_forward", rounding):
        outputs = [model(TOKENS, labels=TOKENS) for model in (ours, oracle)]
    for out in outputs:
        out.loss.backward()
    unrounded = error(outputs[0].logits, oracle(TOKENS).logits)
    assert error(outputs[0].logits, outputs[1].logits) < unrounded / 5
    for actual, expected in zip(ours.parameters(), oracle.parameters(), strict=True):
        assert error(actual.grad, expected.grad) < unrounded / 2


@on_ranks(2, slow=[4])
def test_any_world_size_and_a_difference_between_ranks(mesh):
    sharded = parallelize(exact(), mesh)
    with torch.no_grad():
        expected = invariant_(exact(), torch.int8)(TOKENS).logits[0]
        assert_equal(decoded(Generator(sharded, kv_dtype=torch.int8)), expected[-5:])
        with pytest.raises(ValueError, match="same options"):
            Generator(sharded, kv_dtype=torch.int8 if mesh.get_local_rank() else None).generate([[5]], 1)
        assert_equal(invariant_(sharded, torch.int8)(TOKENS).logits[0], expected)


@torch.no_grad()
def test_a_generator_follows_the_model_through_pickles_and_changes():
    model = pickle.loads(pickle.dumps(invariant_(exact(), torch.int8)))
    follows, insists = Generator(model), Generator(model, kv_dtype=torch.int8)
    expected = invariant_(exact(), torch.int8)(TOKENS).logits[0, -5:]
    for actual in (model(TOKENS).logits[0, -5:], decoded(follows), decoded(insists)):
        assert_equal(actual, expected)
    invariant_(model, torch.bfloat16)
    assert_equal(decoded(follows), model(TOKENS).logits[0, -5:])
    for contradiction in (lambda: decoded(insists), lambda: Generator(model, kv_dtype=torch.float16)):
        with pytest.raises(ValueError, match=r"has had invariant_ with torch\.bfloat16"):
            contradiction()
    assert_equal(invariant_(model)(TOKENS).logits, invariant_(exact())(TOKENS).logits)
    invariant_(model.model.layers[0], torch.int8)
    with pytest.raises(ValueError, match="one kv_dtype for all layers"):
        Generator(model)


@pytest.mark.parametrize("uses_cache", [True, False])
@torch.no_grad()
def test_the_unpaged_routes_round_too(uses_cache):
    with mock.patch.object(routes, "choose", return_value=routes.Route(None, uses_cache)):
        generated = decoded(Generator(exact(), kv_dtype=torch.int8))
    assert_equal(generated, invariant_(exact(), torch.int8)(TOKENS).logits[0, -5:])


@torch.no_grad()
def test_attention_with_a_mask_for_each_head_rounds_too():
    model, mask = tiny("llama", num_hidden_layers=1), torch.ones(1, 6, 37, 37, dtype=torch.bool).tril()
    unrounded, fused = (invariant_(model, kv_dtype)(TOKENS).logits for kv_dtype in (None, torch.int8))
    with mock.patch.object(attention.kernels, "attend_masked", side_effect=AssertionError("it takes one mask")):
        assert error(model(TOKENS, attention_mask=mask).logits, fused) < error(unrounded, fused) / 20


@pytest.mark.parametrize("backend", quick_and_slow(["aot_eager"], ["aot_eager", "inductor"]))
def test_a_compiled_trainer_rounds_too(backend):
    model = invariant_(tiny("llama", num_hidden_layers=1), torch.int8)
    expected, actual = model(TOKENS).logits, torch.compile(model, backend=backend, fullgraph=True)(TOKENS).logits
    assert error(actual, expected) < error(tiny("llama", num_hidden_layers=1)(TOKENS).logits, expected) / 20
    weight = model.model.layers[0].self_attn.k_proj.weight
    gradients = [torch.autograd.grad(logprobs(x, TOKENS).sum(), weight)[0] for x in (actual, expected)]
    assert error(*gradients) < 1e-3


@pytest.mark.parametrize("apply", [invariant_, Generator])
def test_what_cannot_be_honoured_raises_and_changes_nothing(apply):
    llama, bloom = tiny("llama"), tiny("bloom", n_head=2)
    for model, kv_dtype, message in [
        (llama, "float16", "must be torch.float16"),
        (llama, torch.float8_e4m3fn, "must be torch.float16"),
        (bloom, torch.float16, r"self_attention \(BloomAttention\) computes attention with code of its own"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            apply(model, kv_dtype=kv_dtype)
        assert "forward" not in vars(model)
    with pytest.raises(ValueError, match="no attention that goes through"):
        invariant_(torch.nn.MultiheadAttention(8, 2), torch.float16)
