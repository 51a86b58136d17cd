"""`DistributedDataParallel` around a quantized model."""

import torch
from support.helpers import assert_same_state
from support.ranks import on_ranks
from torch import nn

import tpquant


@on_ranks(2)
def test_replicas_start_from_the_first_ones_codes(mesh):
    def model(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 8))
        for layer, preset in zip(layers, ["int4-exact", "fp8"]):
            tpquant.quantize_(layer, preset)
        return layers

    replica = nn.parallel.DistributedDataParallel(model(mesh.get_local_rank()), process_group=mesh.get_group())
    assert_same_state(replica.module.state_dict(), model(0).state_dict())
    assert torch.equal(replica(torch.ones(2, 64)), model(0)(torch.ones(2, 64)))
