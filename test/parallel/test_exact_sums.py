"""Large exact sums are scattered as integers, and gathered as floats."""

from collections import Counter
from unittest import mock

import pytest
import torch
from support.helpers import MLP, assert_equal, varied, with_reference
from support.models import TOKENS, tiny
from support.plans import costs_of
from support.ranks import on_ranks
from support.selection import quick_and_slow

from tpquant import Int8Config, colwise_shard, parallelize, quantize_, rowwise_shard
from tpquant.comm import transport
from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.comm.transport import Transfer, recording
from tpquant.linear import stages


def always_scattering():
    return mock.patch.object(stages, "FEWEST_SCATTERED_SUMS", 1)


def sharded_mlp(mesh, config, width, dtype=torch.float32):
    model, reference = with_reference(MLP(width, 50).to(dtype), config)
    colwise_shard(model.up, mesh)
    rowwise_shard(model.down, mesh)
    return model, reference


@on_ranks(2, 3)
def test_the_size_decides_and_the_bits_stay(mesh):
    model, reference = sharded_mlp(mesh, "int8-exact", 1024, torch.bfloat16)
    local_outputs = torch.arange(1024).chunk(mesh.size())[mesh.get_local_rank()]
    scattered = [
        Transfer("reduce_scatter", torch.int64, 128 * 1024),
        Transfer("all_gather", torch.bfloat16, 128 * len(local_outputs)),
    ]
    for tokens, expected in [(127, [Transfer("sum", torch.int64, 127 * 1024)]), (128, scattered)]:
        x = varied(tokens, 1024, dtype=torch.bfloat16)
        with torch.no_grad(), recording() as sent:
            assert_equal(model(x), reference(x))
        assert sent[1:] == expected


@on_ranks(4)
def test_any_shape_on_gloo(mesh):
    over_gloo = mock.patch.object(transport, "transport_for", lambda x, name: ProcessGroupTransport(name))
    for config in ("int8-dynamic", Int8Config("tensor", torch.int16)):
        for width, leading in [(37, (2, 5)), (2, (3,)), (9, ())]:  # some ranks finish no output at all
            model, reference = sharded_mlp(mesh, config, width)
            x = varied(*leading, width).requires_grad_()
            with always_scattering(), over_gloo:
                assert_equal(model(x), reference(x))


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["mixtral"], ["gpt2"]))
def test_whole_models_send_what_the_plan_says(mesh, family):
    model, reference = with_reference(tiny(family), "int8-exact")
    parallelize(model, mesh)
    with always_scattering():
        with torch.device("meta"):
            costs = costs_of(quantize_(tiny(family), "int8-exact"), 3, [TOKENS.numel()])
        with torch.no_grad(), recording() as sent:
            assert_equal(model(TOKENS).logits, reference(TOKENS).logits)
    assert [transfer.kind for transfer in sent].count("reduce_scatter") == 4
    assert mesh.get_local_rank() > 0 or Counter(sent) == Counter(costs.transfers[TOKENS.numel()])
