"""The one attribute and the one `forward` that tpquant puts on a module."""

import copy
import pickle

import pytest
import torch
from support.helpers import assert_close, assert_equal
from support.ranks import on_ranks
from torch import nn

import tpquant
from tpquant.nn import dispatch
from tpquant.nn.rollback import restoring_on_error
from tpquant.nn.shallow_copy import shallow_copy
from tpquant.nn.state import ModuleState, state_of, update_state

PLAN = {"0": "colwise", "2": "rowwise"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8), nn.LayerNorm(8))


def trainer():
    return tpquant.invariant_(tpquant.quantize_for_training_(network(), "int8-exact"))


def inputs():
    return torch.linspace(-1, 2, 24).view(3, 8)


@on_ranks(2)
def test_a_module_gets_one_attribute_and_one_forward(mesh):
    model = tpquant.parallelize(trainer(), mesh, PLAN)
    for module, plain in zip(model.modules(), network().modules(), strict=True):
        added = vars(module).keys() - vars(plain).keys() - {"_hf_tp_plan"}  # that one is peft's
        assert added == {"_tpquant", "forward"}
    assert all(type(layer.forward) is dispatch.Dispatcher for layer in model)
    assert_equal(model(inputs()), trainer()(inputs()))
    assert_equal(torch.compile(model, backend="eager", fullgraph=True)(inputs()), trainer()(inputs()))


@on_ranks(2)
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "shallow"])
def test_a_copy_runs_its_own_modules(mesh, how):
    model = tpquant.parallelize(trainer(), mesh, PLAN)
    copiers = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "shallow": shallow_copy}
    other, expected = copiers[how](model), model(inputs())
    assert state_of(other[0]).site.module is other[0]
    dispatch.set_forward(model[3], lambda module, x: x * 0)
    assert not model(inputs()).any()
    assert_equal(other(inputs()), expected)


@on_ranks(2)
@pytest.mark.parametrize("is_replaced_first", [False, True])
def test_a_style_keeps_a_forward_that_another_library_set(mesh, is_replaced_first):
    model = tpquant.invariant_(network()) if is_replaced_first else network()
    expected, inner, calls = 2 * model(inputs()), model[3].forward, []
    model[3].forward = lambda x: calls.append(x) or 2 * inner(x)
    tpquant.parallelize(model, mesh, PLAN | {"3": "replicated_with_grad_allreduce"})
    calls.clear()
    assert_close(model(inputs()), expected)
    assert len(calls) == 1


def test_undoing_every_change_leaves_no_trace():
    layer = nn.Linear(2, 2)
    before = dict(vars(layer))
    dispatch.set_forward(layer, lambda module, x: x)
    dispatch.set_linear_fn(layer, lambda x, weight, bias, tp: -x)
    dispatch.set_forward(layer, None)
    assert_equal(layer(torch.ones(2)), -torch.ones(2))
    dispatch.set_linear_fn(layer, None)
    assert vars(layer) == before


def test_a_rollback_restores_the_state():
    model = trainer()
    before = [state_of(module) for module in model.modules()]
    with pytest.raises(KeyError), restoring_on_error(model):
        tpquant.quantize_for_training_(model, "tensorwise")
        raise KeyError
    assert [state_of(module) for module in model.modules()] == before


def test_a_model_that_was_only_loaded_pickles_without_tpquant():
    layer, origin = nn.Linear(2, 2), ("folder", {}, True)
    update_state(layer, origin=origin)
    assert b"tpquant." not in pickle.dumps(layer)
    assert state_of(pickle.loads(pickle.dumps(layer))) == ModuleState(origin=origin)
