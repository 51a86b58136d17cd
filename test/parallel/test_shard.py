import pytest
import torch
from support.helpers import ALL_PRESETS, assert_equal, assert_same_weight, quantized, varied
from support.ranks import on_ranks
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from tpquant import shard


def floats(tensor):
    return tensor.dequantize() if hasattr(tensor, "qdata") else tensor


@on_ranks((2, 2), slow=[2, 3])
def test_shards_are_dtensors_own(mesh):
    choices = [Shard(0), Shard(1), Replicate()]
    all_placements = [[a] for a in choices] if mesh.ndim == 1 else [[a, b] for a in choices for b in choices]
    for whole in (
        varied(7, 10),
        quantized(1, 10),
        quantized(1, 77, config="mxfp8"),
        quantized(131, 301, config="fp8-block"),
        quantized(6, 70, config="mxfp8"),
    ):
        for placements in all_placements:
            with CommDebugMode() as traffic:
                sharded = shard(whole, mesh, placements)
            assert traffic.get_total_counts() == 0
            expected = distribute_tensor(floats(whole), mesh, placements, src_data_rank=None)
            assert_equal(floats(sharded.to_local()), expected.to_local())
            assert_same_weight(torch.cat([sharded.full_tensor()]), whole)


@on_ranks(2)
def test_a_shard_owns_its_memory(mesh):
    for preset in ALL_PRESETS:
        whole = quantized(256, 256, config=preset)
        for dim in (0, 1):
            local = shard(whole, mesh, [Shard(dim)]).to_local()
            assert local.qdata.untyped_storage().nbytes() == whole.qdata.nbytes // 2
            assert local.scale.untyped_storage().nbytes() == local.scale.nbytes
            assert local.scale.untyped_storage().data_ptr() != whole.scale.untyped_storage().data_ptr()
    assert shard(torch.ones(8, 4), mesh, [Shard(-2)]).to_local().untyped_storage().nbytes() == 64


@on_ranks(2)
def test_bad_placements_are_named(mesh):
    for placements, message in [
        ([Shard(2)], "out of range"),
        ([Partial()], "Shard and Replicate"),
        (Shard(0), "list of 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard(quantized(4, 4), mesh, placements)
