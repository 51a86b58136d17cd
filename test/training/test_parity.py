"""Sharded low-precision training against the unsharded low-precision model."""

import copy

import pytest
import torch
from support.helpers import GatedMLP, assert_close, assert_close_gradients, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpquant import comm, parallelize, quantize_for_training_, shard
from tpquant.comm.transport import recording
from tpquant.styles import PrepareFloat8Input
from tpquant.training.recipes import RECIPES

TP = {"w1": "colwise", "w2": "colwise", "out": "rowwise"}
FLOAT8_GATHER = PrepareFloat8Input(input_layouts=Shard(1), desired_input_layouts=Replicate())
PLANS = {
    "tp": TP,
    "sp": {**TP, "": "sequence_gather", "out": "rowwise_scatter"},
    "sp-fp8": {**TP, "": FLOAT8_GATHER, "out": "rowwise_scatter"},
}


def check(mesh, recipe, plan, backend=None, tokens=7, hidden=100, shard_first=False, as_dtensor=False):
    model, reference = GatedMLP(40, hidden), quantize_for_training_(GatedMLP(40, hidden), recipe)
    steps = [lambda: quantize_for_training_(model, recipe), lambda: parallelize(model, mesh, PLANS[plan])]
    for step in reversed(steps) if shard_first else steps:
        step()
    x, grad = varied(2, tokens, 40).requires_grad_(), varied(2, tokens, 40, seed=1)

    def local(whole, wrapped):
        placed = shard(whole.detach(), mesh, [Replicate() if plan == "tp" else Shard(1)])
        return placed if wrapped else placed.to_local()

    def whole(part):
        if isinstance(part, DTensor):  # compiled, torch 2.11 gives a replicated gradient
            return torch.cat([part.detach().full_tensor()])
        return part.detach() if plan == "tp" else comm.all_gather(part.detach(), mesh, 1)

    local_x = local(x, as_dtensor).requires_grad_()
    actual, expected = (
        (torch.compile(model, fullgraph=True, backend=backend) if backend else model)(local_x),
        reference(x),
    )
    actual.backward(local(grad, isinstance(actual, DTensor)))
    expected.backward(grad)
    assert_close(whole(actual), expected.detach())
    assert_close(whole(local_x.grad), x.grad)
    assert_close_gradients(model, reference)
    assert all(isinstance(p, DTensor) and isinstance(p.grad, DTensor) for p in model.parameters())


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_eager(mesh, recipe, plan):
    check(mesh, recipe, plan)
    check(mesh, recipe, plan, tokens=48 * mesh.size(), hidden=192, shard_first=True, as_dtensor=True)
    check(mesh, recipe, plan, tokens=1, hidden=2)  # some ranks have no token, and some no feature


@on_ranks(slow=[2, 3])
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_compiled(mesh, recipe, plan):
    check(mesh, recipe, plan, "aot_eager", as_dtensor=plan != "tp")


@on_ranks(3)
@pytest.mark.parametrize(
    ("recipe", "plan"), quick_and_slow([("tensorwise", "sp-fp8")], [("tensorwise", "sp-fp8"), ("mxfp8", "sp")])
)
def test_compiled_sample(mesh, recipe, plan):
    check(mesh, recipe, plan, "aot_eager", as_dtensor=plan != "tp")


@on_ranks(slow=[2])
def test_inductor(mesh):
    check(mesh, "tensorwise", "sp-fp8", "inductor", as_dtensor=True)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_inductor_with_lengths_that_only_their_rank_knows(mesh, recipe):
    check(mesh, recipe, "sp-fp8", "inductor")


@on_ranks((2, 2))
@pytest.mark.parametrize("recipe", RECIPES)
def test_fsdp_with_tensor_parallelism(mesh, recipe):
    reference = quantize_for_training_(GatedMLP(40, 100), recipe)
    model = fully_shard(parallelize(copy.deepcopy(reference), mesh["tp"], TP), mesh=mesh["dp"])
    batches = [varied(2, 7, 40, seed=seed) for seed in range(2)]
    expected, replica = [reference(batch) for batch in batches], mesh["dp"].get_local_rank()
    actual = model(batches[replica])
    actual.square().sum().backward()
    torch.stack(expected).square().sum().div(2).backward()
    assert_close(actual.detach(), expected[replica].detach())
    assert_close_gradients(model, reference)


@on_ranks(4, slow=[2])
@pytest.mark.parametrize("family", quick_and_slow(["mistral"], ["mistral", "phi3", "gpt2"]))
def test_repeated_heads_fused_layers_and_conv1d(mesh, family):
    for recipe in RECIPES:
        # In float32, sums in another order flip the odd rounding in a model this deep.
        reference = quantize_for_training_(tiny(family, num_hidden_layers=1).double(), recipe)
        model = parallelize(copy.deepcopy(reference), mesh)
        for each in (model, reference):
            each(TOKENS, labels=TOKENS).loss.backward()
        assert_close_gradients(model, reference)


@on_ranks(2)
def test_the_gather_sends_half_the_bytes_under_tensorwise_alone(mesh):
    def gathered(recipe, style):
        model = quantize_for_training_(GatedMLP(40, 100).bfloat16(), recipe)
        parallelize(model, mesh, PLANS["sp"] | {"": style})
        with recording() as sent:
            model(shard(varied(2, 8, 40, dtype=torch.bfloat16), mesh, [Shard(1)]))
        (transfer,) = [transfer for transfer in sent if transfer.kind == "all_gather"]
        return transfer.numel * transfer.dtype.itemsize

    floats = gathered("tensorwise", "sequence_gather")
    assert gathered("tensorwise", FLOAT8_GATHER) == gathered("tensorwise", PrepareFloat8Input(child="w2")) == floats / 2
    assert gathered("rowwise", FLOAT8_GATHER) == gathered("mxfp8", FLOAT8_GATHER) == floats
    with pytest.raises(ValueError, match="child='w3' is none of its linear layers: w1, w2, out"):
        gathered("tensorwise", PrepareFloat8Input(child="w3"))
