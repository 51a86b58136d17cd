"""colwise_shard and rowwise_shard, against the unsharded quantized model."""

import copy

import pytest
import torch
from support import oracle
from support.helpers import (
    ALL_PRESETS,
    CONFIGS,
    EXACT_PRESETS,
    GRAD_MODES,
    MLP,
    assert_close,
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
from torch.distributed.tensor.debug import CommDebugMode

from tpquant import (
    Int8Config,
    QuantizedTensor,
    colwise_shard,
    full_state_dict,
    parallelize,
    quantize_,
    rowwise_shard,
    shard,
)
from tpquant.comm.transport import recording
from tpquant.formats.configs import PRESETS
from tpquant.styles import Rowwise

# A rank's share ends within a block of each of these.
CUT_BLOCKS = ["int8-exact", "fp8-block", "mxfp8", "int4-exact", "nvfp4", Int8Config("tensor"), Int8Config((3, 5))]


def sharded_mlp(mesh, config, width=128, hidden=384, dtype=torch.float32):
    model, reference = with_reference(MLP(width, hidden).to(dtype), config)
    assert colwise_shard(model.up, mesh) is model.up
    assert rowwise_shard(model.down, mesh) is model.down
    return model, reference


@on_ranks(3, slow=[1, 2, 4])
@pytest.mark.parametrize("config", quick_and_slow([None, *ALL_PRESETS, Int8Config((3, 5))], CONFIGS), ids=str)
def test_matches_the_unsharded_model(mesh, config):
    for width, hidden in [(128, 384), (4, 5), (4, 3)]:
        model, reference = sharded_mlp(mesh, config, width, hidden)
        compare = assert_equal if config in EXACT_PRESETS else assert_close
        for mode, shape in zip(GRAD_MODES, [(width,), (2, 5, width), (3, width)]):
            with mode():
                compare(model(varied(*shape)), reference(varied(*shape)))
        assert model(torch.empty(0, width)).shape == (0, width)
        assert_same_state(full_state_dict(model), reference.state_dict())


@on_ranks(3)
@pytest.mark.parametrize("style", quick_and_slow(["rowwise_rep"], ["rowwise_rep", "colwise_rep", "packed"]))
@pytest.mark.parametrize("config", quick_and_slow(CUT_BLOCKS, CONFIGS), ids=str)
def test_a_layer_quantized_in_shards_matches_the_oracle(mesh, style, config):
    style = Rowwise(parts=2, input_layouts=Replicate()) if style == "packed" else style
    layer, x = linear_layer(300, 140), varied(4, 300, seed=3).requires_grad_()
    floats, bias, grad = layer.weight.detach().clone(), layer.bias.detach().clone(), varied(4, 140, seed=4)
    (out := quantize_(parallelize(layer, mesh, {"": style}), config)(x)).backward(grad)
    assert_close(out, oracle.linear(x, floats, bias, config))
    assert_close(x.grad, grad.double() @ oracle.weight(floats, config))


@on_ranks(2, 3)
def test_exact_presets_give_the_same_bits_in_half_precision(mesh):
    for preset in EXACT_PRESETS:
        for dtype in (torch.bfloat16, torch.float16):
            model, reference = sharded_mlp(mesh, preset, dtype=dtype)
            x = varied(7, 128, dtype=dtype)
            x[1], x[2, 5] = 0, torch.nan
            assert_equal(model(x), reference(x))


@on_ranks(2, 3)
def test_parameters_become_dtensors(mesh):
    model, _ = sharded_mlp(mesh, "int8", 8, 10)
    placements = {name: value.placements for name, value in model.named_parameters()}
    assert placements == {
        "up.weight": (Shard(0),),
        "up.bias": (Shard(0),),
        "down.weight": (Shard(1),),
        "down.bias": (Replicate(),),
    }
    assert type(model.up) is nn.Linear and isinstance(model.down.weight.to_local(), QuantizedTensor)
    assert_equal(copy.deepcopy(model)(varied(2, 8)), model(varied(2, 8)))
    assert model.to(torch.bfloat16)(varied(2, 8).bfloat16()).dtype == torch.bfloat16


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("config", quick_and_slow(["int8-exact"], [None, "int8", "mxfp8"]))
def test_the_bias_is_added_once(mesh, config):
    layer = linear_layer(4, 3)
    layer.bias.data = torch.tensor([100.0, 200, 300])
    rowwise_shard(with_reference(layer, config)[0], mesh)
    for shape in [(2, 4), (2, 5, 4)]:
        local = shard(torch.zeros(shape), mesh, [Shard(-1)]).to_local()
        for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            assert_equal(run(local), torch.tensor([100.0, 200, 300]).expand(*shape[:-1], 3))


@on_ranks(2, 3)
def test_dtensors_in_give_dtensors_out(mesh):
    model, reference = sharded_mlp(mesh, "int8-exact", 8, 10)
    x = varied(5, 2, 8)
    for placement in (Replicate(), Shard(0), Shard(2)):
        hidden = model.up(shard(x, mesh, [placement]))
        assert hidden.placements == (Shard(2),)
        assert_equal(hidden.full_tensor().clone(), reference.up(x))
        for inner in (hidden, hidden.redistribute(placements=[placement])):
            out = model.down(inner.relu())
            assert isinstance(out, DTensor) and out.placements == (Replicate(),)
            assert_equal(out.to_local(), reference(x))


@on_ranks(2)
def test_a_container_has_all_its_linears_sharded(mesh):
    up, down = nn.Sequential(linear_layer(8, 12), nn.ReLU()), nn.Sequential(linear_layer(12, 8))
    model, reference = with_reference(nn.Sequential(up, down), "int8")
    colwise_shard(up, mesh), rowwise_shard(down, mesh)
    assert_close(model(varied(3, 8)), reference(varied(3, 8)))


@on_ranks(2, 3)
def test_gradients_match(mesh):
    for config in (None, "int8-exact", "fp8-block"):
        model, reference = sharded_mlp(mesh, config, 8, 200)
        inputs = [varied(2, 3, 8).requires_grad_() for _ in range(2)]
        for module, x in zip((model, reference), inputs):
            module(x).square().sum().backward()
        assert_close(inputs[0].grad, inputs[1].grad)
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            if theirs.requires_grad:
                assert_close(ours.grad.full_tensor().clone(), theirs.grad)


@on_ranks(2)
def test_traffic_is_one_sum_and_at_most_one_max(mesh):
    for preset in ALL_PRESETS:
        model, _ = sharded_mlp(mesh, preset)
        model(varied(3, 128))  # the first collective also sets up the transport
        with torch.inference_mode(), recording() as sent, CommDebugMode() as through_torch:
            model(varied(3, 128))
        maxima = {"mxfp8": [], "fp8-block": [("max", 3 * 3)]}.get(
            preset, [("max", 3)] * bool(PRESETS[preset].activations)
        )
        assert [(kind, numel) for kind, _, numel in sent] == [*maxima, ("sum", 3 * 128)]
        assert through_torch.get_total_counts() == 0


@on_ranks(slow=[2, 3])
def test_compiled_layers_pass_a_dtensor(mesh):
    model, reference = sharded_mlp(mesh, "int8", 16, 25)
    up, down = (torch.compile(layer, fullgraph=True) for layer in (model.up, model.down))
    for tokens in (4, 7):
        hidden = up(shard(varied(tokens, 16), mesh, [Replicate()]))
        assert isinstance(hidden, DTensor)
        assert_close(down(hidden.relu()).to_local(), reference(varied(tokens, 16)))


@on_ranks(2, slow=[3])
@pytest.mark.parametrize("preset", quick_and_slow(["int8-exact"], ["int8-exact", "fp8-block", "int4-exact"]))
def test_the_whole_model_compiles_and_recompiles_stop(mesh, preset):
    model, reference = sharded_mlp(mesh, preset)
    compiled, compare = (
        torch.compile(model, fullgraph=True),
        assert_equal if preset in EXACT_PRESETS else assert_close,
    )
    for tokens in (1, 5, 9, 125, 256):
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile" if tokens > 5 else "default"):
            compare(compiled(varied(tokens, 128)), reference(varied(tokens, 128)))
    inputs = [varied(3, 128).requires_grad_() for _ in range(2)]
    for module, x in zip((compiled, reference), inputs):
        module(x).square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)


@on_ranks(2)
def test_mistakes_are_named(mesh):
    model, _ = sharded_mlp(mesh, Int8Config(4), 8, 12)
    with pytest.raises(RuntimeError, match=r"\[2, 5\].*this rank's 6 features or all 12"):
        model.down(torch.ones(2, 5))
    with pytest.raises(RuntimeError, match="last dim must be 8"):
        model.up(torch.ones(2, 5))
    with pytest.raises(RuntimeError, match="dtype"):
        model.down(torch.ones(2, 6, dtype=torch.float16))
    with pytest.raises(ValueError, match="already sharded"):
        rowwise_shard(model.up, mesh)
    with pytest.raises(ValueError, match="no linear layer"):
        colwise_shard(nn.ReLU(), mesh)


@on_ranks((2, 2))
def test_a_two_dimensional_mesh_needs_its_dim_named(mesh):
    with pytest.raises(ValueError, match=r"mesh\['tp'\]"):
        colwise_shard(quantize_(nn.Linear(4, 4)), mesh)
    model, reference = sharded_mlp(mesh["tp"], "int8-exact")
    x = varied(3, 128, seed=mesh["dp"].get_local_rank())
    assert_equal(model(x), reference(x))
