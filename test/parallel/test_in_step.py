"""Ranks stay in step, or the run says that they have not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import transformers
from support.helpers import MLP, assert_close, assert_equal, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks

from tpquant import comm, full_state_dict, parallelize, quantize_, rowwise_shard
from tpquant.comm.group import exchange, group_of

PLAN = {"up": "colwise", "down": "rowwise"}


def assert_ranks_agree(value, mesh):
    first, *others = exchange(value, group_of(mesh))
    assert all(other == first for other in others), (first, others)


def sharded_llama(mesh):
    return parallelize(tiny("llama", num_hidden_layers=1), mesh)


@on_ranks(2)
def test_sampling_leaves_equal_seeds_equal_and_others_apart(mesh):
    model = sharded_llama(mesh)
    model.generate(TOKENS[:1], do_sample=True, max_new_tokens=3)
    assert_ranks_agree(torch.randperm(20).tolist(), mesh)
    torch.manual_seed(mesh.get_local_rank())
    assert_ranks_agree(model.generate(TOKENS[:1], do_sample=True, max_new_tokens=3).tolist(), mesh)
    assert len(set(exchange(torch.rand(1).item(), group_of(mesh)))) == 2


@on_ranks(2)
def test_all_stop_when_one_ranks_time_is_up(mesh):
    model, is_late = sharded_llama(mesh), mesh.get_local_rank() == 1
    clock = mock.Mock(time=mock.Mock(side_effect=range(0, 10**6, 10 if is_late else 1)))
    with mock.patch("transformers.generation.stopping_criteria.time", clock):
        assert model.generate(TOKENS[:1], max_time=25, max_new_tokens=20).shape == (1, 10)
    criteria = [lambda ids, scores: torch.tensor([ids.shape[1] >= 9])] * is_late
    assert model.generate(TOKENS[:1], stopping_criteria=criteria, max_new_tokens=20).shape == (1, 9)


@on_ranks(2)
def test_generate_refuses_different_requests(mesh):
    model, rank = sharded_llama(mesh), mesh.get_local_rank()
    with pytest.raises(ValueError, match="the same inputs, but rank 1's"):
        model.generate(TOKENS[rank : rank + 1], max_new_tokens=2)
    with pytest.raises(ValueError, match="the same max_new_tokens"):
        model.generate(TOKENS, max_new_tokens=2 + rank)
    with pytest.raises(ValueError, match="the same inputs"):
        model.generate_batch([[5, 6 + rank]])
    model.generate(input_ids=TOKENS[:1], max_new_tokens=2, streamer=mock.Mock() if rank == 0 else None)


@on_ranks(2)
@pytest.mark.parametrize("wrap", [None, "training", "peft"])
def test_different_inputs_are_refused_by_name(mesh, wrap):
    model, rank = sharded_llama(mesh).train(wrap == "training"), mesh.get_local_rank()
    if wrap == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    one_off, embeds = TOKENS.clone(), varied(2, 7, 96)
    one_off[1, 5] += rank
    for name, inputs in [
        ("input_ids", {"input_ids": one_off}),
        ("input_ids", {"input_ids": TOKENS[:, rank:]}),
        ("labels", {"input_ids": TOKENS, "labels": one_off}),
        ("labels", {"input_ids": TOKENS, "labels": TOKENS if rank else None}),
        ("attention_mask", {"input_ids": TOKENS, "attention_mask": one_off == TOKENS}),
        ("inputs_embeds", {"inputs_embeds": embeds.roll(rank, 0)}),
        ("logits_to_keep", {"input_ids": TOKENS, "logits_to_keep": 1 + rank}),
    ]:
        with torch.set_grad_enabled(bool(wrap)), pytest.raises(RuntimeError, match=f"rank 1's {name} is not rank 0's"):
            model(**inputs)
    expected = tiny("llama", num_hidden_layers=1)(inputs_embeds=embeds).logits
    assert_close(model(inputs_embeds=embeds * (1 + rank * 1e-7)).logits, expected)  # hosts may round differently


@on_ranks(2)
def test_a_plan_may_split_the_input(mesh):
    whole, x = MLP(8, 40), varied(2, 6, 40)
    model = parallelize(torch.nn.Sequential(MLP(8, 40).down), mesh, {"0": "rowwise"})
    assert_close(model(x.chunk(2, -1)[mesh.get_local_rank()]), whole.down(x))


@on_ranks(2)
@pytest.mark.parametrize(
    "how", ["aot_eager", *(pytest.param(how, marks=pytest.mark.slow) for how in ("inductor", "module"))]
)
def test_compiled_code_is_checked_too(mesh, how):
    model, rank, x = parallelize(MLP(8, 40), mesh, PLAN), mesh.get_local_rank(), varied(3, 8)
    if how == "module":
        run = torch.compile(model.eval(), fullgraph=True, backend="aot_eager")
    else:
        run = torch.compile(lambda x: model(x), fullgraph=True, backend=how)
    with torch.set_grad_enabled(how != "module"):
        with pytest.raises(RuntimeError, match="rank 1's x is not rank 0's"):
            run(x + rank)
        assert_close(run(x), MLP(8, 40)(x))
        if rank == 1:  # it fails before its first collective, and goes on to the next batch
            hook = model.register_forward_pre_hook(lambda *unused: 1 / 0, prepend=True)
            with pytest.raises(ZeroDivisionError):
                model(x)
            hook.remove()
        with pytest.raises(RuntimeError, match=r"different inputs|out of step"):
            run(x + 1 + rank)
        assert_close(run(x), MLP(8, 40)(x))


@on_ranks(2)
def test_generate_batch_samples_the_same_tokens_everywhere(mesh):
    model = sharded_llama(mesh)
    torch.manual_seed(mesh.get_local_rank())
    sampling = transformers.GenerationConfig(do_sample=True, max_new_tokens=6, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = model.generate_batch(TOKENS.tolist(), sampling, sizes, progress_bar=False)
    tokens = [result.generated_tokens for result in results.values()]
    assert [len(generated) for generated in tokens] == [6, 6]
    assert_ranks_agree(tokens, mesh)


@on_ranks(2)
@torch.no_grad()
def test_a_second_thread_is_refused(mesh):
    model, inside, done = parallelize(MLP(8, 40), mesh, PLAN), threading.Event(), threading.Event()

    def pause(*unused):
        inside.set()
        done.wait(20)

    hook = model.up.register_forward_hook(pause)
    results = []
    thread = threading.Thread(target=lambda: results.append(model(varied(3, 8))))
    thread.start()
    inside.wait(20)
    with pytest.raises(RuntimeError, match="two threads"):
        model(varied(3, 8, seed=1))
    done.set(), thread.join(), hook.remove()
    assert_close(results[0].detach(), MLP(8, 40)(varied(3, 8)))
    # As if threads took turns under a lock, and another one came first on each rank.
    rank = mesh.get_local_rank()
    with ThreadPoolExecutor(1, f"request {rank}") as pool, pytest.raises(RuntimeError, match="another order"):
        pool.submit(model, varied(3, 8, seed=rank)).result()


@on_ranks(2)
@torch.no_grad()
@pytest.mark.parametrize("failing", ["model.embed_tokens", "model.layers.0.mlp"])
def test_after_a_caught_error_calls_raise_until_the_inputs_agree(mesh, failing):
    model, reference, rank = sharded_llama(mesh), tiny("llama", num_hidden_layers=1), mesh.get_local_rank()
    if rank == 1:
        hook = model.get_submodule(failing).register_forward_pre_hook(lambda *unused: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(TOKENS)
        hook.remove()
    for batch in range(3):
        with pytest.raises(RuntimeError, match="out of step"):
            model((TOKENS + batch + rank) % 101)
    for tokens in (TOKENS, TOKENS[:1]):
        assert_close(model(tokens).logits, reference(tokens).logits)


@on_ranks(2)
def test_a_rank_may_call_a_model_that_makes_no_collective(mesh):
    model = parallelize(torch.nn.Sequential(MLP(8, 40).up), mesh, {"0": "colwise"})
    if mesh.get_local_rank() == 0:
        with torch.no_grad():
            assert model(varied(3, 8)).shape == (3, 20)
    assert_equal(comm.all_reduce(torch.ones(1), mesh), torch.tensor([2.0]))


@on_ranks(2)
@pytest.mark.parametrize("preset", [None, "int4"])
def test_ranks_built_from_different_seeds_get_the_first_ones_weights(mesh, preset):
    def built(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.Linear(64, 4), torch.nn.BatchNorm1d(4)).eval()
        model[2].running_mean.normal_()
        return quantize_(model, preset) if preset else model

    rank, x = mesh.get_local_rank(), varied(3, 128)
    model = built(rank)
    with pytest.raises(ValueError, match="the plan is wrong"):
        parallelize(model, mesh, {"0": "colwise", "1": "local_rowwise"}, example_inputs=(x,))
    assert_equal(model(x), built(rank)(x))
    parallelize(model, mesh, {"0": "colwise", "1": "rowwise"}, example_inputs=(x,))
    assert_close(model(x), built(0)(x))
    model.load_state_dict(built(5).state_dict())
    assert_close(model(x), built(5)(x))
    assert_equal(full_state_dict(rowwise_shard(built(rank)[1], mesh))["bias"], built(0)[1].bias.detach())
