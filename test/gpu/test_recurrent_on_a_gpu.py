"""Needs an NVIDIA GPU, and is skipped without one."""

import pytest
import torch
from support.selection import Needs

if not torch.cuda.device_count():
    Needs.GPU.skip()

from support import recurrent_cases as cases
from support.helpers import assert_equal

from tpquant.kernels import recurrent as kernels

RECURRENCES = [
    ("delta", 128, 128, torch.bfloat16),
    ("kimi", 96, 40, torch.float16),
    ("mamba2", 256, 64, torch.float32),
    ("mamba", 16, 150, torch.float32),
]


@pytest.mark.parametrize(("kind", "key_size", "value_size", "dtype"), RECURRENCES)
def test_a_recurrence_matches_float64_however_it_is_cut(kind, key_size, value_size, dtype):
    sizes = {"key_heads": 2, "group": 2, "key_size": key_size, "value_size": value_size}
    for seed, (rows, tokens) in enumerate([(1, 1), (3, 100)]):
        cases.check_recurrence("cuda", seed, rows=rows, tokens=tokens, kind=kind, dtype=dtype, **sizes)


@pytest.mark.parametrize(("taps", "dilation", "dtype"), [(4, 1, torch.bfloat16), (3, 2, torch.float32)])
def test_a_convolution_matches_float64_however_it_is_cut(taps, dilation, dtype):
    sizes = {"rows": 3, "channels": 300, "taps": taps, "dilation": dilation, "has_bias": dilation > 1, "dtype": dtype}
    for seed, tokens in enumerate([1, 2, 9, 100]):
        cases.check_convolution("cuda", seed, tokens=tokens, spare=seed % 2, by_token=seed == 2, **sizes)


def test_gradients_match_float64():
    cases.check_convolution_gradients("cuda", False, True)
    cases.check_recurrence_gradients("cuda", "delta", True)


def test_a_cuda_graph_follows_new_updates():
    x, weight, decay = torch.randn(2, 48).cuda(), torch.randn(48, 4).cuda(), -torch.rand(2, 1).cuda()
    inputs, states = torch.zeros(3, 3, 48).cuda(), torch.zeros(3, 1, 16, 16).cuda()
    updates = torch.tensor([[2, 0], [0, 0]]).cuda()

    def step(inputs, states):
        mixed = kernels.convolve(x, weight, None, inputs.mT, updates, 1)
        return kernels.recur(*mixed[:, None].split(16, -1), decay[..., None, None], -decay, states, updates, 1.0, True)

    step(inputs, states)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(inputs, states)
    x.normal_()
    updates[0, 0] = 1
    expected = step(inputs.clone(), states.clone())
    graph.replay()
    assert_equal(out, expected)
