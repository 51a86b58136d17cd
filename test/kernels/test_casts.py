import ml_dtypes
import numpy as np
import pytest
import torch
from support import oracle
from support.helpers import CONFIGS, assert_equal, varied
from support.selection import quick_and_slow

from tpquant import Float8Config, Int8Config, MXConfig, QuantizedTensor
from tpquant.formats import casts

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(("dtype", "oracle"), [(E4M3, ml_dtypes.float8_e4m3fn), (E5M2, ml_dtypes.float8_e5m2)])
def test_fp8_codes_match_ml_dtypes_for_every_bfloat16(dtype, oracle):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    values = values[values.isfinite()]
    codes = casts.encode(values, torch.ones(1), [(0, 0)], dtype)
    largest = float(ml_dtypes.finfo(oracle).max)
    expected = np.clip(values.numpy(), -largest, largest).astype(oracle)
    assert np.array_equal(codes.view(torch.uint8).numpy(), expected.view(np.uint8))


def test_e4m3_saturates():
    codes = casts.encode(torch.tensor([448.0, 465, 1000, -1000]), torch.ones(1), [(0, 0)], E4M3)
    assert codes.float().tolist() == [448, 448, 448, -448]


def test_e8m0_scales_match_ml_dtypes():
    raw = torch.arange(255, dtype=torch.uint8)
    expected = raw.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert np.array_equal(casts.scale_values(raw.view(torch.float8_e8m0fnu)).numpy(), expected)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("rule", ["floor", "rceil"])
def test_mx_matches_torchao(dtype, rule):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    weight = varied(64, 256)
    weight[3, :32] = 0
    scale, codes = to_mx(weight, dtype, 32, ScaleCalculationMode[rule.upper()])
    ours = QuantizedTensor.from_float(weight, MXConfig(dtype=dtype, scale_rounding=rule))
    assert_equal(ours.scale.view(torch.uint8), scale.view(torch.uint8).view(64, 8))
    assert_equal(ours.qdata.float(), codes.float())


@pytest.mark.parametrize("granularity", ["row", "tensor", (128, 128)])
def test_fp8_matches_torchao(granularity):
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

    weight = varied(256, 384)
    theirs = {"row": PerRow(), "tensor": PerTensor()}.get(granularity) or PerBlock([128, 128])
    expected = Float8Tensor.from_hp(weight, granularity=theirs)
    ours = QuantizedTensor.from_float(weight, Float8Config(granularity))
    assert_equal(ours.scale, expected.scale)
    assert_equal(ours.qdata.float(), expected.qdata.float())


@pytest.mark.parametrize("config", ["int8", "fp8-block", "mxfp8", Int8Config("tensor")], ids=str)
def test_large_weights_are_encoded_in_panels_with_the_same_result(config):
    weight = varied(700, 1000)
    ours = QuantizedTensor.from_float(weight, config)
    assert_equal(ours.qdata.float(), casts.encode(weight, ours.scale, ours.grid.blocking, ours.qdata.dtype).float())


def test_ragged_int8_blocks_match_a_plain_loop():
    weight = varied(7, 11)
    ours = QuantizedTensor.from_float(weight, Int8Config((3, 4)))
    assert ours.scale.shape == (3, 3)
    for row in range(0, 7, 3):
        for col in range(0, 11, 4):
            block = weight[row : row + 3, col : col + 4].numpy()
            scale = np.abs(block).max() / np.float32(127)
            assert ours.scale[row // 3, col // 4].item() == scale
            assert np.array_equal(ours.qdata[row : row + 3, col : col + 4].numpy(), np.rint(block / scale))


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_zero_and_tiny_blocks_stay_finite(config):
    weight = torch.zeros(3, 40)
    assert_equal(QuantizedTensor.from_float(weight, config).dequantize(), weight)
    weight[1], weight[2] = 1e-44, 1e-38
    weight[0] = 1  # exact sums over groups need a weight of some usual size
    assert QuantizedTensor.from_float(weight, config).dequantize()[1:].abs().max() < 3e-38
    if not oracle.unit_of(config):
        assert QuantizedTensor.from_float(weight[1:], config).dequantize().abs().max() < 3e-38


@pytest.mark.parametrize("config", quick_and_slow(["mxfp8"], ["int8", "fp8", "mxfp8", "int4", "nvfp4"]))
def test_compiled_quantization_gives_the_same_bits(config):
    weight = varied(6, 32, dtype=torch.bfloat16).clamp(-0.5, 0.5)
    weight[:, 0] = torch.tensor([1 - 2**-8, 1, 1 + 2**-7, 1.75 - 2**-7, 1.75, 1.75 + 2**-7])

    def parts(values):
        result = QuantizedTensor.from_float(values, config)
        return result.qdata.view(torch.uint8), casts.scale_values(result.scale)

    assert_equal(torch.compile(parts, fullgraph=True)(weight), parts(weight))
