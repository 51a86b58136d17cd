"""Any causal model in a Generator. The oracles are transformers' own float result, and one invariant pass."""

import copy

import pytest
import torch
from support import invariance
from support.architectures import EVERY
from support.helpers import assert_close, assert_equal
from support.invariance import TOKENS, WAYS
from support.models import tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

from tpquant import Generator, invariant_, logprobs, parallelize, quantize_
from tpquant.engine import model_runner
from tpquant.engine.model_copy import ModelCopy
from tpquant.invariant import attention
from tpquant.invariant.apply import install
from tpquant.nn.state import state_of

SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
SETTINGS = {"Gemma4ForCausalLM": SHARED_KEYS | {"global_head_dim": 32}}
# Chunks and positions; latent attention and experts; shared keys and mixed sizes; the delta rule; Mamba-2; images.
HARD = [f"{name}ForCausalLM" for name in ("Llama4", "DeepseekV3", "Gemma4", "Qwen3_5", "Bamba")]
IN_WIDE_USE = [
    *HARD,
    *(
        f"{name}ForCausalLM"
        for name in ["Qwen3_5Moe", "Qwen3Next", "Glm4Moe", "Lfm2", "Granite", "Ministral3", "Olmo3"]
    ),
    *(f"{name}ForCausalLM" for name in ["SmolLM3", "Llama", "Qwen3", "Qwen3Moe", "Gemma3", "Phi3", "GptOss"]),
    *(f"{name}ForConditionalGeneration" for name in ["Mistral3", "Qwen3_5", "Gemma4", "Llama4"]),
]


def models(name, dtype=torch.float32):
    return invariance.models(name, EVERY[name], dtype, **SETTINGS.get(name, {}))


@pytest.mark.parametrize("name", quick_and_slow([*HARD, "Mistral3ForConditionalGeneration"], IN_WIDE_USE))
def test_is_paged_and_exact_in_every_way(name):
    found = invariance.findings(*models(name))
    assert found.pop("error") < invariance.ROUNDING
    assert found == {"route": "paged"} | dict.fromkeys(WAYS, True)


@pytest.mark.parametrize(
    "name",
    quick_and_slow(["Llama4ForCausalLM", "MambaForCausalLM"], [*IN_WIDE_USE, "JambaForCausalLM", "FalconForCausalLM"]),
)
def test_packed_sequences_under_gradient_checkpointing_in_bfloat16(name):
    floats, _ = models(name, torch.bfloat16)
    model, reference, pieces = invariant_(floats), invariant_(copy.deepcopy(floats)), TOKENS.split([29, 1, 53], 1)
    model.train().gradient_checkpointing_enable()
    packed = model(TOKENS, position_ids=torch.cat([torch.arange(x.shape[1]) for x in pieces])[None]).logits
    apart = torch.cat([reference(piece).logits for piece in pieces], 1)
    assert_equal(packed, apart)
    (logprobs(packed, TOKENS).sum() + logprobs(apart, TOKENS).sum()).backward()
    assert_close(*(each.get_input_embeddings().weight.grad.flatten() for each in (model, reference)), 0.1)


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("name", quick_and_slow(["Qwen3_5ForCausalLM"], IN_WIDE_USE))
def test_ranks_chunks_and_preemption_change_nothing(mesh, name):
    _, whole = models(name, torch.bfloat16)
    prompts = [TOKENS[0, :length].tolist() for length in (40, 3, 40, 31)]
    options = {"max_new_tokens": 12, "temperature": 1.0, "seeds": range(4), "stop_token_ids": []}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(model_runner.STEP_TOKENS, "cpu", 9)
        completions = Generator(parallelize(copy.deepcopy(whole), mesh), 3, 96).generate(prompts, **options)
    invariant_(whole)
    for prompt, (tokens, actual, _) in zip(prompts, completions, strict=True):
        logits = whole(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        assert_equal(actual, logprobs(logits, tokens))


@pytest.mark.parametrize(
    ("name", "route"),
    quick_and_slow(
        [("BloomForCausalLM", "own cache")],
        [
            ("DeepseekV32ForCausalLM", "own cache"),
            ("MiniMaxForCausalLM", "no cache"),
            ("GPTNeoForCausalLM", "own cache"),
            ("RobertaForCausalLM", "own cache"),
        ],
    ),
)
def test_what_cannot_be_paged_runs_a_request_at_a_time(name, route):
    with pytest.warns(UserWarning, match="cannot page"):
        found = invariance.findings(*models(name))
    assert found["error"] < invariance.ROUNDING and found["route"] == route and found["generator"]


@pytest.mark.parametrize("name", quick_and_slow(["MptForCausalLM"], ["xLSTMForCausalLM"]))
def test_refuses_what_cannot_be_exact(name):
    floats, quantized = models(name)
    with pytest.raises(ValueError, match="depend on the length of the sequence"):
        Generator(quantized).generate([[5]], 2)
    with pytest.warns(UserWarning, match="cannot page"):
        (completion,) = Generator(floats).generate([[5]], 4, stop_token_ids=[])
    logits = floats(torch.tensor([[5, *completion.token_ids]])).logits[0, :-1].detach()
    assert_close(completion.logprobs, logprobs(logits, completion.token_ids), 1e-4)


@pytest.mark.parametrize(
    "name",
    quick_and_slow(
        ["BloomForCausalLM"], [f"{name}ForCausalLM" for name in ("MiniMax", "Rwkv", "Zaya", "RecurrentGemma")]
    ),
)
def test_refuses_packed_sequences_that_a_models_own_layers_would_mix(name):
    with pytest.raises(RuntimeError, match="cannot keep packed sequences apart"):
        invariant_(models(name)[0])(TOKENS[:, :8], position_ids=torch.arange(8)[None] % 4)


class TokenShift(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + nn.functional.pad(x, (0, 0, 1, -1)))


def test_notices_a_users_layer_that_mixes_tokens():
    model = quantize_(tiny("llama"), "int8-exact")
    generator = Generator(model)
    generator.generate([[5]], 2)
    model.model.layers[0].mlp = TokenShift(model.model.layers[0].mlp)
    with pytest.warns(UserWarning, match="whole sequence again"):
        (completion,) = generator.generate([[5]], 4)
    logits = invariant_(model)(torch.tensor([[5, *completion.token_ids]])).logits[0, :-1].detach()
    assert_equal(completion.logprobs, logprobs(logits, completion.token_ids))


def test_refuses_a_model_that_its_attention_would_change(monkeypatch):
    monkeypatch.setattr(attention.kernels, "attend_masked", lambda query, *others: query.transpose(1, 2) * 9)
    with pytest.raises(ValueError, match="other logits than its own"):
        Generator(tiny("llama")).generate([[5]], 2)


def test_layers_with_a_window_hold_the_window_and_a_page():
    window, held = 32, []
    generator = Generator(tiny("gemma2", sliding_window=window, max_position_embeddings=512))
    with pytest.MonkeyPatch.context() as patch:
        logits = model_runner.ModelRunner.logits
        patch.setattr(
            model_runner.ModelRunner,
            "logits",
            lambda runner, chunks, *copies: (
                held.append([len(x.pages) for x in chunks[0].request.tables]),
                logits(runner, chunks, *copies),
            )[1],
        )
        generator.generate([[5] * 20], 8 * window - 19)
    assert [max(pool) * 16 for pool in zip(*held)] == [window + 16, 8 * window]


@torch.no_grad()
def test_shared_keys_are_stored_once():
    model = invariant_(models("Gemma4ForCausalLM")[1])
    assert_equal(model(TOKENS[:, :9], logits_to_keep=3).logits, model(TOKENS[:, :9]).logits[:, -3:])
    generator = Generator(model)
    generator.generate([[5]], 2)
    assert {index: keys.shape[-1] for index, (keys, *_) in generator._engine.runner.cache.layers.items()} == {
        0: 16,
        1: 32,
    }


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_fused_norms_and_gates_have_the_bits_of_their_ops(family, dtype):
    model = tiny(family, num_attention_heads=6, num_key_value_heads=2).to(dtype)
    fused = ModelCopy(model).module.model.layers[0]
    install(model)
    x = (torch.randn(1, 200, 96) * torch.logspace(-3, 3, 200)[:, None]).to(dtype)
    for name in ("post_attention_layernorm", "mlp"):
        assert state_of(getattr(fused, name)).forward is not None
        assert_equal(getattr(fused, name)(x), getattr(model.model.layers[0], name)(x))


@pytest.mark.slow
def test_a_hybrid_compiles_layer_by_layer():
    model = invariant_(models("Qwen3_5ForCausalLM")[0])
    expected = model(TOKENS[:, :9], use_cache=False).logits
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    (actual := model(TOKENS[:, :9], use_cache=False).logits).sum().backward()
    assert_equal(actual, expected)


@on_ranks(2)
@pytest.mark.slow
def test_sinks_are_split_with_their_heads_after_invariant_too(mesh):
    assert invariance.is_equal_on(mesh, models("FlintForCausalLM")[1])
