"""Each style, float and quantized, eager and compiled, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import (
    MLP,
    assert_close,
    assert_close_gradients,
    assert_equal,
    assert_same_state,
    linear_layer,
    varied,
    with_reference,
)
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpquant import comm, full_state_dict, parallelize, quantize_, shard, styles
from tpquant.comm.transport import recording
from tpquant.styles import Colwise, PrepareInput, Rowwise, SequenceParallel


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = linear_layer(20, 2 * 100), linear_layer(100, 20)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(gate.relu() * up)


class Attention(nn.Module):
    """Fused QKV with fewer KV heads."""

    def __init__(self):
        super().__init__()
        self.n_heads, self.n_kv_heads, self.head_dim = 6, 3, 8
        self.qkv, self.out = linear_layer(20, 96), linear_layer(48, 20)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        query, key, value = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], 1)
        return self.out(F.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2).flatten(2))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(varied(2, 200, 20)), nn.Parameter(varied(2, 20, 100))

    def forward(self, x):
        gate, up = torch.bmm(x, self.up.mT).chunk(2, -1)
        return torch.bmm(gate.relu() * up, self.down.mT), "not a tensor"


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def mlp():
    return MLP(20, 101)


CASES = {
    "plain": (mlp, {"up": "colwise", "down": "rowwise"}),
    "serving": (mlp, {"up": "Colwise", "down": "Rowwise"}),
    "replicated": (mlp, {"up": "colwise_rep", "down": "rowwise_rep"}),
    "by weight": (mlp, {"up.weight": "colwise", "up.bias": "colwise", "down.weight": "rowwise"}),
    "dtensors": (mlp, {"up": Colwise(use_local_output=False), "down": Rowwise(use_local_output=True)}),
    "local": (mlp, {"": "gather", "up": "local_colwise", "down": "local_rowwise"}),
    "packed": (Gated, {"up": "packed_colwise", "down": "rowwise"}),
    "packed both": (lambda: MLP(20, 200), {"up": Colwise(parts=(2, 1, 1)), "down": Rowwise(parts=(2, 1, 1))}),
    "packed rowwise": (lambda: MLP(20, 200), {"up": "packed_colwise", "down": "packed_rowwise"}),
    "packed replicated": (
        lambda: MLP(20, 200),
        {"up": Colwise(parts=2, output_layouts=Replicate()), "down": "packed_rowwise"},
    ),
    "local packed": (
        lambda: MLP(20, 200),
        {"": "gather", "up": Colwise(parts=2, local=True), "down": "local_packed_rowwise"},
    ),
    "fused qkv": (Attention, {"qkv": Colwise(parts=(2, 1, 1)), "out": "rowwise"}),
    "experts": (Stacked, {"": "gather", "up": "packed_colwise", "down": "local_rowwise"}),
    "subclass": (lambda: nn.Sequential(Doubled(20, 30), Doubled(30, 20)), {"0": "colwise", "1": "rowwise"}),
}
FLOAT_SUMS = {"local", "local packed", "experts"}  # each rank quantizes its own activations there


def first(out):
    return out[0] if isinstance(out, tuple) else out


def check_case(mesh, case, config, backend=None):
    build, plan = CASES[case]
    model, reference = with_reference(build(), None)
    for module in (model, reference) if config else ():
        quantize_(module, config, lambda module, fqn: True)
    parallelize(model, mesh, plan)
    inputs = [varied(2, 5, 20).requires_grad_() for _ in range(2)]
    run = torch.compile(model, fullgraph=True, backend=backend) if backend else model
    actual, expected = first(run(inputs[0])), first(reference(inputs[1]))
    assert_equal(actual, expected) if config == "int8-exact" else assert_close(actual, expected)
    for out in (actual, expected):
        out.square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad, 1e-4)
    if case != "experts" or config is None:  # they have no bias, so quantizing leaves nothing to train
        assert_close_gradients(model, reference)
    assert_same_state(full_state_dict(model), reference.state_dict())


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("case", CASES)
def test_eager(mesh, case):
    for config in (None, "fp8" if case in FLOAT_SUMS else "int8-exact"):
        check_case(mesh, case, config)


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("case", quick_and_slow(["packed both", "fused qkv"], sorted(CASES.keys() - FLOAT_SUMS)))
def test_eager_with_cut_blocks(mesh, case):
    for config in ("fp8-block", "mxfp8"):
        check_case(mesh, case, config)


@on_ranks(2)
@pytest.mark.parametrize("case", quick_and_slow(["fused qkv"], CASES))
def test_compiled(mesh, case):
    for config in (None, "fp8"):
        torch.compiler.reset()
        check_case(mesh, case, config, "aot_eager")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.dropout = nn.LayerNorm(20), mlp(), nn.Dropout(0.0)

    def forward(self, x):
        return x + self.dropout(self.mlp(self.norm(x)))


SEQUENCE = {"norm": "sequence_parallel", "dropout": "sequence_parallel", "mlp.down": "rowwise_scatter"}
SEQUENCE_PLANS = {
    "block": {**SEQUENCE, "mlp": "sequence_gather", "mlp.up": "colwise"},
    "layer": {**SEQUENCE, "mlp.up": Colwise(input_layouts=Shard(1))},
    "dtensor": {**SEQUENCE, "mlp.up": "colwise"},
}


def check_sequence(mesh, plan, config, length, backend=None):
    model, reference = with_reference(Block(), config)
    parallelize(model, mesh, SEQUENCE_PLANS[plan])
    whole = varied(2, length, 20).requires_grad_()
    local = shard(whole.detach(), mesh, [Shard(1)])
    local = (local if plan == "dtensor" else local.to_local()).requires_grad_()
    with recording() as sent:
        actual = (torch.compile(model, fullgraph=True, backend=backend) if backend else model)(local)
    assert {"all_gather", "reduce_scatter"} <= {t.kind for t in sent} <= {"all_gather", "reduce_scatter", "max"}
    expected = reference(whole)
    actual = actual.to_local() if plan == "dtensor" else actual
    (assert_equal if config == "int8-exact" and not backend else assert_close)(
        comm.all_gather(actual.detach(), mesh, 1), expected.detach()
    )
    for out in (actual, expected):
        out.square().sum().backward()
    assert_close(comm.all_gather(local.grad.to_local() if plan == "dtensor" else local.grad, mesh, 1), whole.grad, 1e-4)
    assert_close_gradients(model, reference)


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("plan", SEQUENCE_PLANS)
@pytest.mark.parametrize("config", quick_and_slow([None, "int8-exact"], ["mxfp8"]))
def test_sequence_parallel(mesh, plan, config):
    for length in (12, 7, 1):
        check_sequence(mesh, plan, config, length)


@on_ranks(2)
@pytest.mark.parametrize("plan", quick_and_slow(["dtensor"], SEQUENCE_PLANS))
def test_sequence_parallel_compiled(mesh, plan):
    for config, backend in [
        (None, "aot_eager"),
        ("int8-exact", "inductor" if plan == "block" else "aot_eager"),
    ]:
        torch.compiler.reset()
        check_sequence(mesh, plan, config, 7, backend)


@on_ranks(2)
def test_sequence_parallel_without_a_gather_is_refused(mesh):
    model = parallelize(Block(), mesh, {"norm": SequenceParallel(), "mlp.up": "colwise", "mlp.down": "rowwise"})
    with pytest.raises(RuntimeError, match="sequence_gather"):
        model(varied(2, 3, 20))


@on_ranks(4, slow=[2])
@pytest.mark.parametrize("style", ["embedding_rowwise", "embedding_colwise"])
def test_embeddings(mesh, style):
    for config, rows in [(None, 101), ("fp8-block", 301), (None, 3), ("int8", 3)]:
        model = nn.Sequential(nn.Embedding(rows, 10, padding_idx=2), nn.Linear(10, rows, bias=False))
        model[1].weight = model[0].weight
        model, reference = with_reference(model, config)
        parallelize(model, mesh, {"0": style})
        assert model[0].weight is model[1].weight and isinstance(model[1].weight, DTensor)
        ids = torch.tensor([[0, 2, rows - 1], [rows // 2, 1, 1]])
        assert_equal(model[0](ids), reference[0](ids))
        assert_close(model(ids), reference(ids))
        if config is None:
            for module in (model, reference):
                module(ids).square().sum().backward()
            assert_close_gradients(model, reference)
        with pytest.raises((RuntimeError, IndexError), match=r"outside the vocabulary|out of range"):
            model(torch.tensor([rows]))
        if mesh.size() == 2 and rows > 3:
            assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), reference(ids))


@on_ranks(3, slow=[2])
def test_a_module_that_already_holds_its_shard(mesh):
    for config in (None, "int8-exact"):
        model, reference = with_reference(mlp(), config)
        sizes = {2: [30, 71], 3: [34, 34, 33]}[mesh.size()]
        for name, whole in list(model.up.named_parameters()):
            local = whole.detach().split(sizes)[mesh.get_local_rank()].clone()
            setattr(model.up, name, nn.Parameter(local, whole.requires_grad))
        parallelize(model, mesh, {"up": "Colwise_Sharded", "down": "Rowwise"})
        for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            assert_close(run(varied(3, 20)), reference(varied(3, 20)))
        assert_same_state(full_state_dict(model), reference.state_dict())


@on_ranks(2)
def test_local_styles_keep_plain_parameters_and_do_not_communicate(mesh):
    model = parallelize(mlp(), mesh, {"": "local", "up": "local_colwise", "down": "local_rowwise"})
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    x = shard(varied(3, 20), mesh, [Replicate()])
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with recording() as sent:
            partial = run(x)
        assert not sent
        assert_close(comm.all_reduce(partial, mesh), mlp()(varied(3, 20)))


@on_ranks(2)
def test_layout_options(mesh):
    plan = {
        "": PrepareInput(desired_input_layouts=Shard(0), use_local_output=False),
        "up": Colwise(output_layouts=[Shard(0)]),
        "down": Rowwise(output_layouts=Shard(-1)),
    }
    out = parallelize(mlp(), mesh, plan)(varied(5, 20))
    assert out.placements == (Shard(1),)
    assert_close(out.full_tensor().clone(), mlp()(varied(5, 20)))


@on_ranks(3)
def test_a_users_own_style(mesh):
    class SplitScale(styles.Style):
        def layouts(self, module, splitter):
            return {"weight": splitter.layout(0, module.weight.shape[0])}

    styles.register("split_scale", SplitScale())
    model = nn.Sequential(linear_layer(20, 64), nn.PReLU(64), linear_layer(64, 20))
    model[1].weight.data = varied(64)
    expected = model(varied(3, 20))
    parallelize(model, mesh, {"0": "colwise", "1": "split_scale", "2": "rowwise"})
    assert_close(model(varied(3, 20)), expected)
