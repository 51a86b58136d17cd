"""Each rank's own state dict, loaded into a model that is split in another way."""

import copy
import io

import pytest
import torch
from support.helpers import MLP, assert_equal, assert_same_state
from support.pickles import pickled
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.fsdp import fully_shard

from tpquant import full_state_dict, parallelize, quantize_
from tpquant.parallel.state import reshard
from tpquant.parallel.state.held_shard import HeldShard
from tpquant.sharding.region import Region

PLAIN = {"up": "colwise", "down": "rowwise"}
PACKED = {"up": "packed_colwise", "down": "packed_rowwise"}
TRANSPOSED = {"down": "colwise_gather_output"}  # and `up` is whole


def made(preset=None, factor=1.0):
    model = MLP(70, 70)
    for parameter in model.parameters():
        parameter.data *= factor
    return quantize_(model, preset) if preset else model


def reopened(value):
    return torch.load(io.BytesIO(pickled(value)))


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("preset", quick_and_slow([None, "int4-exact"], ["int8", "fp8", "mxfp8", "nvfp4", "int4"]))
def test_any_layout_loads_into_any_other(mesh, preset):
    for saved, plan in [(PLAIN, PACKED), (PACKED, TRANSPOSED), (TRANSPOSED, PLAIN), (PLAIN, TRANSPOSED)]:
        model = parallelize(made(preset, 0.3), mesh, plan)
        model.load_state_dict(reopened(parallelize(made(preset), mesh, saved).state_dict()))
        assert_same_state(full_state_dict(model), made(preset).state_dict())


@on_ranks((2, 2))
def test_under_fsdp_too(mesh):
    source, model = (
        fully_shard(parallelize(made(factor=factor), mesh["tp"], plan), mesh=mesh["dp"])
        for factor, plan in [(1.0, PACKED), (0.3, PLAIN)]
    )
    model.load_state_dict(source.state_dict())
    assert_same_state(full_state_dict(model), made().state_dict())


@on_ranks(2)
@pytest.mark.parametrize("plan", [PLAIN, PACKED], ids=["dtensors", "held"])
def test_a_rank_alone_loads_its_own_shards_and_refuses_anothers(mesh, plan, tmp_path):
    model, rank = parallelize(made("int8", 0.3), mesh, plan), mesh.get_local_rank()
    torch.save(parallelize(made("int8"), mesh, plan).state_dict(), tmp_path / f"{rank}.pt")
    for turn in range(2):
        torch.distributed.barrier(mesh.get_group())
        if turn == rank:
            with pytest.raises(ValueError, match="another rank's part"):
                model.load_state_dict(torch.load(tmp_path / f"{1 - rank}.pt"))
            model.load_state_dict(torch.load(tmp_path / f"{rank}.pt"))
    assert_same_state(full_state_dict(model), made("int8").state_dict())


@on_ranks(2)
def test_an_optimizer_refuses_another_ranks_state(mesh, tmp_path):
    model, rank = parallelize(made(), mesh, PLAIN), mesh.get_local_rank()
    optimizer, resumed = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    model(torch.ones(1, 70)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / f"{rank}.pt")
    torch.distributed.barrier(mesh.get_group())
    resumed.load_state_dict(torch.load(tmp_path / f"{1 - rank}.pt"))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"exp_avg of parameter 0 .* another rank's part"):
            resumed.step()


@on_ranks(2)
def test_gaps_and_absent_ranks_raise_and_leave_the_group_usable(mesh):
    model, rank, whole = parallelize(made(factor=0.3), mesh, PLAIN), mesh.get_local_rank(), made().state_dict()
    before = copy.deepcopy(full_state_dict(model))

    def state(start, stop):
        return whole | {"up.bias": HeldShard(whole["up.bias"][start:stop], Region((70,), (((start, stop),),), ()))}

    with pytest.raises(ValueError, match="do not make up the whole"):
        model.load_state_dict(state(*[(0, 30), (31, 70)][rank]))
    if rank == 1:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="not every rank came"):
            patch.setattr(reshard, "_WAIT_SECONDS", 0.05)
            model.load_state_dict(state(30, 70))
    assert_equal(full_state_dict(model), before)
    model.load_state_dict(state(*[(0, 40), (30, 70)][rank]))
    assert_equal(full_state_dict(model), whole)
