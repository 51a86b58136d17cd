import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import assert_equal, assert_same_weight, configs, quantized, varied

from tpquant import Int8Config, QuantizedTensor


@settings(max_examples=settings().max_examples * 2)
@given(config=configs, dim=st.integers(0, 1), from_floats=st.booleans(), data=st.data())
def test_a_copy_into_a_slice_is_right_or_raises(config, dim, from_floats, data):
    target, source = quantized(24, 72, config=config), quantized(24, 72, config=config, seed=1)
    count = data.draw(st.sampled_from([0, 1, 4, 12, 24]))
    to, start = (data.draw(st.sampled_from([0, 3, 4, 12])) % (25 - count) for _ in range(2))
    piece, expected = source.narrow(dim, start, count), target.dequantize()
    try:
        target.narrow(dim, to, count).copy_(piece.dequantize() if from_floats else piece)
    except ValueError:
        assert dim == 1 or source.block_size[0] != 1, "whole rows have scales of their own"
    else:
        written = target.narrow(dim, to, count).dequantize()
        torch.testing.assert_close(written, piece.dequantize(), rtol=0.2 * from_floats, atol=0.02 * from_floats)
        expected.narrow(dim, to, count).copy_(written)
    assert_equal(target.dequantize(), expected)


def test_whole_blocks_can_be_overwritten():
    config = Int8Config((4, 8))
    target, source, floats = (
        quantized(8, 16, config=config),
        quantized(8, 16, config=config, seed=1),
        varied(4, 16),
    )
    target[:4].copy_(source[4:])
    target[4:].copy_(floats)
    assert_same_weight(target[:4], source[4:])
    assert_same_weight(target[4:], QuantizedTensor.from_float(floats, config))


def test_part_of_a_block_takes_codes_with_the_same_scale():
    source = quantized(4, 16)
    target = source.clone()
    target.qdata.zero_()
    for half in (slice(0, 8), slice(8, 16)):
        target[:, half].copy_(source[:, half])
    assert_same_weight(target, source)


@given(config=configs, dim=st.integers(0, 1), parts=st.integers(1, 5))
def test_a_preallocated_shard_takes_any_chunk(config, dim, parts):
    weight = quantized(22, 70, config=config)
    chunks = weight.chunk(parts, dim)
    for chunk in chunks:
        shard = weight.new_zeros(chunks[0].shape).narrow(dim, 0, chunk.shape[dim])
        assert_equal(shard.copy_(chunk).dequantize(), chunk.dequantize())


def test_floats_are_refused_where_the_scales_would_depend_on_the_cut():
    with pytest.raises(ValueError, match="only part of its scale blocks"):
        quantized(4, 16)[:, :8].clone().copy_(torch.ones(4, 8))


def test_another_format_is_refused():
    with pytest.raises(ValueError, match="formats differ"):
        quantized(4, 16).copy_(quantized(4, 16, config="fp8"))
