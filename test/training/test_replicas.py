"""What all ranks hold stays equal through training, or the run says why not."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import MLP, assert_close, assert_close_gradients, assert_equal, varied, with_reference
from models import TOKENS, tiny
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor

from tpquant import full_state_dict, parallelize
from tpquant.comm.group import exchange, group_of

PLAN, PACKED = {"up": "colwise", "down": "rowwise"}, {"up": "packed_colwise", "down": "packed_rowwise"}


def assert_same_on_all_ranks(tensors, mesh):
    first, *others = exchange([tensor.detach() for tensor in tensors], group_of(mesh))
    for other in others:
        assert_equal(other, first)


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(varied(5, 8)).square().sum() if isinstance(model, MLP) else model(TOKENS, labels=TOKENS).loss).backward()
        optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_on_unequal_heads(mesh, checkpointing):
    model = parallelize(tiny("gpt2"), mesh).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*different gradients")
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), steps=3)
    assert_same_on_all_ranks([weight for name, weight in model.named_parameters() if "ln_" in name], mesh)
    assert not torch.equal(model(TOKENS).logits, model(TOKENS).logits)


@on_ranks(2)
def test_a_norm_that_lacks_its_style_is_named(mesh):
    model = nn.Sequential(nn.LayerNorm(8), MLP(8, 40))
    parallelize(model, mesh, {"1": "sequence_gather", "1.up": "colwise", "1.down": "rowwise_scatter"})
    with pytest.warns(UserWarning, match=r"different gradients for 0\.weight, 0\.bias.*sequence_parallel"):
        model(varied(2, 6, 8).chunk(2, 1)[mesh.get_local_rank()]).square().sum().backward()


@on_ranks(2)
@pytest.mark.parametrize("target", ["lm_head", "down_proj"])
def test_an_adapter_follows_with_no_second_call(mesh, target):
    models = with_reference(tiny("llama", num_hidden_layers=1, tie_word_embeddings=False), "int8")
    parallelize(models[0], mesh)
    for model, seed in zip(models, (mesh.get_local_rank(), 0)):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=[target]))
        train(adapted, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), steps=2)
    assert_close_gradients(*models)


@on_ranks(2)
@pytest.mark.parametrize("plan", [PLAN, PACKED, {"up": "colwise_rep", "down": "rowwise_rep"}], ids=str)
def test_an_overflow_on_one_rank_skips_the_step_on_all(mesh, plan):
    model, reference = with_reference(MLP(8, 40), None)
    parallelize(model, mesh, plan)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 4.0)
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(varied(5, 8)).square().sum()).backward()
        if overflows and mesh.get_local_rank() == 1:
            grad = model.up.weight.grad
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.inf
        scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 2
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
    torch.testing.assert_close(full_state_dict(model), reference.state_dict())


@on_ranks(3)
@pytest.mark.parametrize("config", [None, "int8"])
@pytest.mark.parametrize(
    "plan",
    [PLAN, {"up": "colwise_rep", "down": "rowwise_rep"}, {"up": "colwise", "down": "rowwise_scatter"}],
    ids=["plain", "gathered", "scattered"],
)
def test_a_gradient_penalty(mesh, plan, config):
    model, reference = with_reference(MLP(8, 40), config)
    parallelize(model, mesh, plan)
    inputs = [varied(2, 5, 8).requires_grad_() for _ in range(2)]
    for own, x in zip((model, reference), inputs):
        (slope,) = torch.autograd.grad(own(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_close(*(x.grad for x in inputs), 1e-4)
    assert_close_gradients(model, reference)


@on_ranks(2)
def test_a_group_that_is_added_later_resumes_exactly(mesh, tmp_path):
    def started():
        model = parallelize(MLP(8, 40), mesh, PACKED)
        optimizer = torch.optim.Adam([model.down.bias], lr=0.1)
        train(model, optimizer)
        optimizer.add_param_group({"params": [model.up.weight, model.down.weight]})
        train(model, optimizer)
        return model, optimizer

    (model, optimizer), (resumed, resumed_optimizer) = started(), started()
    train(model, optimizer, steps=2)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path, process_group=mesh.get_group())
    dcp.load(
        state := get_optimizer_state_dict(resumed, resumed_optimizer),
        checkpoint_id=tmp_path,
        process_group=mesh.get_group(),
    )
    set_optimizer_state_dict(resumed, resumed_optimizer, state)
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    train(model, optimizer), train(resumed, resumed_optimizer)
    assert_equal(full_state_dict(resumed), full_state_dict(model))


@on_ranks(2)
def test_torchs_clipping_and_an_early_optimizer_get_warnings(mesh):
    model = MLP(8, 40)
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    parallelize(model, mesh, PACKED)
    with pytest.warns(UserWarning, match=r"holds up\.weight as it was before it was sharded"):
        train(model, early)
    with pytest.warns(UserWarning, match=r"use tpquant\.clip_grad_norm_"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.nn.utils.clip_grad_norm_([model.down.bias], 1.0)
