"""Layers that are alike are traced once, those that only look alike are not, and no trace outlives planning."""

import contextlib
import contextvars
import dataclasses
import gc
import logging
import threading
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from support import zoo
from support.models import TOKENS, tiny
from support.plans import described, plan_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

from tpquant import parallelize
from tpquant.parallel.plan.trace.dry_run import DryRun
from tpquant.parallel.plan.trace.local_run import Way
from tpquant.parallel.plan.trace.tape import Tape

WRITTEN = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}
ODD = 4  # of seven layers, one that would not be traced


def gpt(depth):
    model = zoo.SmallGPT()
    model.h = nn.ModuleList(zoo.Block(zoo.FusedAttention) for _ in range(depth))
    for place, block in enumerate(model.h):
        block.attn.layer_id = place
    return model


def llama(depth):
    return tiny("llama", num_hidden_layers=depth)


@contextlib.contextmanager
def dry_runs():
    """Yields a list that gets each dry run that is made meanwhile."""
    runs, init = [], DryRun.__init__
    with mock.patch.object(DryRun, "__init__", lambda self, *args: runs.append(self) or init(self, *args)):
        yield runs


@pytest.mark.parametrize(("make", "spec"), [(llama, None), (llama, "auto"), (gpt, "auto")])
def test_the_work_of_tracing_does_not_grow_with_depth(make, spec):
    work = {}
    for depth in (4, 32):
        with dry_runs() as runs:
            plan = plan_of(make(depth), spec)
        assert len(plan.cuts) == 2 * depth and {cut.way for cut in plan.cuts} == {Way.LOCAL}
        (tape,) = (run for run in runs if isinstance(run, Tape))  # a trial records nothing
        layer_calls = sum(count for run in runs for name, count in run.calls.items() if name not in plan.repeats)
        copied = sum(len(list(run.model.named_modules())) - len(plan.repeats) for run in runs)
        work[depth] = len(tape.ops), layer_calls, copied
    assert min(work[4]) > 10 and work[32] == work[4]


_PATTERN = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 3}
FAMILIES = ["gpt2", "bloom", "mixtral", "qwen3", "phi3", "gemma2", "gpt_oss"]


@pytest.mark.parametrize("family", quick_and_slow(["bloom", "gemma2"], FAMILIES))
def test_a_repeat_gets_the_plan_that_a_trace_would_give(family):
    model = tiny(family, num_hidden_layers=9, **_PATTERN if family in ("gemma2", "gpt_oss") else {})
    plan = plan_of(model, None, 3)
    assert plan.repeats and described(plan) == described(plan_of(model, None, 3, traces_every_layer=True))


class Layer(nn.Module):
    """It mixes its 24 hidden features within each of `num_heads` groups, unless `body` does something else."""

    def __init__(self, index, body, shared):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8)
        self.index, self.body, self.shared, self.num_heads, self.penalty = index, body, shared, 4, 0
        self.register_buffer("order", torch.arange(24))

    def forward(self, x, extra=None):
        hidden = self.body(self, self.act(self.up(x)), extra)
        return x + self.down(hidden), hidden


def by_heads(self, h, extra):
    return h.unflatten(-1, (self.num_heads, -1)).softmax(-1).flatten(-2)


def call(stack, place, layer, x, state):
    return layer(x)[0]


class Stack(nn.Module):
    """`step` calls one layer."""

    def __init__(self, body=by_heads, step=call, change=None):
        super().__init__()
        self.shared, self.step = types.SimpleNamespace(groups=4), step
        self.layers = nn.ModuleList(Layer(place, body, self.shared) for place in range(7))
        if change:
            change(self, self.layers[ODD])

    def forward(self, x):
        state = {}
        for place, layer in enumerate(self.layers):
            x = self.step(self, place, layer, x, state)
        return x


def in_groups(h, count):
    return h.unflatten(-1, (count, -1)).softmax(-1).flatten(-2)


def groups_at(place):
    return 1 + 3 * (place != ODD)


GLOBAL = {"groups": 4}


def sets_a_global(stack, place, layer, x, state):
    GLOBAL["groups"] = groups_at(place)
    return layer(x)[0]


def sets_a_shared_object(stack, place, layer, x, state):
    stack.shared.groups = groups_at(place)
    return layer(x)[0]


def sets_an_attribute(stack, place, layer, x, state):
    if place == ODD:
        layer.groups = 1
    return layer(x)[0]


def uses_one_hidden_state(stack, place, layer, x, state):
    x, hidden = layer(x)
    return x + hidden.square().mean() if place == ODD else x


def passes_the_hidden_state_on(stack, place, layer, x, state):
    x, state["hidden"] = layer(x, state.get("hidden", 0))
    return x


def keeps_a_penalty(self, h, extra):
    self.penalty = h.square().mean()
    return h


def counts_its_calls(self, h, extra):
    extra["calls"] = extra.get("calls", 0) + 1
    return in_groups(h, 1 + 3 * (extra["calls"] != ODD + 1))


def holds_a_part(stack, layer):
    stack.aside = [layer.up]


def order_at(place):
    return torch.arange(24).roll(5 * (place == ODD))


class Settings:
    groups = 4


VARIABLE, PER_THREAD, ARRAY, BY_LAYER = contextvars.ContextVar("groups"), threading.local(), np.array([4]), {}


def setting(put):
    def step(stack, place, layer, x, state):
        put(groups_at(place))
        return layer(x)[0]

    return step


def fills_a_table(stack, place, layer, x, state):
    BY_LAYER.update({layer: groups_at(place) for place, layer in enumerate(stack.layers)})
    return layer(x)[0]


LOOK_ALIKE = {
    "a class attribute": {
        "body": lambda self, h, _: in_groups(h, Settings.groups),
        "step": setting(lambda groups: setattr(Settings, "groups", groups)),
    },
    "a context variable": {"body": lambda self, h, _: in_groups(h, VARIABLE.get()), "step": setting(VARIABLE.set)},
    "a thread's variable": {
        "body": lambda self, h, _: in_groups(h, PER_THREAD.groups),
        "step": setting(lambda groups: setattr(PER_THREAD, "groups", groups)),
    },
    "an array": {"body": lambda self, h, _: in_groups(h, int(ARRAY[0])), "step": setting(ARRAY.fill)},
    "a table of layers": {"body": lambda self, h, _: in_groups(h, BY_LAYER[self]), "step": fills_a_table},
    "a parameter's attribute": {
        "body": lambda self, h, _: in_groups(h, getattr(self.up.weight, "groups", 4)),
        "change": lambda stack, layer: setattr(layer.up.weight, "groups", 1),
    },
    "an attribute": {"change": lambda stack, layer: setattr(layer, "num_heads", 1)},
    "a function": {"change": lambda stack, layer: setattr(layer, "body", lambda self, h, _: h.cumsum(-1))},
    "a class": {"change": lambda stack, layer: setattr(layer, "act", nn.Softmax(-1))},
    "a buffer": {
        "body": lambda self, h, _: h[..., self.order],
        "change": lambda stack, layer: layer.order.copy_(order_at(ODD)),
    },
    "a hook": {"change": lambda stack, layer: layer.act.register_forward_hook(lambda m, args, h: h.softmax(-1))},
    "a shared weight": {"change": lambda stack, layer: setattr(layer.up, "weight", stack.layers[2].up.weight)},
    "its index": {"body": lambda self, h, _: in_groups(h, 1 + 3 * (self.index != ODD))},
    "a number that it is given": {
        "body": lambda self, h, extra: in_groups(h, extra),
        "step": lambda stack, place, layer, x, _: layer(x, groups_at(place))[0],
    },
    "a tensor that it is given": {
        "body": lambda self, h, extra: h[..., extra],
        "step": lambda stack, place, layer, x, _: layer(x, order_at(place))[0],
    },
    "a global": {"body": lambda self, h, _: in_groups(h, GLOBAL["groups"]), "step": sets_a_global},
    "a shared object": {"body": lambda self, h, _: in_groups(h, self.shared.groups), "step": sets_a_shared_object},
    "an attribute that is set": {
        "body": lambda self, h, _: in_groups(h, getattr(self, "groups", 4)),
        "step": sets_an_attribute,
    },
    "an output that is used": {"step": uses_one_hidden_state},
    "values that pass on": {"body": lambda self, h, extra: h + extra, "step": passes_the_hidden_state_on},
    "state in an argument": {
        "body": counts_its_calls,
        "step": lambda stack, place, layer, x, state: layer(x, state)[0],
    },
    "state in an attribute": {
        "body": keeps_a_penalty,
        "step": lambda stack, place, layer, x, _: layer(x)[0] + layer.penalty,
    },
    "a part that is called": {
        "step": lambda stack, place, layer, x, _: layer(x)[0] + stack.layers[ODD].up(x).mean(),
    },
    "a part that is held": {
        "step": lambda stack, place, layer, x, _: layer(x)[0] + stack.aside[0](x).mean(),
        "change": holds_a_part,
    },
    "a head count that is read": {
        "step": lambda stack, place, layer, x, _: layer(x)[0] / stack.layers[ODD].num_heads,
    },
    "a call that is left out": {"step": lambda stack, place, layer, x, _: x if place == ODD else layer(x)[0]},
}


def test_the_odd_layer_would_not_be_traced():
    for spec in ("auto", WRITTEN):
        plan = plan_of(Stack(), spec)
        assert plan.repeats == {f"layers.{place}": "layers.1" for place in (2, 3, ODD, 5)}
        assert [cut.way for cut in plan.cuts] == [Way.LOCAL] * 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spec", ["auto", pytest.param(WRITTEN, marks=pytest.mark.slow)], ids=["found", "written"])
@pytest.mark.parametrize("name", LOOK_ALIKE)
def test_a_layer_that_only_looks_alike_gets_its_own_plan(name, spec):
    def outcome(**options):
        try:
            return described(plan_of(Stack(**LOOK_ALIKE[name]), spec, **options))
        except ValueError as error:
            return str(error)

    traced = outcome(traces_every_layer=True)
    is_harmless = name == "a shared weight" and spec is WRITTEN  # both holders are told to split it alike
    assert (traced == described(plan_of(Stack(), spec))) == is_harmless
    assert outcome() == traced


@on_ranks(2)
@pytest.mark.slow
def test_look_alike_layers_compute_what_they_did(mesh):
    x = torch.randn(3, 8)
    for name, options in [("none", {}), *LOOK_ALIKE.items()]:
        whole, model = Stack(**options), Stack(**options)  # `deepcopy` would drop a parameter's attributes
        model.load_state_dict(whole.state_dict())
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            parallelize(model, mesh, "auto")
            torch.testing.assert_close(model(x), whole(x), rtol=1e-4, atol=1e-4, msg=name)


def test_a_written_plan_may_differ_from_layer_to_layer():
    spec = {key.replace("*", str(place)): style for key, style in WRITTEN.items() for place in range(7) if place != ODD}
    plan = plan_of(Stack(), spec)
    assert sorted(cut.block for cut in plan.cuts) == [f"layers.{place}" for place in range(7) if place != ODD]


def test_pairs_that_reach_from_one_layer_into_the_next():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(8)))
    plan = plan_of(model, "auto")
    assert len(plan.cuts) == 4 and described(plan) == described(plan_of(model, "auto", traces_every_layer=True))


def test_a_plan_cannot_be_changed_and_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "tpquant"):
        plan = plan_of(Stack(), "auto")
    assert caplog.messages[0] == "planned Stack for 2 ranks: 21 parameters split, 7 pairs on local shares, 0 padded"
    assert caplog.messages[1:] == ["layers.*.up: colwise", "layers.*.down: rowwise"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.cuts = ()
    for table in (plan.styles, plan.resolved.layouts):
        with pytest.raises(TypeError):
            table["layers"] = None


@contextlib.contextmanager
def no_garbage_collection():
    gc.disable()
    try:
        with mock.patch.object(gc, "collect"):
            yield
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [lambda: llama(4), lambda: gpt(4), lambda: Stack(**LOOK_ALIKE["its index"])])
def test_the_trace_is_freed_where_planning_ends(make):
    model = make()
    with no_garbage_collection():
        with dry_runs() as runs:
            plan = plan_of(model, "auto")
        parts = [weakref.ref(part) for run in runs for part in (run, *run.model.modules(), *run.model.parameters())]
        runs.clear()
        assert plan.cuts and len(parts) > 50 and [part() for part in parts if part() is not None] == []


@on_ranks(2)
def test_a_check_leaves_no_whole_weight_alive(mesh):
    model = llama(4)
    whole = [weakref.ref(layer.mlp.up_proj.weight.untyped_storage()) for layer in model.model.layers]
    with no_garbage_collection():
        parallelize(model, mesh, example_inputs=(TOKENS,))
        assert [storage() is None for storage in whole] == [True] * 4
