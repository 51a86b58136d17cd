"""Experts of every layout: split, whole on each rank, and with tokens that travel to them."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.helpers import assert_close, assert_equal, assert_same_state, varied
from support.models import TOKENS, prefill_and_decode, tiny
from support.plans import costs_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import Generator, full_state_dict, parallelize, quantize_
from tpquant._support import torch_private
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.comm import collectives
from tpquant.comm.group import group_of
from tpquant.comm.transport import recording
from tpquant.nn import modules
from tpquant.parallel.state.state_dict import gather

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 40}
MODELS = {
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3},
    "mixtral": {"num_local_experts": 2},  # fewer than there are ranks
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 5, "intermediate_size_mlp": 32, "head_dim": 16},
}


def model_of(family):
    model = tiny(family, **_HEADS | MODELS[family])
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 if "experts" in name or "router" in name else 0
    return model


def mixture_of(family):
    """The router and the experts of one layer."""
    return next(block for block in model_of(family).modules() if any(map(modules.is_experts, block.children())))


def first(out):
    return out[0] if isinstance(out, tuple) else out


def assert_same_gradients(model, whole, only=""):
    expected = {name: value.grad for name, value in whole.named_parameters() if only in name and value.grad is not None}
    assert any("experts" in name for name in expected)
    for name, gradient in expected.items():
        slot = modules.slot_named(model, name)
        torch.testing.assert_close(gather(slot.get().grad, slot), gradient, rtol=1e-3, atol=1e-4, msg=name)


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("family", quick_and_slow(["gpt_oss"], MODELS))
def test_floats_and_their_gradients(mesh, family, expert_parallel):
    whole = model_of(family)
    model = parallelize(copy.deepcopy(whole), mesh, expert_parallel=expert_parallel)
    assert_close(prefill_and_decode(model), prefill_and_decode(whole), 1e-4)
    for each in (model, whole):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_same_gradients(model, whole)


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("style", ["split_experts", "whole_experts", "dispatched_experts"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_exact_preset_keeps_its_bits(mesh, style, dtype):
    for family in MODELS:
        whole = quantize_(mixture_of(family).to(dtype), "int8-exact")
        whole.experts.act_fn = nn.ReLU()  # whose bits do not depend on where an element lies
        model = parallelize(copy.deepcopy(whole), mesh, {"experts": style})
        assert isinstance(torch_private.stored_local(model.experts.down_proj), tpquant.QuantizedTensor)
        for tokens in (1, 9):
            x = torch.randn(1, tokens, 96, dtype=dtype)
            is_smooth = family == "gpt_oss" and style == "split_experts"  # it has a sigmoid of its own
            (assert_close if is_smooth else assert_equal)(first(model(x)).detach(), first(whole(x)).detach())


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("family", MODELS)
def test_each_rank_has_tokens_of_its_own(mesh, family):
    whole, rank = mixture_of(family), mesh.get_local_rank()
    model = parallelize(copy.deepcopy(whole), mesh, {}, expert_parallel=True)
    counts = [4, 0, 7, 1][: mesh.size()] if family != "llama4_text" else [4, 1, 7, 1][: mesh.size()]
    everyones = torch.randn(1, sum(counts), 96, requires_grad=True)
    local_tokens = everyones.detach().split(counts, 1)[rank].clone().requires_grad_()
    out, expected = first(model(local_tokens)).view(local_tokens.shape), first(whole(everyones)).view(everyones.shape)
    assert_close(out.detach(), expected.split(counts, 1)[rank], 1e-4)
    for each in (out, expected):
        each.square().sum().div(100).backward()
    assert_close(local_tokens.grad, everyones.grad.split(counts, 1)[rank], 1e-4)
    assert_same_gradients(model, whole, only="experts.")


class TokenSplit(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(96), mixture_of("qwen3_moe")

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@on_ranks(2)
def test_sequence_parallelism_sends_tokens_to_their_experts(mesh):
    whole, x = TokenSplit(), torch.randn(2, 5, 96)
    plan = {"norm": "sequence_parallel", "mlp.gate": "replicated_with_grad_allreduce"}
    model = parallelize(copy.deepcopy(whole), mesh, plan, expert_parallel=True, example_inputs=(x,))
    with recording() as sent:
        out = model(x.chunk(2, 1)[mesh.get_local_rank()])
    assert [transfer.kind for transfer in sent] == ["all_gather", "all_to_all", "all_to_all"]
    for each in (out, whole(x)):
        each.square().sum().div(100).backward()
    assert_same_gradients(model, whole)


@on_ranks(3)
def test_an_uneven_all_to_all_and_its_backward(mesh):
    rank, counts = mesh.get_local_rank(), [[2, 0, 1], [0, 0, 0], [3, 0, 4]]
    everyones = [varied(sum(sent), 3, seed=sender) for sender, sent in enumerate(counts)]
    x = everyones[rank].clone().requires_grad_()
    out = collectives.all_to_all(x, counts[rank], [sent[rank] for sent in counts], group_of(mesh))
    assert_equal(out.detach(), torch.cat([rows.split(sent)[rank] for rows, sent in zip(everyones, counts)]))
    out.backward(torch.full_like(out, rank))
    assert_equal(x.grad[:, 0], torch.arange(3.0).repeat_interleave(torch.tensor(counts[rank])))


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["qwen3_moe"], ["qwen3_moe", "mixtral"]))
def test_a_generator_and_a_trainer_agree(mesh, family):
    whole, prompts = quantize_(model_of(family), "int8-exact"), [[5, 9, 33], [7] * 11]
    model = parallelize(copy.deepcopy(whole), mesh, expert_parallel=True)
    trainer = tpquant.invariant_(tpquant.quantize_for_training_(model_of(family), "int8-exact"))
    parallelize(trainer, mesh, expert_parallel=True)
    results = [Generator(each).generate(prompts, 6, temperature=1.0, seeds=[1, 2]) for each in (model, whole)]
    for prompt, ours, expected in zip(prompts, *results, strict=True):
        assert ours.token_ids == expected.token_ids
        assert_equal(ours.logprobs, expected.logprobs)
        tokens = torch.tensor(prompt + ours.token_ids)
        trained = tpquant.logprobs(trainer(tokens[None]).logits[0, len(prompt) - 1 : -1], tokens[len(prompt) :])
        assert_equal(trained.detach(), ours.logprobs)
        trained.sum().backward()


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["llama4_text"], MODELS))
def test_saving_loading_and_updating_across_layouts(mesh, family, tmp_path):
    floats = model_of(family)
    if mesh.get_local_rank() == 0:
        floats.save_pretrained(tmp_path / "floats")
    dist.barrier(mesh.get_group())
    expected = quantize_(copy.deepcopy(floats), "fp8-block").state_dict()
    model = tpquant.load(tmp_path / "floats", mesh, "fp8-block", expert_parallel=True)
    assert_same_state(full_state_dict(model), expected)
    for step, expert_parallel in enumerate([False, True]):
        tpquant.save(model, tmp_path / str(step))
        model = tpquant.load(tmp_path / str(step), mesh, expert_parallel=expert_parallel)
        assert_same_state(full_state_dict(model), expected)
    for parameter in floats.parameters():
        parameter.data.mul_(1.5).add_(0.01)
    tpquant.update_weights_(model, parallelize(copy.deepcopy(floats), mesh).state_dict())
    assert_same_state(full_state_dict(model), quantize_(floats, "fp8-block").state_dict())


@on_ranks(2)
def test_a_rank_reads_only_its_experts(mesh, tmp_path):
    if mesh.get_local_rank() == 0:
        model_of("qwen3_moe").save_pretrained(tmp_path)
    dist.barrier(mesh.get_group())
    read, seen = Entry.read, set()

    def watched(entry, ranges):
        part = read(entry, ranges)
        seen.update([entry.name.split(".")[5]] if ".experts." in entry.name and part.numel() else [])
        return part

    with mock.patch.object(Entry, "read", watched):
        tpquant.load(tmp_path, mesh, "int8", expert_parallel=True)
    assert seen == [{"0", "1", "2"}, {"3", "4"}][mesh.get_local_rank()]


@on_ranks(2)
@pytest.mark.parametrize("preset", quick_and_slow(["int8-exact"], ["int8-exact", "int8", None]))
@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("family", quick_and_slow(["qwen3_moe"], MODELS))
def test_the_reported_traffic_is_true(mesh, preset, expert_parallel, family):
    model = quantize_(model_of(family), preset) if preset else model_of(family)
    reported = costs_of(model, 2, [7], expert_parallel).transfers[7]
    parallelize(model, mesh, expert_parallel=expert_parallel)
    with recording() as sent, torch.no_grad():
        model(TOKENS[:1])
    assert sent
    assert mesh.get_local_rank() or sorted(map(str, sent)) == sorted(map(str, reported)), family


@on_ranks(2)
def test_transformers_own_expert_plan_and_a_model_without_experts(mesh):
    whole = model_of("gpt_oss")
    model = copy.deepcopy(whole)
    parallelize(model.model, mesh, whole.config.base_model_ep_plan)
    tokens = TOKENS[mesh.get_local_rank()][None]
    assert_close(model(tokens).logits.detach(), whole(tokens).logits, 1e-4)
    with pytest.raises(ValueError, match="has none"):
        parallelize(tiny("llama"), mesh, expert_parallel=True)


@on_ranks(2)
def test_whole_experts_compile(mesh):
    model = parallelize(quantize_(mixture_of("gpt_oss"), "int8-exact"), mesh, {"experts": "whole_experts"})
    x = torch.randn(1, 4, 96)
    with torch.no_grad():
        assert_equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x)[0], model(x)[0])
