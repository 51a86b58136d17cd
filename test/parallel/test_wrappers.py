"""Models that torch.compile or activation checkpointing have wrapped, which changes their modules' names."""

import pytest
import torch
from support.helpers import MLP, assert_close, assert_equal, assert_same_state, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Shard

import tpquant


@on_ranks(2)
@pytest.mark.parametrize("wrapped", ["model.layers.0", "model.layers.0.self_attn.q_proj"])
def test_plans_state_dicts_and_checkpoints_see_through_them(mesh, wrapped, tmp_path):
    model, reference = (tpquant.quantize_(tiny("llama"), "int8-exact") for _ in range(2))
    model.set_submodule(wrapped, checkpoint_wrapper(model.get_submodule(wrapped)))
    tpquant.parallelize(model, mesh)
    assert len(model.model.layers[0].self_attn.q_proj.weight) == [64, 32][mesh.get_local_rank()]
    assert_equal(model(TOKENS, use_cache=False).logits, reference(TOKENS).logits)
    assert_same_state(tpquant.full_state_dict(model), reference.state_dict())
    tpquant.save(torch.compile(model), tmp_path)
    assert_same_state(tpquant.load(tmp_path).state_dict(), reference.state_dict())


@on_ranks(2)
def test_the_first_input_is_found_among_keywords_in_any_order(mesh):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = MLP(8, 16)

        def forward(self, x, factor):
            return self.mlp(x) * factor

    model = tpquant.parallelize(Scaled(), mesh, {"": "sequence_gather", "mlp.up": "colwise", "mlp.down": "rowwise"})
    x, factor = varied(2, 6, 8), varied(1, 1, 8)
    assert_close(model(factor=factor, x=tpquant.shard(x, mesh, [Shard(1)])), Scaled()(x, factor))
