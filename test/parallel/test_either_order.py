"""Quantizing a sharded model gives what sharding a quantized one does."""

import copy

import pytest
import torch
from support.helpers import CONFIGS, MLP, assert_close, assert_same_state, assert_same_weight, varied
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tpquant import Int8Config, QuantizedTensor, full_state_dict, parallelize, quantize_
from tpquant.comm.transport import recording

PLAN = {"up": "colwise", "down": "rowwise"}
WAYS = {
    "ours": lambda model, mesh: parallelize(model, mesh, PLAN),
    "packed": lambda model, mesh: parallelize(model, mesh, {"up": "packed_colwise", "down": "packed_rowwise"}),
    "stock": lambda model, mesh: parallelize_module(
        model, mesh, {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    ),
    "fsdp": lambda model, mesh: fully_shard(model, mesh=mesh),
}


def check(distribute, config, width, hidden):
    floats = MLP(width, hidden)
    floats.down.weight.data[0, -1] = 3  # only the last rank sees the largest weight
    reference = quantize_(copy.deepcopy(floats), config)
    first, second = distribute(copy.deepcopy(reference)), distribute(floats)
    with torch.no_grad():
        second(varied(2, width))
        quantize_(second, config)
        assert_close(second(varied(2, width)).clone(), first(varied(2, width)).clone())
    assert_same_state(full_state_dict(second), reference.state_dict())
    return first, second


@on_ranks(3, slow=[2, 4])
@pytest.mark.parametrize("way", quick_and_slow(["packed"], WAYS))
@pytest.mark.parametrize(("width", "hidden"), quick_and_slow([(130, 300)], [(8, 6)]))
def test_same_codes_and_scales(mesh, way, width, hidden):
    for config in CONFIGS:
        first, second = check(lambda model: WAYS[way](model, mesh), config, width, hidden)
        for ours, theirs in zip(first.parameters(), second.parameters()) if way in ("ours", "packed") else ():
            assert_same_weight(
                *(x.to_local() if isinstance(x, DTensor) else x for x in (ours.detach(), theirs.detach()))
            )


@on_ranks((2, 2))
@pytest.mark.parametrize("way", quick_and_slow(["ours"], ["ours", "packed", "stock"]))
def test_fsdp_on_top_of_tensor_parallelism(mesh, way):
    for config in ("int8", "fp8-block", Int8Config("tensor"), Int8Config((3, 5))):
        for hidden in (300, 10):
            check(lambda model: fully_shard(WAYS[way](model, mesh["tp"]), mesh=mesh["dp"]), config, 7, hidden)


@on_ranks(2)
def test_only_maxima_are_sent(mesh):
    model = parallelize(MLP(64, 96), mesh, PLAN)
    with recording() as sent:
        quantize_(model)
    # For each weight, a flag for its one block of inputs. Only the rowwise one's is cut, which takes a maximum a row.
    assert [(kind, numel) for kind, _, numel in sent] == [("max", 1), ("max", 1), ("max", 64)]


@on_ranks(3)
def test_a_rank_builds_and_sends_only_its_own_scales(mesh):
    model = parallelize(MLP(640, 1000), mesh, PLAN)
    with recording() as sent:
        quantize_(model, Int8Config(4))
    # Cuts at 334 and 668 go through one group of each row of `down`.
    assert [numel for _, _, numel in sent] == [160, 250, 640]


@on_ranks(3)
def test_a_nan_on_one_rank_raises_on_all(mesh):
    model = MLP(4, 6)
    model.down.weight.data[0, 5] = torch.nan
    parallelize(model, mesh, PLAN)
    with pytest.raises(ValueError, match=r"down\.weight holds NaN"):
        quantize_(model)
    assert not isinstance(model.up.weight.to_local(), QuantizedTensor)
