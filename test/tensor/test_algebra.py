"""Layout ops commute with dequantize, bit for bit."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import GRAD_MODES, assert_equal, assert_same_weight, configs, dtypes, quantized

from tpquant import Int8Config, QuantizedTensor

VIEWS = ["slice", "narrow", "split", "split_with_sizes", "chunk", "select", "t", "transpose", "permute"]
VIEWS += ["unsqueeze", "squeeze", "view"]
COPIES = ["index_select", "cat", "contiguous", "clone", "pad"]


def draw_op(draw, name, shape):
    """A function that applies the op, with arguments that suit this shape."""
    ndim = len(shape)
    dim = draw(st.integers(-ndim, ndim - 1))
    size = shape[dim]
    start, stop = sorted(draw(st.lists(st.integers(0, size), min_size=2, max_size=2)))
    number, edge = draw(st.integers(1, 7)), st.none() | st.integers(-size - 2, size + 2)
    if name == "slice":
        index = (slice(None),) * (dim % ndim) + (slice(draw(edge), draw(edge)),)
        return lambda x: x[index]
    if name == "select" and size and ndim > 1:
        index = draw(st.integers(-size, size - 1))
        return lambda x: x.select(dim, index)
    if name == "index_select" and size:
        indices = torch.tensor(draw(st.lists(st.integers(0, size - 1), max_size=9)), dtype=torch.long)
        return lambda x: x.index_select(dim, indices)
    if name == "permute":
        order = draw(st.permutations(range(ndim)))
        return lambda x: x.permute(order)
    if name == "view":
        total = math.prod(shape)
        first = draw(st.sampled_from([d for d in range(1, total + 1) if total % d == 0] or [0]))
        target = draw(st.sampled_from([(total,), (first, total // max(first, 1)), (first, 1, total // max(first, 1))]))
        return lambda x: x.reshape(target)
    return {
        "narrow": lambda x: x.narrow(dim, start, stop - start),
        "split": lambda x: x.split(number, dim)[min(1, max(size - 1, 0) // number)],
        "split_with_sizes": lambda x: x.split([start, stop - start, size - stop], dim)[number % 3],
        "chunk": lambda x: x.chunk(number, dim)[-1],
        "t": lambda x: x.t() if ndim <= 2 else x.mT,
        "transpose": lambda x: x.transpose(dim, 0),
        "unsqueeze": lambda x: x.unsqueeze(dim),
        "squeeze": lambda x: x.squeeze(dim) if ndim > 1 else x,
        "cat": lambda x: torch.cat([x.narrow(dim, stop, size - stop), x.narrow(dim, start, stop - start), x], dim),
        "contiguous": lambda x: x.contiguous(),
        "pad": lambda x: torch.nn.functional.pad(x, (0, number)),
    }.get(name, torch.clone)


@st.composite
def tensors(draw):
    shape = draw(st.sampled_from([(), (), (3,)])) + draw(st.sampled_from([(12, 40), (7, 70), (1, 9), (130, 260)]))
    return quantized(*shape, config=draw(configs), dtype=draw(dtypes))


def check(actual, expected):
    assert isinstance(actual, QuantizedTensor)
    assert_equal(actual.dequantize(), expected)
    assert actual.stride() == actual.codes.stride()
    assert list(actual.scale.shape) == actual.grid.counts(actual.grid.folded_from or actual.shape)


@pytest.mark.parametrize("name", VIEWS + COPIES)
@settings(max_examples=settings().max_examples // 5)
@given(x=tensors(), data=st.data())
def test_each_op(name, x, data):
    op = draw_op(data.draw, name, x.shape)
    result, expected = op(x), op(x.dequantize())
    check(result, expected)
    if name in VIEWS and expected._is_view() and expected.numel():
        assert (result.stride(), result.storage_offset()) == (expected.stride(), expected.storage_offset())
        for part in ("qdata", "scale"):
            assert getattr(result, part).untyped_storage().data_ptr() == getattr(x, part).untyped_storage().data_ptr()


@settings(max_examples=settings().max_examples * 2)
@given(x=tensors(), mode=st.sampled_from(GRAD_MODES), data=st.data())
def test_chains(x, mode, data):
    expected = x.dequantize()
    with mode():
        for name in data.draw(st.lists(st.sampled_from(VIEWS + COPIES), min_size=2, max_size=6)):
            op = draw_op(data.draw, name, x.shape)
            x, expected = op(x), op(expected)
            check(x, expected)
            if x.grid.folded_from:
                break


@given(x=tensors(), data=st.data())
def test_joining_the_pieces_restores_the_tensor(x, data):
    dim = data.draw(st.integers(0, x.ndim - 1))
    cuts = sorted(data.draw(st.lists(st.integers(0, x.shape[dim]), max_size=3)))
    assert_same_weight(torch.cat([piece.clone() for piece in x.tensor_split(cuts, dim)], dim), x)


def test_a_slice_holds_only_the_scales_it_touches():
    weight = quantized(4, 128, config=Int8Config(32))
    assert_equal(weight[1:3, 16:64].scale, weight.scale[1:3, :2])
    assert_equal(weight[:, 63:65].scale, weight.scale[:, 1:3])
    assert weight[:, 40:40].scale.numel() == 0


@pytest.mark.parametrize("step", [2, 4, 8])
def test_stepped_slices(step):
    weight = quantized(9, 50, config=Int8Config(4))
    check(weight[1::step, 3::step], weight.dequantize()[1::step, 3::step])


def test_views_that_a_grid_expresses_stay_usable():
    weight = quantized(12, 64, config=Int8Config(32))
    for view in (
        lambda x: x.view(3, 4, 64)[1],
        lambda x: x.view(12, 2, 32)[:, 1],
        lambda x: x.view(-1)[40:100],
    ):
        check(view(weight), view(weight.dequantize()))


def test_a_view_across_blocks_can_be_undone_but_not_cut():
    weight = quantized(8, 8, config=Int8Config((4, 4)))
    assert_same_weight(weight.view(-1).view(8, 8), weight)
    with pytest.raises(NotImplementedError, match="across its scale blocks"):
        weight.view(-1)[3:9]


@pytest.mark.parametrize(
    ("op", "name"),
    [(torch.exp, "aten.exp"), (lambda x: x + 1, "aten.add"), (lambda x: x[:, ::3], "index_select")],
)
def test_an_unsupported_op_is_named(op, name):
    with pytest.raises(NotImplementedError, match=name) as error:
        op(quantized(4, 16, config=Int8Config(4)))
    assert name == "index_select" or ".dequantize()" in str(error.value)


def test_cat_refuses_mixed_formats():
    for other in (quantized(2, 4, config="fp8"), torch.zeros(2, 4)):
        with pytest.raises(NotImplementedError, match=r"aten\.cat"):
            torch.cat([quantized(2, 4), other])
