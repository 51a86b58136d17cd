"""Stock optimizers and checkpoints, on layouts that mix DTensors, uneven shards and repeated heads."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.helpers import assert_close, assert_close_gradients, assert_equal
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tpquant import clip_grad_norm_, full_state_dict, parallelize, quantize_for_training_


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, **options)


def train(model, optimizer, steps, clip=clip_grad_norm_):
    history = []
    for _ in range(steps):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        history.append(torch.stack([loss.detach(), clip(model, 0.5)]))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(history)


def torch_clip(model, max_norm):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def check_training(model, reference, **options):
    assert_close(train(model, adamw(model, **options), 3), train(reference, adamw(reference), 3, torch_clip), 1e-4)
    for name, value in full_state_dict(model).items():
        assert_close(value, reference.state_dict()[name], 1e-3)


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize(
    "family", quick_and_slow(["mistral", "mixtral"], ["llama", "qwen3", "mistral", "phi3", "mixtral"])
)
def test_adamw_and_clipping_follow_the_unsharded_run(mesh, family):
    reference = tiny(family, num_hidden_layers=1)
    check_training(parallelize(copy.deepcopy(reference), mesh), reference, foreach=mesh.size() == 2)


@on_ranks((2, 2))
def test_under_fsdp_too(mesh):
    reference = tiny("mistral", num_hidden_layers=1)
    check_training(fully_shard(parallelize(copy.deepcopy(reference), mesh["tp"]), mesh=mesh["dp"]), reference)


@on_ranks(2)
def test_evenly_split_experts_are_dtensors(mesh):
    reference = tiny("mixtral", num_hidden_layers=1)
    model = parallelize(copy.deepcopy(reference), mesh)
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert isinstance(model.model.layers[0].mlp.experts.down_proj.grad, DTensor)
    assert_close_gradients(model, reference)


def build(mesh):
    model = quantize_for_training_(tiny("llama", num_hidden_layers=1), "rowwise")
    model = model if mesh is None else parallelize(model, mesh)
    return model, adamw(model)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


@on_ranks(2, slow=[4])
def test_a_resumed_run_continues_the_same_curve(mesh, tmp_path):
    run = build(mesh)
    train(*run, 2)
    dcp.save(state_of(*run), checkpoint_id=tmp_path, process_group=mesh.get_group())
    torch.save([part.state_dict() for part in run], rank_file := tmp_path / f"{mesh.get_local_rank()}.pt")
    expected = train(*run, 2)

    for resumed_on in (mesh, None):
        resumed = build(resumed_on)
        state = state_of(*resumed)
        dcp.load(state, checkpoint_id=tmp_path, process_group=mesh.get_group())
        set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_equal(train(*resumed, 2), expected) if resumed_on else assert_close(train(*resumed, 2), expected, 1e-2)

    resumed = build(mesh)
    for part, state in zip(resumed, torch.load(rank_file, weights_only=False)):
        part.load_state_dict(state)
    assert_equal(train(*resumed, 2), expected)


@on_ranks(2)
def test_a_copied_model_and_a_compiled_step_get_the_hooks_too(mesh):
    model = copy.deepcopy(build(mesh)[0])
    weight = model.model.layers[0].self_attn.q_proj.weight
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer = torch.optim.AdamW([weight])
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert optimizer.state_dict()["state"][0]["exp_avg"].shape == (96, 96) != weight.shape
    with pytest.raises(NotImplementedError, match="Muon would take uneven"):
        torch.optim.Muon([weight]).step()
