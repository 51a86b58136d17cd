"""Plans and calls as they are written for torch and torchao."""

import copy

import pytest
import torch
from support.helpers import MLP, GatedMLP, assert_close, assert_close_gradients, assert_equal, varied, with_reference
from support.ranks import on_ranks
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as stock

from tpquant import MXConfig, colwise_shard, comm, parallelize, quantize_for_training_, rowwise_shard, styles
from tpquant.nn.dispatch import linear_fn_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.mlp = nn.Embedding(11, 8), nn.LayerNorm(8), Masked(8, 40)
        self.head = nn.Linear(8, 11)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.mlp(self.norm(x), 2.0))


class Masked(GatedMLP):
    def forward(self, x, factor):
        return super().forward(x) * factor


def sequence_parallel_plan():
    return {
        "embed": stock.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": stock.SequenceParallel(),
        "mlp": stock.PrepareModuleInput(input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)),
        "mlp.w1": stock.ColwiseParallel(),
        "mlp.w2": stock.ColwiseParallel(),
        "mlp.out": stock.RowwiseParallel(output_layouts=Shard(1)),
        "head": stock.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


@on_ranks(2, 3)
@pytest.mark.parametrize("config", [None, "int8-exact"])
def test_a_plan_of_torchs_styles(mesh, config):
    (model, reference), ids = with_reference(Block(), config), torch.randint(11, (2, 7))
    parallelize(model, mesh, sequence_parallel_plan())
    outputs = [each(ids) for each in (model, reference)]
    (assert_equal if config else assert_close)(*outputs)
    for out in outputs:
        out.square().sum().backward()
    assert_close_gradients(model, reference)


@on_ranks(2)
def test_named_inputs_outputs_and_a_lone_style(mesh):
    moving = stock.PrepareModuleInputOutput(
        input_kwarg_layouts={"x": Shard(0)},
        desired_input_kwarg_layouts={"x": Replicate()},
        use_local_input=True,
        output_layouts=Replicate(),
        desired_output_layouts=Shard(0),
    )
    model, x, rank = parallelize(MLP(8, 40), mesh, moving), varied(5, 8), mesh.get_local_rank()
    assert_close(model(x=x.chunk(2)[rank]), MLP(8, 40)(x).chunk(2)[rank])

    class Unknown(stock.ColwiseParallel):
        pass

    with pytest.raises(TypeError, match="no equivalent of Unknown"):
        parallelize(MLP(8, 40), mesh, {"up": Unknown()})


@on_ranks(4)
def test_a_process_group_or_nothing_for_a_mesh(mesh):
    x, plan = varied(3, 8), {"up": "colwise", "down": "rowwise"}
    by_layer = MLP(8, 40)
    colwise_shard(by_layer.up), rowwise_shard(by_layer.down, torch.distributed.group.WORLD)
    for model in (parallelize(MLP(8, 40), mesh.get_group(), plan), parallelize(MLP(8, 40), plan=plan), by_layer):
        assert model.up.weight.to_local().shape == (10, 8)
        assert_close(model(x), MLP(8, 40)(x))
    assert comm.all_reduce(torch.ones(()), mesh.get_group()) == 4


@on_ranks(2)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_fp8_training_under_parallelize_module(mesh, recipe):
    reference = quantize_for_training_(MLP(32, 80), recipe)  # the cut is inside an MX block
    plan = {"up": stock.ColwiseParallel(), "down": stock.RowwiseParallel()}
    model = stock.parallelize_module(quantize_for_training_(MLP(32, 80), recipe), mesh, plan)
    inputs = [varied(2, 5, 32).requires_grad_() for _ in range(2)]
    outputs = [each(x) for each, x in zip((model, reference), inputs)]
    for out in outputs:
        out.backward(varied(2, 5, 32, seed=1))
    assert_close(outputs[0].detach() + 0, outputs[1])
    assert_close(inputs[0].grad + 0, inputs[1].grad)
    assert_close_gradients(model, reference)


def test_torchaos_names_for_arguments():
    for config, recipe in [(MXConfig(), "mxfp8"), ("rowwise", "rowwise"), (None, "tensorwise")]:
        assert linear_fn_of(quantize_for_training_(nn.Linear(4, 4), config=config)).recipe == recipe
    with pytest.raises(NotImplementedError, match="there is none for"):
        quantize_for_training_(nn.Linear(4, 4), MXConfig(scale_rounding="floor"))
    with pytest.raises(TypeError, match="pass one of them"):
        quantize_for_training_(nn.Linear(4, 4), "rowwise", config="rowwise")
    assert copy.copy(styles.PrepareFloat8Input(fwd_config_submodule_fqn="w1")) == styles.PrepareFloat8Input(child="w1")
