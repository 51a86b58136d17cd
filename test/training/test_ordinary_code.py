"""Everyday torch and peft recipes on ranks give the unsharded result, or raise."""

import copy
import io

import pytest
import torch
from support.helpers import MLP, assert_close, assert_close_gradients, assert_equal, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from torch import nn

from tpquant import comm, full_state_dict, parallelize, styles
from tpquant.comm.group import exchange, group_of

PLAN = {"up": "colwise", "down": "rowwise"}


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss


def llamas(mesh):
    whole = tiny("llama", num_hidden_layers=1)
    return parallelize(copy.deepcopy(whole), mesh), whole


@on_ranks(3)
def test_gradients_from_before_sharding_are_kept(mesh):
    model = tiny("llama", num_hidden_layers=1, mlp_bias=True)
    whole = copy.deepcopy(model)
    loss_of(model).backward()
    loss_of(parallelize(model, mesh)).backward()
    (2 * loss_of(whole)).backward()
    assert_close_gradients(model, whole)


@on_ranks(2)
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_is_not_dropped(mesh, register):
    model = MLP(8, 40)
    getattr(model.down.bias, register)(lambda x: None)
    with pytest.raises(ValueError, match=r"down\.bias has a gradient hook"):
        parallelize(model, mesh, PLAN)


@on_ranks(2)
def test_a_parameter_keeps_its_attributes(mesh):
    model = MLP(8, 40)
    model.up.weight.no_weight_decay = model.down.bias.no_weight_decay = True
    tagged = [name for name, p in parallelize(model, mesh, PLAN).named_parameters() if hasattr(p, "no_weight_decay")]
    assert tagged == ["up.weight", "down.bias"]


@on_ranks(2)
def test_a_copy_of_an_early_optimizer_trains_the_copy_of_the_model(mesh):
    model, whole = MLP(8, 40), MLP(8, 40)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model, optimizer = copy.deepcopy((parallelize(model, mesh, PLAN), optimizer))
    for trained, stepper in [(model, optimizer), (whole, torch.optim.SGD(whole.parameters(), 0.01))]:
        trained(varied(3, 8)).sum().backward()
        stepper.step()
    torch.testing.assert_close(dict(full_state_dict(model)), dict(whole.state_dict()))


@on_ranks(3)
def test_the_norm_of_gradients_that_autograd_returns(mesh):
    norms = [
        nn.utils.get_total_norm(torch.autograd.grad(loss_of(model), [*model.parameters()])) for model in llamas(mesh)
    ]
    assert_close(*norms)


@on_ranks(3)
def test_clipping_by_value(mesh):
    models = llamas(mesh)
    for model in models:
        loss_of(model).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    assert_close_gradients(*models)


@on_ranks(2)
@torch.no_grad()
def test_dropout_alone_in_training_mode(mesh):
    model = nn.Sequential(nn.Linear(8, 128), nn.Dropout(), nn.Linear(128, 8), nn.Dropout())
    parallelize(model, mesh, {"0": "colwise", "2": "rowwise"}).eval()
    masks, x = [], varied(4, 8)
    plain = model(x)
    model[1].register_forward_hook(lambda module, args, out: masks.append(out != 0))
    model[1].train(), model[3].train()
    torch.manual_seed(mesh.get_local_rank())
    out = model(x)
    assert type(out) is torch.Tensor
    assert_equal(*comm.all_gather(out[None], mesh))
    first, second = exchange(masks[0].tolist(), group_of(mesh))
    assert first != second
    assert_equal(model.eval()(x), plain)


@on_ranks(2)
def test_another_ranks_pickle_is_refused(mesh):
    torch.save(parallelize(MLP(8, 40), mesh, PLAN), file := io.BytesIO())
    others = exchange(file.getvalue(), group_of(mesh))[1 - mesh.get_local_rank()]
    with pytest.raises(RuntimeError, match="holds the shards of rank"):
        torch.load(io.BytesIO(others), weights_only=False)


@on_ranks(2)
def test_a_style_that_names_no_parameter_is_refused(mesh):
    class Mistyped(styles.Style):
        def layouts(self, module, splitter):
            return {"wieght": splitter.layout(0, 40)}

    with pytest.raises(ValueError, match="'wieght', which is not a parameter of Linear"):
        parallelize(MLP(8, 40), mesh, {"up": Mistyped()})
