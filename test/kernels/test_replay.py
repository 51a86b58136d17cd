"""A recording gives torch's bits for new values, and runs a model's small ops without Python."""

import itertools
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import assert_equal, dtypes
from support.invariant_cases import assert_same_bits, normal, threads

from tpquant.kernels import invariant as kernels
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.cpu.replay import Arena, Recording, _NativeRun
from tpquant.kernels.functions import Function

BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, operator.itruediv]


def check_replay(function, *inputs, is_native=True):
    """`function` returns a list of tensors."""
    recording = Recording(function, Arena())
    assert recording.is_replayable
    assert ([type(part) for part in recording.parts] == [_NativeRun]) == is_native
    for actual, expected in zip(recording.output, function(), strict=True):
        assert_same_bits(actual, expected)
    for seed, x in enumerate(inputs, 10):
        x.copy_(normal(*x.shape, seed=seed, dtype=x.dtype))
    for actual, expected in zip(recording.replay(), function(), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(("dtype", "other_dtype"), list(itertools.product(FLOATS, FLOATS)))
def test_arithmetic_with_any_kind_of_operand(dtype, other_dtype):
    x, y = normal(3, 67, seed=0, dtype=dtype), normal(3, 67, seed=1, dtype=other_dtype)

    def function():
        results = []
        for left, right in itertools.product([x, x[0, 0]], [y, y[:, :1], y[:1, :1], y[1, 1], 0.3, 257]):
            results += [result for op in BINARY for result in (op(left, right), op(right, left))]
            results += [op(x.clone(), right) for op in IN_PLACE if left is x]
        return [*results, x**2, -x, x.clone().neg_(), x.clone().copy_(y[0]), x.to(other_dtype)]

    check_replay(function, x, y)


@settings(max_examples=30)
@given(dtypes, dtypes, st.lists(st.integers(1, 3), max_size=4), st.integers(1, 300))
def test_a_replay_gives_torchs_bits_for_new_values(dtype, other_dtype, leading, width):
    x, y = torch.randn(*leading, 2 * width).to(dtype), torch.randn(2 * width).to(other_dtype)

    def function():
        turned = torch.cat([-x[..., width:], x[..., :width]], -1) * y
        turned += x.transpose(0, -1).contiguous().transpose(0, -1)
        pairs = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        pairs[..., ::2] *= x[..., :1]
        return [(turned + pairs * 0.3 + x).to(torch.bfloat16)]

    check_replay(function, x, y)


def test_threads_share_out_five_dims():
    x, y = torch.randn(5, 7, 9, 11, 37), torch.randn(37, 11, 9, 7, 5)
    with threads(3):
        check_replay(lambda: [x - y.permute(4, 3, 2, 1, 0)], x, y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_of_invariant_ops_is_all_native(mode):
    x, weight = torch.randn(2, 3, 40), torch.randn(17, 40)

    def function():
        scale = kernels.elementwise(kernels.row_sum(x**2, 40) + 1e-6, None, Function.RSQRT, 0.0)
        logits = kernels.matmul((x * scale).transpose(0, 1), weight.T.expand(3, -1, -1), True)
        return [kernels.softmax(logits.mT, 1.0, False).half().mT.flatten().type_as(x).square()]

    with mode():
        check_replay(function, x, weight)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.add(x, x, alpha=0.3),
        lambda x: torch.rsub(x, 1, alpha=0.3),
        lambda x: torch.div(x, 0.3, rounding_mode="floor"),
        lambda x: x**3,
        lambda x: x * torch.arange(2),
        lambda x: x.double() + 0.1,
        lambda x: x + x.permute(5, 4, 3, 2, 1, 0),
    ],
)
def test_other_ops_stay_with_torch(op):
    x = torch.randn([2] * 6)
    check_replay(lambda: [op(x)], x, is_native=False)


def test_a_write_in_place_happens_once_a_run():
    count = torch.zeros(3)
    recording = Recording(lambda: count.add_(1), Arena())
    assert_equal(recording.replay(), torch.full((3,), 2.0))


@pytest.mark.parametrize("look", [torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: float(x[0])])
def test_a_look_at_values_is_not_replayed(look):
    x = torch.ones(3)
    assert not Recording(lambda: look(x), Arena()).is_replayable
