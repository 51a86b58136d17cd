import pytest
import torch
from hypothesis import example, given, settings
from support import recurrent_cases as cases
from support.backends import BACKENDS, using
from support.helpers import assert_equal
from support.selection import Needs

from tpquant.invariant import recurrence
from tpquant.kernels import recurrent as kernels
from tpquant.kernels.cpu import native
from tpquant.kernels.cpu.replay import Arena, Recording
from tpquant.kernels.functions import Action

MOST_TOKENS = {"native": 140, "reference": 20, "triton": 5}


def examples_for(backend):
    return settings(
        max_examples=max(settings().max_examples // {"native": 4, "reference": 10, "triton": 50}[backend], 1)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_convolution_matches_float64_however_it_is_cut(backend):
    sizes = {"rows": 2, "tokens": 9, "channels": 7, "taps": 3, "dilation": 2, "spare": 1}

    @examples_for(backend)
    @given(cases.convolution_problems(MOST_TOKENS[backend]))
    @example(sizes | {"has_bias": True, "by_token": False, "dtype": torch.bfloat16, "seed": 3})
    def check(problem):
        cases.check_convolution("cpu", **problem)

    with using(backend):
        check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_recurrence_matches_float64_however_it_is_cut(backend):
    sizes = {"rows": 2, "tokens": MOST_TOKENS[backend], "key_heads": 1, "group": 2, "key_size": 5}

    @examples_for(backend)
    @given(cases.recurrence_problems(MOST_TOKENS[backend]))
    @example(sizes | {"value_size": 7, "kind": "kimi", "dtype": torch.bfloat16, "seed": 3})
    def check(problem):
        cases.check_recurrence("cpu", **problem)

    with using(backend):
        check()


@pytest.mark.parametrize("has_actions", [False, True])
@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_recurrences_gradients_match_float64(kind, has_actions):
    cases.check_recurrence_gradients("cpu", kind, has_actions)


@pytest.mark.parametrize("has_actions", [False, True])
@pytest.mark.parametrize("by_token", [False, True])
def test_a_convolutions_gradients_match_float64(by_token, has_actions):
    cases.check_convolution_gradients("cpu", by_token, has_actions)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("updates", [[0, 0, 2, 0, 1, 0], [-1, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 3]])
def test_a_bad_update_is_an_error_and_changes_no_state(backend, updates):
    x, states, updates = torch.ones(3, 1, 2), torch.zeros(2, 1, 2, 2), torch.tensor(updates).view(3, 2)
    with using(backend):
        with pytest.raises(IndexError, match="slot"):
            kernels.recur(x, x, x, -x[..., None], None, states, updates, 1.0, False)
        with pytest.raises(IndexError, match="slot"):
            kernels.convolve(x[:, 0], torch.ones(2, 3), None, states[:, 0], updates, 1)
    assert not states.any()


def test_on_a_gpu_a_bad_slot_gives_nan_and_changes_no_state():
    x, states, updates = torch.ones(2, 1, 2), torch.zeros(3, 1, 2, 2), torch.tensor([[1, 0], [-1, 0]])
    with using("triton"):
        assert kernels.recur(x, x, x, -x[..., None], None, states[1:2], updates, 1.0, False).isnan().all()
        assert kernels.convolve(x[:, 0], torch.ones(2, 3), None, states[1:2, 0], updates, 1).isnan().all()
    assert not states.any()


def test_a_state_of_the_wrong_shape_is_an_error():
    x, updates = torch.ones(3, 1, 2), torch.zeros(3, 2, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="state has shape"):
        kernels.recur(x, x, x, -x[..., None], None, torch.zeros(1, 1, 2, 1), updates, 1.0, False)
    with pytest.raises(RuntimeError, match="state has shape"):
        kernels.convolve(x[:, 0], torch.ones(2, 3), None, torch.zeros(1, 2, 3), updates, 2)


def test_flushing_subnormals_changes_no_bit():
    x, state = torch.zeros(1, 40, 1, 8), torch.full((1, 1, 8, 8), 1e-30)
    operands = x + 1, x, x, x[..., None] - 1, None, state, None, 1.0, False
    expected = recurrence.recur(*operands)[0]
    torch.set_flush_denormal(True)
    try:
        found = recurrence.recur(*operands)[0]
    finally:
        torch.set_flush_denormal(False)
    assert_equal(found, expected)
    assert found[0, 0].all() and not found[0, -1].any()


def test_a_replayed_step_is_all_native():
    projected, weight, decay = torch.randn(2, 30), torch.randn(24, 1, 4), -torch.rand(2, 1)
    inputs, states = torch.zeros(3, 3, 24), torch.zeros(3, 1, 8, 8)
    updates = torch.tensor([[2, Action.CONTINUE], [0, Action.CONTINUE]])

    def step(inputs=inputs, states=states):
        mixed = kernels.convolve(projected[:, :24], weight.squeeze(1), None, inputs.mT, updates, 1)
        return kernels.recur(*mixed[:, None].split(8, -1), decay[..., None, None], -decay, states, updates, 1.0, True)

    recording = Recording(step, Arena())
    assert recording.is_replayable and len(recording.parts) == 1
    projected.normal_()
    updates[0, 0] = 1
    expected = step(inputs.clone(), states.clone())
    assert_equal(recording.replay(), expected)


@pytest.mark.skipif(native.instruction_set() not in ("avx512", "amx"), reason=Needs.AVX512.value)
@pytest.mark.parametrize("kind", cases.KINDS)
def test_avx2_and_avx512_give_the_same_bits(kind):
    operands = *cases.recurrence_operands(2, 70, kind, 1, 2, 32, 150, torch.float32), None, 0.3, True
    with using("avx2"):
        narrow = recurrence.recur(*operands)[0]
    assert_equal(recurrence.recur(*operands)[0], narrow)
