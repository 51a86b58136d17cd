"""Code that could tell a share from the whole width without the rowwise layer's input showing it."""

import copy
import json
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.plans import plan_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import tpquant
from tpquant import parallelize
from tpquant.cli import plan as plan_command
from tpquant.comm.transport import recording
from tpquant.nn.state import state_of
from tpquant.parallel.plan.trace.local_run import Way

WRITTEN = {"up": "colwise", "down": "rowwise"}


class Block(nn.Module):
    """Four heads of six features. `body` is its forward pass."""

    def __init__(self, body):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(8, 24), nn.Linear(24, 8), nn.Dropout(0.0)
        self.body, self.num_heads, self.flag, self.log, self.penalty = body, 4, False, [], None
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x, mask=None, extras=None):
        return self.body(self, x, mask, extras)


def heads(self, x):
    return self.up(x).unflatten(-1, (self.num_heads, -1)).softmax(-1).flatten(-2)


def by_size(self, x, *_):
    h = self.up(x).relu()
    return self.down(h) / h.size(-1)


def residual_by_size(self, x, *_):
    h = self.up(x)
    return self.down(h) + x / math.sqrt(h.shape[-1])


def by_heads(self, x, *_):
    return self.down(heads(self, x)) / self.num_heads


def by_weight_shape(self, x, *_):
    return self.down(self.up(x)) / self.down.weight.shape[1]


def returns_a_number(self, x, *_):
    h = self.up(x)
    return self.down(h), h.size(-1)


def keeps_a_scaled_output(self, x, *_):
    h = self.up(x)
    out = self.down(h)
    self.penalty = out.sum() / h.size(-1)
    return out


def in_an_attribute(self, x, *_):
    h = self.up(x)
    self.penalty = h.abs().sum(-1).mean()
    return self.down(h)


def in_a_buffer(self, x, *_):
    h = self.up(x)
    self.mean.lerp_(h.detach().mean(), 0.5)
    return self.down(h)


def in_a_list(self, x, *_):
    h = self.up(x)
    self.log.append({"hidden": h})
    return self.down(h)


def as_a_number(self, x, *_):
    h = self.up(x)
    self.log += [h.max().item(), *h.detach().flatten().tolist()]
    return self.down(h)


def as_a_count(self, x, *_):
    h = self.up(x)
    return self.down(h) * len(h[h > 0])


def as_an_output(self, x, *_):
    h = self.up(x)
    return self.down(h), {"loss": h.square().mean()}


def in_an_argument(self, x, mask, extras):
    h = self.up(x)
    if extras is not None:
        extras.append(h)
    return self.down(h)


def in_training(self, x, *_):
    h = self.up(x)
    if self.training:
        h = h / h.abs().sum(-1, keepdim=True)
    return self.down(h)


def on_a_value(self, x, *_):
    h = self.up(x)
    if x.abs().max() > 20:
        h = h - h.mean(-1, keepdim=True)
    return self.down(h)


def on_a_flag(self, x, *_):
    h = self.up(x)
    return self.down(h.softmax(-1) if self.flag else h)


def on_an_argument(self, x, mask, _):
    h = self.up(x)
    if mask is None:
        return self.down(h)
    return self.down(F.normalize(h * mask, dim=-1))


def on_the_length(self, x, *_):
    h = self.up(x)
    width = h.shape[-1]
    out = self.down(h)
    for _ in range(x.shape[-2] // 16):
        out = out / width
    return out


def on_the_size(self, x, *_):
    h = self.up(x)
    out = self.down(h)
    if h.numel() > 900:
        out = out * 2
    return out


def heads_on_a_flag(self, x, *_):
    return self.down(heads(self, x)) / (self.num_heads if self.flag else 1)


def dim_on_a_flag(self, x, *_):
    return self.down(self.up(x).softmax(-1 if self.flag else 0))


def another_use_of_a_layer(self, x, *_):
    if self.flag:
        return self.up(x).sum(-1)
    return self.down(self.up(x))


def a_norm_on_a_flag(self, x, *_):
    h = self.up(x)
    norm = h.norm(dim=-1, keepdim=True)
    if self.flag:
        h = h / norm
    return self.down(h)


def the_input_on_a_flag(self, x, *_):
    h = self.up(x)
    if self.flag:
        h = h * x[..., :1]
    return self.down(h)


def from_a_table(self, x, *_):
    return self.down([torch.relu, lambda h: h.cumsum(-1)][self.flag](self.up(x)))


class CenteredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(-1, keepdim=True)


def in_the_backward_pass(self, x, *_):
    return self.down(CenteredGradient.apply(self.up(x)))


def harmless(self, x, mask, _):
    h = self.up(x)
    if h.ndim > 3 or h.size(0) > 100:
        raise ValueError(f"unexpected shape {h.shape}")
    if mask is not None:
        h = h.masked_fill(mask[..., :1] > 0, 0) + mask.to(h.dtype)
    if self.training:
        h = self.drop(F.dropout(h, 0.0))
    h = h.tanh() if self.flag else h
    out = self.down(h)
    if self.flag and h.shape[0] > 1:
        out = out.softmax(-1)
    return out


_defined = {}
exec("def f(self, x, *_):\n h = self.up(x)\n return self.down(h.softmax(-1) if self.flag else h)", _defined)

NUMBERS = [by_size, residual_by_size, by_heads, by_weight_shape, returns_a_number, keeps_a_scaled_output]
ESCAPES = [in_an_attribute, in_a_buffer, in_a_list, as_a_number, as_a_count, as_an_output, in_an_argument]
BRANCHES = [in_training, on_a_value, on_a_flag, on_an_argument, on_the_length, on_the_size, heads_on_a_flag]
BRANCHES += [dim_on_a_flag, another_use_of_a_layer, from_a_table, in_the_backward_pass, _defined["f"]]
BRANCHES += [a_norm_on_a_flag, the_input_on_a_flag]


def all_that_shows(model, call=None):
    """On the path that a trace takes, and on all the others at once."""
    seen, generator = [], torch.Generator().manual_seed(0)
    for is_other in (False, True):
        x = torch.randn(2, 20 if is_other else 3, 8, generator=generator) * (10 if is_other else 1)
        mask, extras = (x[..., :1], []) if is_other else (None, None)
        model.train(is_other).flag = is_other
        out = (call or model)(x.requires_grad_(), mask, extras)
        first = out[0] if isinstance(out, tuple) else out
        seen += [out, torch.autograd.grad(first.square().sum(), x), extras or [], model.penalty or 0]
    return seen, model.mean, model.log


def assert_alike(model, whole, name, call=None):
    actual, expected = all_that_shows(model, call), all_that_shows(whole)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, msg=lambda text: f"{name}: {text}")


@on_ranks(2, slow=[3])
@pytest.mark.parametrize("plan", ["auto", WRITTEN], ids=["found", "written"])
@pytest.mark.parametrize("example", [None, pytest.param(torch.ones(2, 3, 8), marks=pytest.mark.slow)], ids=["", "x"])
def test_numbers_escapes_and_branches(mesh, plan, example):
    for body in (*NUMBERS, *ESCAPES, *BRANCHES):
        whole = Block(body)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = parallelize(copy.deepcopy(whole), mesh, plan, example_inputs=example)
        assert model.up.weight is not whole.up.weight and state_of(model.up).site
        assert_alike(model, whole, body.__name__)


@on_ranks(2)
def test_harmless_branches_cost_nothing(mesh):
    whole = Block(harmless)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = parallelize(copy.deepcopy(whole), mesh, WRITTEN)
    with recording() as sent, torch.no_grad():
        model(torch.ones(2, 3, 8))
    assert [transfer.kind for transfer in sent] == ["sum"]
    assert_alike(model, whole, "harmless")


def test_a_number_costs_no_gather_and_a_gather_is_explained():
    for body in (by_size, by_heads, on_the_length):
        assert [cut.way for cut in plan_of(Block(body), WRITTEN, 2).cuts] == [Way.PADDED]
    assert [cut.way for cut in plan_of(Block(harmless), "auto", 2).cuts] == [Way.LOCAL]
    line = in_training.__code__.co_firstlineno + 3
    with pytest.warns(UserWarning, match=rf"did not take the code at test_unseen.py:{line}, so .* gathered"):
        plan_of(Block(in_training), WRITTEN, 2)


@on_ranks(2)
def test_compiled_and_loaded(mesh, tmp_path):
    whole = Block(in_training)
    if mesh.get_local_rank() == 0:
        tpquant.save(whole, tmp_path / "model")
    torch.distributed.barrier(mesh.get_group())
    with torch.device("meta"):
        empty = Block(in_training)
    model = tpquant.load(tmp_path / "model", mesh, model=empty)
    assert_alike(model, whole, "compiled", torch.compile(model, backend="eager", fullgraph=True).forward)


@on_ranks(2)
def test_a_hook_sees_all_features_and_nothing_of_the_trace(mesh):
    model, x, seen = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 8)), torch.randn(3, 8), []
    expected = model[:2](x)
    model[1].register_forward_hook(lambda module, args, out: seen.append(out))
    parallelize(model, mesh, "auto", example_inputs=x)(x)
    torch.testing.assert_close(seen, [expected])


@on_ranks(2)
def test_a_later_hook_sees_this_ranks_features_inside_a_pair_and_all_outside(mesh):
    model, x, seen = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 8)), torch.randn(3, 8), []
    expected = [model[:2](x).chunk(2, -1)[mesh.get_local_rank()], model(x)]
    parallelize(model, mesh, {"0": "colwise", "2": "rowwise"}).eval()
    for module in (model[1], model):
        module.register_forward_hook(lambda module, args, out: seen.append(out))
    model(x)
    torch.testing.assert_close(seen, expected)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) / math.sqrt(x.shape[-1])


class ScaledByItsWeight(nn.Linear):
    def forward(self, x):
        return super().forward(x) / math.sqrt(self.weight.shape[1])


class Unguessable(Block):
    def forward(self, batch):
        return self.body(self, batch["x"])


class Autoencoder(Block):
    def encode(self, x):
        return self.up(x)


@on_ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_other_code_that_sees_a_shard(mesh):
    x, plan = torch.randn(3, 8), {"0": "colwise", "1": "rowwise"}
    for layer, given_plan in [(Scaled, "auto"), (Scaled, plan), (ScaledByItsWeight, "auto")]:
        whole = nn.Sequential(nn.Linear(8, 24), layer(24, 8))
        torch.testing.assert_close(parallelize(copy.deepcopy(whole), mesh, given_plan)(x), whole(x))
    with pytest.raises(ValueError, match=r"reads 1\.weight or its shape"):
        parallelize(whole, mesh, plan)
    whole = nn.Sequential(nn.Linear(8, 24), nn.Softmax(-1))
    torch.testing.assert_close(parallelize(copy.deepcopy(whole), mesh, {"0": "colwise"})(x), whole(x))
    whole = Autoencoder(harmless)
    torch.testing.assert_close(parallelize(copy.deepcopy(whole), mesh, "auto").encode(x), whole.encode(x))
    whole = Unguessable(by_size)
    with pytest.warns(UserWarning, match="cannot be traced without example_inputs.*gathered"):
        model = parallelize(copy.deepcopy(whole), mesh, WRITTEN)
    torch.testing.assert_close(model({"x": x}), whole({"x": x}))


PARAMETRIZERS = [
    nn.utils.weight_norm,
    nn.utils.spectral_norm,
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
    lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
    lambda layer: parametrize.register_parametrization(layer, "bias", nn.Softmax(0)),
]


@on_ranks(2)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", quick_and_slow(["2.linear2"], ["2.linear1", "2.self_attn.out_proj"]))
def test_a_layer_with_computed_weights_is_left_whole(mesh, name):
    def made(parametrizer, name):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.TransformerEncoderLayer(24, 2, 32, 0.0))
        parametrizer(model.get_submodule(name))
        return model

    x = torch.randn(2, 3, 8)
    for parametrizer in PARAMETRIZERS:
        model, whole = parallelize(made(parametrizer, name), mesh, "auto"), made(parametrizer, name)
        torch.testing.assert_close(model(x), whole(x), rtol=1e-4, atol=1e-4)
        with pytest.raises(ValueError, match=f"{name} computes its weight or bias"):
            parallelize(whole, mesh, {name: "rowwise"})


@pytest.mark.parametrize("key", ["num_key_value_heads", "hidden_size", "intermediate_size", "vocab_size"])
def test_the_plan_command_refuses_absurd_sizes(key, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16, key: 1 << 24}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"16,?777,?216.*(too large|at most)"):
        plan_command.plan(str(tmp_path))
