"""The oracle is one pass of the model's own forward over each finished sequence."""

import collections
import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from support.helpers import ALL_PRESETS, assert_equal
from support.models import FAMILIES_AND_DTYPES, INVARIANT_FAMILIES, tiny
from support.ranks import on_ranks

from tpquant import Generator, invariant_, logprobs, parallelize, quantize_, quantize_for_training_, update_weights_
from tpquant.cli import models_loop
from tpquant.comm import transport
from tpquant.comm.group import group_of
from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.engine import graphs, model_runner, sizing
from tpquant.engine.agreement import Call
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
    assert [out.token_ids for out in actual] == [out.token_ids for out in expected]
    assert_equal([out.logprobs for out in actual], [out.logprobs for out in expected])


def replays(generator):
    """Whether it has recordings, and replays them all."""
    kept = generator._engine.runner.graphs.kept
    return bool(kept) and all(kept.values())


def exact(family="llama", dtype=torch.float32, **overrides):
    return quantize_(tiny(family, **overrides).to(dtype), "int8-exact")


@pytest.mark.parametrize(("family", "dtype"), FAMILIES_AND_DTYPES, ids=str)
def test_gives_the_bits_of_the_invariant_forward(family, dtype):
    model = exact(family, dtype)
    before = model(torch.tensor(PROMPTS[1:2])).logits
    generator = Generator(model, max_batch=4)
    completions = generator.generate(PROMPTS, **SAMPLED)
    assert replays(generator)
    assert_equal(model(torch.tensor(PROMPTS[1:2])).logits, before)
    invariant_(model)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert_equal(completion.logprobs, scored(model, prompt, completion, 0.8)[1])


@pytest.mark.parametrize(
    ("family", "preset"),
    [*(("llama", preset) for preset in ALL_PRESETS), *((family, None) for family in [*INVARIANT_FAMILIES, "gpt_oss"])],
)
def test_every_preset_and_floats_follow_transformers(family, preset):
    model = quantize_(tiny(family), preset) if preset else tiny(family)
    tolerance = 1e-4 if preset in (None, "int8", "fp8") else 1e-2 if preset == "int8-exact" else 0.7
    for prompt, completion in zip(PROMPTS[:3], Generator(model).generate(PROMPTS[:3], max_new_tokens=5), strict=True):
        logits, _ = scored(model, prompt, completion, 1)
        expected = logits.double().log_softmax(-1)
        chosen = expected[range(5), completion.token_ids]
        torch.testing.assert_close(completion.logprobs.double(), chosen, atol=tolerance, rtol=0)
        assert (expected.amax(-1) - chosen <= tolerance).all() and completion.finish_reason == "length"


def test_neighbours_chunks_and_preemption_change_nothing():
    model, options = exact("gemma2"), SAMPLED | {"top_k": 30, "top_p": 0.9, "max_new_tokens": 20}
    together, alone = Generator(model).generate(PROMPTS, **options), Generator(model, max_batch=1)
    assert together[1].token_ids != together[3].token_ids
    assert_same(
        [alone.generate([prompt], **options | {"seeds": [at]})[0] for at, prompt in enumerate(PROMPTS)], together
    )
    with (
        mock.patch.dict(model_runner.STEP_TOKENS, cpu=7),
        mock.patch.object(Scheduler, "next_step", autospec=True, side_effect=Scheduler.next_step) as steps,
    ):
        assert_same(Generator(model, cache_tokens=80).generate(PROMPTS, **options), together)
    assert steps.call_args.args[0].preemptions


@on_ranks(3, slow=[2, 4])
def test_any_world_size_gives_the_same_bits(mesh):
    family, dtype = {2: ("mixtral", torch.float32), 3: ("phi3", torch.bfloat16), 4: ("gemma3_text", torch.float32)}[
        mesh.size()
    ]
    whole = exact(family, dtype, intermediate_size=100)
    sharded = Generator(parallelize(copy.deepcopy(whole), mesh))
    assert_same(sharded.generate(PROMPTS, **SAMPLED), Generator(whole).generate(PROMPTS, **SAMPLED))
    assert replays(sharded)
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


def test_new_weights_show_with_no_new_recording():
    model, newer = exact(), {name: value * 1.1 for name, value in tiny("llama").state_dict().items()}
    generator = Generator(model)
    before = generator.generate(PROMPTS, **SAMPLED)
    update_weights_(model.train(), newer)
    with (
        mock.patch.object(graphs, "Recording", side_effect=AssertionError),
        mock.patch.object(replay.Recording, "replay", autospec=True, side_effect=replay.Recording.replay) as replayed,
    ):
        after = generator.generate(PROMPTS, **SAMPLED)
    assert replayed.call_count >= SAMPLED["max_new_tokens"] - 1  # every decode step
    assert_same(after, Generator(model).generate(PROMPTS, **SAMPLED))
    assert not torch.equal(after[1].logprobs, before[1].logprobs)


def test_a_replay_follows_adapters_and_hooks():
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(exact(), config)
    generator, base = Generator(model), Generator(exact()).generate(PROMPTS, **SAMPLED)
    assert not torch.equal(generator.generate(PROMPTS, **SAMPLED)[0].logprobs, base[0].logprobs)
    assert replays(generator)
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
    counts = collections.Counter(completion.token_ids[0] for completion in drawn)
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
    with mock.patch.object(replay, "_MOST_COPIED_BYTES", 1 << 20):
        assert_same(generator.generate(PROMPTS, **SAMPLED), Generator(exact()).generate(PROMPTS, **SAMPLED))
    assert set(generator._engine.runner.graphs.kept.values()) == {None}


@on_ranks(2)
def test_replays_collectives_on_the_process_group(mesh):
    with mock.patch.object(transport, "_cpu_transport", lambda group, name: ProcessGroupTransport(name)):
        generator = Generator(parallelize(exact(), mesh))
        assert_same(generator.generate(PROMPTS, **SAMPLED), Generator(exact()).generate(PROMPTS, **SAMPLED))
    assert replays(generator)


def assert_follows_the_forward(completions, model, tolerance=1e-4):
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        torch.testing.assert_close(
            completion.logprobs, scored(model, prompt, completion, 0.8)[1], atol=tolerance, rtol=0
        )


@on_ranks(2)
def test_a_split_vocabulary_late_adapters_and_one_ranks_hook(mesh):
    lora = peft.LoraConfig(target_modules=["up_proj", "lm_head"], init_lora_weights=False)
    plan = dict.fromkeys(["lm_head", "model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj"], "colwise")
    plan["model.layers.*.mlp.down_proj"] = "rowwise"
    whole, ids = tiny("qwen2"), torch.tensor(PROMPTS[1:2])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*whole on every rank")
        model = parallelize(copy.deepcopy(whole), mesh, plan)
    assert_equal(model.generate(ids, max_new_tokens=8), whole.generate(ids, max_new_tokens=8))
    for each in (model, whole):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(lora, each)
    generator, calls = Generator(model), []
    assert_follows_the_forward(generator.generate(PROMPTS, **SAMPLED), whole)
    assert replays(generator) and model(ids).logits.shape[-1] < 101
    if mesh.get_local_rank():
        model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    assert_follows_the_forward(generator.generate(PROMPTS, **SAMPLED), whole)
    assert len(calls) == 9 * mesh.get_local_rank()


def test_threads_take_turns_and_models_may_share_a_config():
    model = exact("gemma2")
    other = quantize_(type(model)(model.config), "int8-exact")
    first, second = Generator(model), Generator(other)
    expected = [generator.generate(PROMPTS, **SAMPLED) for generator in (first, second)]
    start = threading.Barrier(4)

    def run(generator):
        start.wait()
        return generator.generate(PROMPTS, **SAMPLED)

    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(run, [first, second, first, Generator(other)]), expected * 2):
            assert_same(actual, wanted)
    with model.register_forward_hook(lambda *_: first.generate([[1]])), pytest.raises(RuntimeError, match="middle"):
        first.generate([[1]], 2)


def test_the_model_is_unchanged_during_a_call_and_after_ctrl_c():
    model = exact("gemma2").train()
    generator, config, seen = Generator(model), copy.deepcopy(model.config), []
    expected = generator.generate(PROMPTS, **SAMPLED)

    def look(*call):
        seen.append((copy.deepcopy(model.config), [dict(vars(module)) for module in model.modules()]))
        if len(seen) == 3:
            raise KeyboardInterrupt

    look()
    with model.lm_head.register_forward_hook(look), pytest.raises(KeyboardInterrupt):
        generator.generate(PROMPTS, **SAMPLED)
    look()
    assert all(state == (config, seen[0][1]) for state in seen)
    assert_same(generator.generate(PROMPTS, **SAMPLED), expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3]),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_refuses_adapters_that_need_a_whole_sequence(config):
    with pytest.raises(ValueError, match="treat each token alone"):
        Generator(peft.get_peft_model(tiny("llama"), config))


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_rotary_scaling_stretches_the_context(kind):
    model = tiny("llama", max_position_embeddings=32, rope_parameters={"rope_type": kind, "factor": 4.0})
    assert_follows_the_forward(Generator(model).generate(PROMPTS, **SAMPLED | {"max_new_tokens": 12}), model)
    with pytest.raises(ValueError, match="context is 128"):
        Generator(model).generate([[1]], 128)


def test_a_config_that_asks_for_more_than_logits():
    generator = Generator(exact("mixtral", output_router_logits=True, output_hidden_states=True))
    assert_same(generator.generate(PROMPTS, **SAMPLED), Generator(exact("mixtral")).generate(PROMPTS, **SAMPLED))
    with pytest.raises(ValueError, match="not causal"):
        Generator(tiny("llama", is_causal=False)).generate(PROMPTS, 2)


def test_both_routes_take_only_the_stop_tokens_from_a_generation_config():
    model = tiny("llama")
    expected = Generator(model).generate(PROMPTS[:2], 6)
    tokens = expected[0].token_ids
    model.generation_config.update(
        suppress_tokens=tokens[:1], forced_eos_token_id=5, eos_token_id=tokens[2], max_time=0.0, min_new_tokens=4
    )
    for stops in (None, []):
        paged = Generator(model).generate(PROMPTS[:2], 6, stop_token_ids=stops)
        requests = models_loop.complete(model, Call(PROMPTS[:2], 6, 0.0, 0, 1.0, None, stops), lambda requests: None)
        assert [out.new_tokens for out in requests] == [out.token_ids for out in paged]
    assert_same(paged, expected)


@pytest.mark.parametrize("preset", [None, "int8-exact"])
def test_recordings_share_the_memory_of_their_logits(preset):
    model = tiny("llama", vocab_size=40_000, hidden_size=24, intermediate_size=24, num_hidden_layers=1)
    generator, seeds = Generator(quantize_(model, preset) if preset else model), range(16)
    for batch in range(16, 7, -1):
        completions = generator.generate([[5]] * batch, 4, 0.8, seeds=seeds[:batch])
    graphs = generator._engine.runner.graphs
    assert len(graphs.kept) == 9 and replays(generator)
    storages = [recording.output.untyped_storage() for recording in graphs.kept.values()]
    storages += [buffer.untyped_storage() for buffer in graphs._arena._buffers.values()]
    assert sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) < 2 * 16 * 40_000 * 4
    torch.testing.assert_close(completions[7].logprobs, scored(model, [5], completions[7], 0.8)[1], atol=0.01, rtol=0)


def test_the_cache_fits_a_containers_memory():
    model = tiny("llama")  # a token's keys and values take 768 bytes
    with mock.patch.object(sizing, "memory_limit", lambda: 2 * 768 * 48):
        generator = Generator(model)
        assert_follows_the_forward(generator.generate(PROMPTS, **SAMPLED), model)
    assert generator._engine.runner.cache.size.pages == (3,)


@on_ranks(2)
def test_no_rank_captures_a_cuda_graph_unless_all_can(mesh):
    x, rank, cuda = torch.ones(1), mesh.get_local_rank(), mock.MagicMock()
    with mock.patch.object(graphs, "torch", mock.Mock(cuda=cuda)):
        captured = graphs.CudaGraphs([group_of(mesh)])
        captured.run(1, lambda: x.tolist() if rank else x)
        assert captured.run(2, lambda: x) is x
    assert captured.kept[1] is None and captured.kept[2] is not None
    assert not cuda.CUDAGraph().replay.called  # the warm-up has already advanced any recurrent state
    assert [call.kwargs["capture_error_mode"] for call in cuda.graph.call_args_list] == ["thread_local"]
