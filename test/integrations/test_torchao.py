import copy

import pytest
import torch
import torchao.quantization as ao
from support.helpers import MLP, assert_close, assert_equal, assert_same_state, varied
from support.ranks import on_ranks
from torch.distributed.tensor import Shard

import tpquant
from tpquant import Float8Config, Int8Config, MXConfig, QuantizedTensor, quantize_

E4M3, E5M2, QUIET = torch.float8_e4m3fn, torch.float8_e5m2, {"set_inductor_config": False}
BLOCKS = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
PLAN = {"up": "colwise", "down": "rowwise"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (ao.Int8WeightOnlyConfig(), "int8"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), Int8Config(32)),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), Int8Config("tensor")),
        (ao.Int8DynamicActivationInt8WeightConfig(), "int8-dynamic"),
        (ao.Float8WeightOnlyConfig(), "fp8"),
        (ao.Float8WeightOnlyConfig(E5M2), Float8Config(dtype=E5M2)),
        (ao.Float8DynamicActivationFloat8WeightConfig(), Float8Config("tensor", E4M3)),
        (ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()), "fp8-dynamic"),
        (ao.Float8DynamicActivationFloat8WeightConfig(granularity=BLOCKS), "fp8-block"),
        (Int8Config(ao.PerGroup(8)), Int8Config(8)),
        (Float8Config(ao.PerAxis(0)), "fp8"),
    ],
)
def test_their_configs_in_our_quantize(theirs, ours):
    assert_same_state(quantize_(MLP(64, 200), theirs).state_dict(), quantize_(MLP(64, 200), ours).state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (ao.Int4WeightOnlyConfig, "Int4WeightOnlyConfig has no equivalent"),
        (lambda: ao.Int8DynamicActivationInt8WeightConfig(ao.MappingType.ASYMMETRIC), "act_mapping_type=.*ASYMMETRIC"),
        (lambda: ao.Int8DynamicActivationInt8WeightConfig(reduce_range=True), "reduce_range=True"),
        (lambda: ao.Float8DynamicActivationFloat8WeightConfig(activation_value_ub=9.0), "activation_value_ub=9.0"),
        (lambda: Int8Config(ao.PerRow(0)), r"PerRow\(dim=0\) has no equivalent"),
    ],
)
def test_what_has_no_equivalent_is_refused_by_name(make, message):
    with pytest.raises(NotImplementedError, match=message):
        quantize_(MLP(8, 8), make())


@pytest.mark.parametrize("config", [Int8Config(activations=torch.int16), Float8Config((4, 4)), MXConfig()])
def test_our_configs_in_their_quantize(config):
    ao.quantize_(model := MLP(64, 40), config)
    assert_same_state(model.state_dict(), quantize_(MLP(64, 40), config).state_dict())
    for name in ("up", "up.weight"):
        ao.quantize_(model := MLP(64, 40), ao.FqnToConfig({name: config}), filter_fn=None)
        assert isinstance(model.up.weight, QuantizedTensor) and not isinstance(model.down.weight, QuantizedTensor)


def by_torchao(config, dtype=torch.float32):
    ao.quantize_(model := MLP(256, 384).to(dtype), config)
    return model


@on_ranks(3, slow=[2])
def test_a_model_that_torchao_quantized_shards_losslessly(mesh, tmp_path):
    for config, dtype, tolerance in [
        (ao.Int8WeightOnlyConfig(**QUIET), torch.float32, None),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(128), **QUIET), torch.float32, None),
        (ao.Int8DynamicActivationInt8WeightConfig(**QUIET), torch.float32, 0.05),
        (ao.Float8WeightOnlyConfig(**QUIET), torch.bfloat16, None),
    ]:
        theirs, x = by_torchao(config, dtype), varied(5, 256, dtype=dtype)
        planned, by_hand = tpquant.parallelize(copy.deepcopy(theirs), mesh, PLAN), copy.deepcopy(theirs)
        tpquant.colwise_shard(by_hand.up, mesh), tpquant.rowwise_shard(by_hand.down, mesh)
        tpquant.save(theirs, tmp_path / str(mesh.get_local_rank()))
        for model in (
            planned,
            by_hand,
            tpquant.load(tmp_path / str(mesh.get_local_rank()), model=MLP(256, 384).to(dtype)),
        ):
            assert_close(model(x).detach(), theirs(x).detach(), tolerance)
            for name in ("up.weight", "down.weight"):
                assert_same_values(tpquant.full_state_dict(model)[name], theirs.get_parameter(name))


def assert_same_values(ours, theirs):
    assert_equal(ours.qdata.float(), theirs.qdata.float())
    assert_equal(ours.scale.flatten(), theirs.scale.flatten().float())
    assert_equal(ours.dequantize(), theirs.dequantize())


@on_ranks(2)
def test_single_tensors_keep_their_blocks_and_activations(mesh):
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    for granularity in (ao.PerTensor(), ao.PerRow(), BLOCKS[1]):
        theirs = ao.Float8Tensor.from_hp(
            varied(384, 256), E4M3, granularity, act_quant_kwargs=QuantizeTensorToFloat8Kwargs()
        )
        sharded = tpquant.shard(theirs, mesh, [Shard(0)])
        assert sharded.to_local().format.activations == E4M3
        assert_equal(sharded.full_tensor().dequantize(), theirs.dequantize())


@on_ranks(2)
def test_tensors_with_no_equivalent_leave_the_model_unchanged(mesh):
    model = by_torchao(ao.Int8WeightOnlyConfig(**QUIET))
    with pytest.raises(ValueError, match=r"up\.weight is already quantized"):
        quantize_(model)
    for weight, message in [
        (ao.Int8Tensor.from_hp(varied(256, 384), ao.PerRow(), ao.MappingType.ASYMMETRIC), "has torchao's zero_point"),
        (ao.IntxUnpackedToInt8Tensor.from_hp(varied(256, 384), (1, 32), torch.int2), "is a torchao IntxUnpacked"),
    ]:
        model.down.weight = torch.nn.Parameter(weight, requires_grad=False)
        with pytest.raises(NotImplementedError, match=f"down.weight {message}"):
            tpquant.parallelize(model, mesh, PLAN)
        assert isinstance(model.up.weight, ao.Int8Tensor)
