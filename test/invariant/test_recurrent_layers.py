"""Recurrent layers are close to transformers' own, and have the same bits however their tokens arrive."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from support.architectures import CAUSAL, tiny_model
from support.helpers import assert_equal
from support.invariance import route_of
from support.selection import quick_and_slow
from torch.utils.checkpoint import checkpoint
from transformers.models.lfm2 import modeling_lfm2

from tpquant import Generator, invariant_, logprobs, quantize_, quantize_for_training_
from tpquant._support.rebinding import with_globals
from tpquant.invariant import recurrent
from tpquant.kernels.functions import Action
from tpquant.nn import dispatch

ONE_OF_EACH_KIND = ["qwen3_5_text", "kimi_linear", "bamba", "mamba"]
MIXERS = [
    *ONE_OF_EACH_KIND,
    *("qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "lfm2", "lfm2_moe", "lfm3"),
    *("falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2", "mamba2", "jamba", "falcon_mamba"),
]
OTHERS = ["inkling_text", "inkling2_text", "inkling2_loop_text", "lara_mini", "qwen4_text", "qwen4_moe_text"]
TOKENS = 70  # more than a chunk

close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


@functools.cache
def _model_of(family):
    return tiny_model(CAUSAL[family], family)


def model_of(family):
    return copy.deepcopy(_model_of(family))


def layer_of(family, dtype=torch.float32):
    """Returns a recurrent layer, an input for it, and a function that makes a cache."""
    model = _model_of(family)
    layer = copy.deepcopy(next(module for module in model.modules() if recurrent.uses_states(module)))
    x = torch.randn(2, TOKENS, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    return layer.to(dtype), x.to(dtype), lambda: transformers.DynamicCache(config=model.config)


def with_kernels(model):
    """Returns a copy in which only the recurrent layers have changed."""
    model = copy.deepcopy(model)
    layers = [module for module in model.modules() if recurrent.uses_states(module)]
    assert layers
    for layer in layers:
        dispatch.set_forward(layer, recurrent.forward_for(layer))
    return model


def gradients(output, module):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad((output * weights).sum(), list(module.parameters()), materialize_grads=True)


def assert_gradients_close(found, expected, tolerance=1e-3):
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual - wanted).norm() <= tolerance * wanted.norm() + 1e-5


@pytest.mark.parametrize("family", quick_and_slow(["inkling2_text"], MIXERS + OTHERS))
def test_a_model_has_the_logits_and_gradients_of_transformers(family):
    theirs, ids = model_of(family).train(), torch.randint(4, 128, (2, 20), generator=torch.Generator().manual_seed(0))
    ours = with_kernels(theirs)
    found, expected = (model(ids).logits for model in (ours, theirs))
    close(found, expected)
    assert_gradients_close(gradients(found, ours), gradients(expected, theirs))


@pytest.mark.parametrize("family", quick_and_slow(ONE_OF_EACH_KIND, MIXERS))
@torch.no_grad()
def test_transformers_own_layer_can_share_the_cache(family):
    theirs, x, new_cache = layer_of(family)
    ours, cache = with_kernels(theirs), new_cache()
    pieces = zip([ours, theirs, ours, theirs], x.split([2, 1, 66, 1], 1))
    close(torch.cat([layer(piece, cache=cache) for layer, piece in pieces], 1), theirs(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", quick_and_slow(ONE_OF_EACH_KIND, MIXERS))
@torch.no_grad()
def test_bits_do_not_depend_on_chunks_padding_or_packing(family, dtype):
    layer, x, new_cache = layer_of(family, dtype)
    forward = functools.partial(_with_actions, invariant_(layer))
    expected, cache = torch.cat([forward(row[None]) for row in x]), new_cache()
    assert_equal(torch.cat([forward(piece, cache) for piece in x.split([1, 2, 1, 65, 1], 1)], 1), expected)

    # Two sequences in a row, and one alone. Padding lies on both sides, in the middle, and at the end of a chunk.
    places = [[*range(3, 40), *range(45, 148)], [*range(50, 98), *range(100, 122)]]
    padded, actions = x.new_full((2, 150, x.shape[2]), torch.nan), torch.full((2, 150), Action.SKIP)
    padded[0, places[0]], padded[1, places[1]] = x.flatten(0, 1), x[1]
    actions[0, places[0]] = actions[1, places[1]] = Action.CONTINUE
    actions[0, places[0][TOKENS]] = Action.RESTART
    for sizes in ([150], [42, 1, 36, 20, 51]):
        cache = new_cache()
        pieces = zip(padded.split(sizes, 1), actions.split(sizes, 1))
        found = torch.cat([forward(piece, cache, their_actions) for piece, their_actions in pieces], 1)
        assert_equal(found[0, places[0]], expected.flatten(0, 1))
        assert_equal(found[1, places[1]], expected[1])


def _with_actions(layer, x, cache=None, actions=None):
    return layer(x, cache, tpquant_actions=actions)


@pytest.mark.parametrize("family", quick_and_slow(["qwen3_5_text"], MIXERS))
@torch.no_grad()
def test_a_cache_that_records_its_past_rolls_back_exactly(family):
    layer, x, new_cache = layer_of(family)
    expected, cache = invariant_(layer)(x), new_cache()
    cache.activate_past_recording(recurrent_states_to_keep=3)
    done = 0
    for accepted, rejected in [(2, 1), (1, 3), (2, 0), (0, 2), (20, 3), (1, 0)]:
        drafts = torch.cat([x[:, done : done + accepted], torch.randn_like(x[:, :rejected])], 1)
        assert_equal(layer(drafts, cache=cache)[:, :accepted], expected[:, done : done + accepted])
        transformers.cache_utils.LinearAttentionLayer.crop(cache.layers[layer.layer_idx], -rejected)
        done += accepted


@pytest.mark.parametrize("family", quick_and_slow(["bamba"], ONE_OF_EACH_KIND))
def test_gradients_flow_through_the_cache(family):
    theirs, x, new_cache = layer_of(family)
    ours, cache = with_kernels(theirs), new_cache()
    found = torch.cat([ours(piece, cache=cache) for piece in x.split([2, 1, 67], 1)], 1)
    assert_gradients_close(gradients(found, ours), gradients(theirs(x), theirs))


@pytest.mark.parametrize("family", quick_and_slow(["qwen3_5_text"], ONE_OF_EACH_KIND))
def test_a_layer_survives_pickling_checkpointing_and_autocast(family):
    layer, x, _ = layer_of(family)
    layer = pickle.loads(pickle.dumps(invariant_(layer).train()))
    expected, found = layer(x), checkpoint(layer, x, use_reentrant=False)
    assert_equal(found, expected)
    assert_gradients_close(gradients(found, layer), wanted := gradients(expected, layer), 1e-6)
    with torch.autocast("cpu"):
        narrow = layer(x)
        assert_equal(layer(x[1:, :9]), narrow[1:, :9])
    assert_gradients_close(gradients(narrow, layer), wanted, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_a_layer_compiles_as_one_graph(family):
    layer, x, _ = layer_of(family)
    layer, x, actions = invariant_(layer), x[:, :6], torch.tensor([[2, 0, 0, 1, 0, 0], [0, 0, 2, 0, 0, 2]])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    expected, found = (run(x, tpquant_actions=actions) for run in (layer, compiled))
    assert_equal(found, expected)
    assert_gradients_close(gradients(found, layer), gradients(expected, layer))


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
@pytest.mark.parametrize("family", quick_and_slow(["lfm2"], ["qwen3_5_text", "bamba", "mamba"]))
@torch.no_grad()
def test_generate_has_the_bits_of_one_pass(family, options):
    model = invariant_(model_of(family).bfloat16())
    ids, mask = torch.tensor([[5, 9, 40, 7], [0, 0, 8, 21]]), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    lengths = {"max_new_tokens": 4, "min_new_tokens": 4}
    out = model.generate(
        ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **lengths, **options
    )
    beams = out.beam_indices[1] if "num_beams" in options else [1] * 4
    found = torch.stack([logits[beam] for logits, beam in zip(out.logits, beams, strict=True)])
    assert_equal(found, model(out.sequences[1:, 2:-1]).logits[0, 1:].float())


@pytest.mark.parametrize("family", quick_and_slow(["mamba"], ["jamba", "falcon_mamba"]))
def test_a_layer_that_multiplies_by_a_weight_itself_equals_its_trainer(family):
    layer, x, _ = layer_of(family)
    sampler = invariant_(quantize_(copy.deepcopy(layer), "int8-exact"))
    trainer = invariant_(quantize_for_training_(layer, "int8-exact"))
    assert_equal((found := trainer(x)).detach(), sampler(x).detach())
    found.sum().backward()
    assert trainer.dt_proj.weight.grad.any()


@pytest.mark.parametrize("family", quick_and_slow(["mamba"], [*ONE_OF_EACH_KIND, "falcon_mamba", "lfm2"]))
@torch.no_grad()
def test_a_generator_reuses_slots_and_has_the_bits_of_one_pass(family):
    model, prompts = quantize_(model_of(family), "int8-exact"), [[5, 9, 40, 7, 11], [8], [30, 6]]
    completions = (generator := Generator(model, max_batch=2)).generate(prompts, 4, stop_token_ids=[])
    assert route_of(generator) == "paged"
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = invariant_(model)(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
        assert_equal(logprobs(logits, completion.token_ids), completion.logprobs)


def test_a_layer_whose_function_computes_something_else_is_left_alone():
    def layer_with(convolution):
        forward = with_globals(modeling_lfm2.Lfm2ShortConv.forward, {"causal_conv1d_forward": convolution})
        return type("Layer", (modeling_lfm2.Lfm2ShortConv,), {"forward": forward})(_model_of("lfm2").config, 0)

    def same(conv1d, x, *args, **kwargs):
        return modeling_lfm2.causal_conv1d_forward(conv1d, x, *args, **kwargs)

    assert recurrent.uses_states(layer_with(same))
    assert not recurrent.uses_states(layer_with(lambda conv1d, x, *args, **kwargs: same(conv1d, -x, *args, **kwargs)))
    assert not recurrent.uses_states(torch.nn.Conv1d(2, 2, 2))
