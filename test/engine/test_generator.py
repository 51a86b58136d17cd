"""The oracle is one pass of the model's own forward over each finished sequence."""

import collections
import copy
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from helpers import ALL_PRESETS, assert_equal
from models import INVARIANT_FAMILIES, tiny
from ranks import on_ranks

from tpquant import Generator, invariant_, logprobs, parallelize, quantize_, quantize_for_training_, update_weights_
from tpquant.comm import transport
from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.engine import generator as engine
from tpquant.engine import graphs
from tpquant.engine.scheduler import Scheduler
from tpquant.kernels.cpu import replay

COMMON = list(range(30, 65))
PROMPTS = [[7], [*COMMON, 3], [9, 2, 77, 34, 68], [*COMMON, 3], [*COMMON, 8, 8, 1], list(range(1, 17))]
SAMPLED = {"max_new_tokens": 9, "temperature": 0.8, "seeds": range(len(PROMPTS))}


@torch.no_grad()
def scored(model, prompt, completion, temperature):
    """The logits that each new token was drawn from, and its log-probability."""
    logits = model(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
    return logits, logprobs(logits, torch.tensor(completion.token_ids), temperature)


def assert_same(actual, expected):
    assert [own.token_ids for own in actual] == [own.token_ids for own in expected]
    assert_equal([own.logprobs for own in actual], [own.logprobs for own in expected])


def exact(family="llama", dtype=torch.float32, **overrides):
    return quantize_(tiny(family, **overrides).to(dtype), "int8-exact")


@pytest.mark.parametrize(("index", "family"), list(enumerate(INVARIANT_FAMILIES)))
def test_gives_the_bits_of_the_invariant_forward(index, family):
    model = exact(family, [torch.float32, torch.bfloat16, torch.float16][index % 3])
    before = model(torch.tensor(PROMPTS[1:2])).logits
    generator = Generator(model, max_batch=4)
    completions = generator.generate(PROMPTS, **SAMPLED)
    assert all(recording.is_replayable for recording in generator._runner.graphs.kept.values())
    assert_equal(model(torch.tensor(PROMPTS[1:2])).logits, before)
    invariant_(model)
    for prompt, completion in zip(PROMPTS, completions):
        assert_equal(completion.logprobs, scored(model, prompt, completion, 0.8)[1])


@pytest.mark.parametrize(
    ("family", "preset"),
    [*(("llama", preset) for preset in ALL_PRESETS), *((family, None) for family in [*INVARIANT_FAMILIES, "gpt_oss"])],
)
def test_every_preset_and_floats_follow_transformers(family, preset):
    model = quantize_(tiny(family), preset) if preset else tiny(family)
    tolerance = 1e-4 if preset in (None, "int8", "fp8") else 1e-2 if preset == "int8-exact" else 0.7
    for prompt, completion in zip(PROMPTS, Generator(model).generate(PROMPTS[:3], max_new_tokens=5)):
        logits, _ = scored(model, prompt, completion, 1)
        expected = logits.double().log_softmax(-1)
        chosen = expected[range(5), completion.token_ids]
        torch.testing.assert_close(completion.logprobs.double(), chosen, atol=tolerance, rtol=0)
        assert (expected.amax(-1) - chosen <= tolerance).all() and completion.finish_reason == "length"


def test_neighbours_chunks_and_preemption_change_nothing():
    model, options = exact("mistral"), SAMPLED | {"top_k": 30, "top_p": 0.9, "max_new_tokens": 20}
    together, alone = Generator(model).generate(PROMPTS, **options), Generator(model, max_batch=1)
    assert together[1].token_ids != together[3].token_ids
    assert_same([alone.generate([own], **options | {"seeds": [at]})[0] for at, own in enumerate(PROMPTS)], together)
    with (
        mock.patch.dict(engine.STEP_TOKENS, cpu=7),
        mock.patch.object(Scheduler, "next_step", autospec=True, side_effect=Scheduler.next_step) as steps,
    ):
        assert_same(Generator(model, cache_tokens=80).generate(PROMPTS, **options), together)
    assert steps.call_args.args[0].preemptions


@on_ranks(3, slow=[2, 4])
def test_any_world_size_gives_the_same_bits(mesh):
    family, dtype = [("mixtral", torch.float32), ("phi3", torch.bfloat16), ("gemma3_text", torch.float32)][
        mesh.size() - 2
    ]
    whole = exact(family, dtype, intermediate_size=100)
    sharded = Generator(parallelize(copy.deepcopy(whole), mesh))
    assert_same(sharded.generate(PROMPTS, **SAMPLED), Generator(whole).generate(PROMPTS, **SAMPLED))
    torch.manual_seed(mesh.get_local_rank())
    unseeded = sharded.generate(PROMPTS, 3, temperature=1.0)
    torch.manual_seed(0)
    assert_same(unseeded, Generator(whole).generate(PROMPTS, 3, temperature=1.0))


@on_ranks(2)
def test_one_ranks_mistake_raises_on_all(mesh):
    generator, rank = Generator(parallelize(exact(), mesh)), mesh.get_local_rank()
    with pytest.raises(ValueError, match="token id 101"):
        generator.generate([[100 + rank]])
    with pytest.raises(ValueError, match="same prompts"):
        generator.generate([[rank]])
    with pytest.raises(ValueError, match="same options"):
        generator.generate([[1]], 5 + rank)
    assert_same(generator.generate(PROMPTS, 3), Generator(exact()).generate(PROMPTS, 3))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": "text"}, TypeError, "list of prompts"),
        ({"prompts": [1, 2]}, TypeError, "prompt 0 must be a list of integers"),
        ({"prompts": [[1], [1.5]]}, TypeError, "prompt 1"),
        ({"prompts": [[1], []]}, ValueError, "prompt 1 is empty"),
        ({"prompts": [[-1]]}, ValueError, "vocabulary"),
        ({"prompts": [[1], [1] * 30]}, ValueError, "prompt 1 .* 34, but the cache holds 32"),
        ({"max_new_tokens": 64}, ValueError, "context is 64"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 2.0}, TypeError, "max_new_tokens"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": float("nan")}, ValueError, "temperature"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"seeds": [1, 2]}, ValueError, "1 prompts and 2 seeds"),
        ({"seeds": 1}, TypeError, "seeds"),
        ({"stop_token_ids": [500]}, ValueError, "stop_token_ids"),
    ],
)
def test_a_bad_request_raises_before_any_work(arguments, error, message):
    model = tiny("llama", num_hidden_layers=1)
    generator, good = Generator(model, cache_tokens=32), {"prompts": [[1]], "max_new_tokens": 4}
    with model.register_forward_pre_hook(lambda *_: pytest.fail("it ran")), pytest.raises(error, match=message):
        generator.generate(**good | arguments)
    assert len(generator.generate(**good)[0].token_ids) == 4


def test_stops_failures_and_modes():
    model = exact("gpt2")
    generator = Generator(model.train())
    with torch.inference_mode():
        (free,) = generator.generate(torch.tensor(PROMPTS[2:3]), 6, temperature=2.0, seeds=[1])
    model.generation_config.eos_token_id = free.token_ids[3]
    (stopped,) = generator.generate(PROMPTS[2:3], 6, temperature=2.0, seeds=[1])
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:4], "stop") and model.training
    assert generator.generate([]) == []
    with model.lm_head.register_forward_hook(lambda *call: call[2] * torch.nan), pytest.raises(ValueError, match="NaN"):
        generator.generate(PROMPTS, 4, temperature=1.0, top_p=0.5)
    assert_same(generator.generate(PROMPTS[2:3], 6, temperature=2.0, seeds=[1], stop_token_ids=[]), [free])
    with pytest.raises(ValueError, match="cannot page this Olmo2ForCausalLM"):
        Generator(tiny("olmo2", num_attention_heads=2))


def test_new_weights_show_with_no_new_recording():
    model, newer = exact(), {name: value * 1.1 for name, value in tiny("llama").state_dict().items()}
    generator = Generator(model)
    before = generator.generate(PROMPTS, **SAMPLED)
    update_weights_(model, newer)
    with mock.patch.object(graphs, "Recording", side_effect=AssertionError):
        after = generator.generate(PROMPTS, **SAMPLED)
    assert_same(after, Generator(model).generate(PROMPTS, **SAMPLED))
    assert not torch.equal(after[1].logprobs, before[1].logprobs)


def test_a_replay_follows_adapters_and_hooks():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(exact(), config)
    generator, base = Generator(model), Generator(exact()).generate(PROMPTS, **SAMPLED)
    assert not torch.equal(generator.generate(PROMPTS, **SAMPLED)[0].logprobs, base[0].logprobs)
    with model.disable_adapter():
        assert_same(generator.generate(PROMPTS, **SAMPLED), base)
    peaks = []
    model.base_model.model.lm_head.register_forward_hook(lambda *call: peaks.append(call[2].max().item()))
    generator.generate(PROMPTS, **SAMPLED)
    assert len(peaks) == 9


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.97), (20, 0.6), (1000, 1.0)])
def test_tokens_are_drawn_as_transformers_would(top_k, top_p):
    model, count = tiny("llama", num_hidden_layers=1), 3000
    logits = model(torch.tensor([[5]])).logits[:, -1].detach() / 1.5
    likeliest = transformers.TopKLogitsWarper(top_k or 101)(None, logits)
    kept = transformers.TopPLogitsWarper(top_p)(None, likeliest).softmax(-1)[0]
    drawn = Generator(model, max_batch=500).generate([[5]] * count, 1, 1.5, top_k, top_p, range(count))
    counts = collections.Counter(own.token_ids[0] for own in drawn)
    for token, expected in enumerate((kept * count).tolist()):
        assert abs(counts[token] - expected) <= 4.5 * expected**0.5
    torch.testing.assert_close(drawn[0].logprobs, logits.log_softmax(-1)[0, drawn[0].token_ids])


def test_multimodal_gemma_3_and_long_rope():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=tiny("gemma3_text").config, vision_config=vision)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
    phi = tiny("phi3", rope_parameters=rope | {"partial_rotary_factor": 0.5}, original_max_position_embeddings=50)
    for model in (transformers.Gemma3ForConditionalGeneration(config).eval(), phi):
        generator = Generator(quantize_(model, "int8-exact"))
        (completion,) = generator.generate(PROMPTS[1:2], 6, stop_token_ids=[])
        torch.testing.assert_close(completion.logprobs, scored(model, PROMPTS[1], completion, 1)[1], atol=0.01, rtol=0)
        ids, mask = torch.tensor([[1, 1, *PROMPTS[1], *completion.token_ids]]), torch.arange(44)[None] > 1
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            logits = invariant_(model)(ids, attention_mask=mask).logits[0, -7:-1].detach()
        assert not any("language_model" in str(warning.message) for warning in said)
        assert_equal(logprobs(logits, completion.token_ids), completion.logprobs)
    with pytest.raises(ValueError, match="context is 50"):
        generator.generate(PROMPTS[1:2], 20)


def test_a_trainer_generates_as_its_sampler_does():
    generator = Generator(quantize_for_training_(tiny("llama"), "int8-exact"))
    with mock.patch.object(replay, "_MOST_KEPT_BYTES", 1 << 20):
        assert_same(generator.generate(PROMPTS, **SAMPLED), Generator(exact()).generate(PROMPTS, **SAMPLED))
    assert not any(recording.is_replayable for recording in generator._runner.graphs.kept.values())


@on_ranks(2)
def test_replays_collectives_on_the_process_group(mesh):
    with mock.patch.object(transport, "_cpu_transport", lambda group, name: ProcessGroupTransport(name)):
        generator = Generator(parallelize(exact(), mesh))
        assert_same(generator.generate(PROMPTS, **SAMPLED), Generator(exact()).generate(PROMPTS, **SAMPLED))
    assert all(recording.is_replayable for recording in generator._runner.graphs.kept.values())
