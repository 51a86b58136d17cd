"""All of the CUDA path that a CPU can check: its arithmetic, its dispatch, and that its kernel compiles."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import fake_gpu
from helpers import ALL_PRESETS, CONFIGS, assert_close, assert_equal, linear_problems, quantized, varied
from hypothesis import given, settings
from torchao.prototype.mx_formats.utils import to_blocked

from tpquant import _torch, kernels, oplib, quantize_for_training_
from tpquant.kernels import cuda, reference, scaled_mm
from tpquant.tensor import expert_linear
from tpquant.training.casts import cast
from tpquant.training.recipes import RECIPES

interpreted = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="test/gpu runs the real kernel")


@interpreted
@settings(max_examples=settings().max_examples // 3)
@given(linear_problems(widest=300))
def test_matches_the_reference_in_tritons_interpreter(problem):
    x, codes, scale, bias, spec = problem
    if x.dtype == torch.bfloat16:  # which the interpreter cannot multiply
        x, bias = x.float(), bias if bias is None else bias.float()
    compare = assert_equal if spec.exact else assert_close
    compare(cuda.linear(x, codes, scale, bias, spec), reference.linear(x, codes, scale, bias, spec))
    operands = x, codes, scale, spec, cuda.activation_scales(x, spec) if spec.activations else None
    compare(cuda.accumulate(*operands), reference.accumulate(*operands))


@interpreted
@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_experts_and_transposed_weights_in_the_interpreter(config):
    stack, x = quantized(5, 20, 70, config=config)[1:], varied(30, 70, seed=1)
    ends = torch.tensor([3, 3, 24, 29], dtype=torch.int32)  # one expert has no token, and one token no expert
    for tokens, weights in [(x, stack), (x[:, :20], stack.mT)]:
        expected = expert_linear.expert_linear(tokens, weights, ends)
        with mock.patch.object(kernels, "backend", lambda *operands: cuda):
            actual = expert_linear.expert_linear(tokens, weights, ends)
        (assert_equal if weights.spec.exact else assert_close)(actual, expected)


def test_two_int8_products_are_exact_over_the_full_range():
    weight = quantized(3, 140_000, config="int8-exact")  # long enough to overflow an int32
    weight.qdata[0], weight.qdata[1] = -128, 127
    x = torch.randint(-32767, 32768, (3, 140_000))
    x[0], x[1] = -32767, 32767
    sums = cuda.accumulate(x.float(), weight.qdata, weight.scale, weight.spec, torch.ones(3, 1))
    assert_equal(sums, x @ weight.qdata.long().T)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_scaled_mm_with_padding_matches_emulation(recipe):
    """torch has a CPU `_scaled_mm` for one scale, which is all that these take below compute capability 9."""
    results = []
    for supported in (False, True):
        torch.manual_seed(0)
        layer, x = quantize_for_training_(torch.nn.Linear(21, 5), recipe), varied(7, 21).requires_grad_()
        weight = quantized(5, 21, config="fp8-dynamic")
        with (
            mock.patch.object(scaled_mm, "is_supported", return_value=supported),
            mock.patch.object(_torch, "scaled_mm", wraps=_torch.scaled_mm) as calls,
        ):
            (out := layer(x)).backward(varied(7, 5))
            served = (cuda if supported else reference).linear(
                x.detach(), weight.qdata, weight.scale, None, weight.spec
            )
        assert calls.call_count == 4 * supported
        results.append([out.detach(), x.grad, layer.weight.grad, served])
    for expected, actual in zip(*results):
        assert_close(actual, expected)


def test_mx_scales_are_laid_out_as_torchao_lays_them_out():
    operand = cast(varied(130, 170), torch.float8_e4m3fn, 32, None)
    with mock.patch.object(_torch, "scaled_mm", return_value=torch.zeros(130, 144)) as call:
        scaled_mm.on_device(operand, operand, torch.float32, 32)
    expected = to_blocked(operand.scale.to(torch.float8_e8m0fnu).view(torch.uint8))
    assert_equal(call.call_args.args[2].view(torch.uint8), expected)


def checked_int_mm(a, b):
    """The limits in `_int_mm_out_cuda`, which torch's fake kernel leaves out."""
    assert a.shape[0] > 16 and all(size > 0 and size % 8 == 0 for size in b.shape)
    assert a.is_contiguous() and b.t().is_contiguous()
    return torch._int_mm(a, b)


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0)])
@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_dispatch_keeps_to_torchs_limits_and_never_waits(preset, capability):
    for tokens, outputs, inputs in [(1, 64, 256), (16, 101, 70), (17, 1, 33)]:
        with (
            fake_gpu.fake_gpu(capability) as launches,
            mock.patch.object(_torch, "int_mm", wraps=checked_int_mm) as int_mm,
            mock.patch.object(_torch, "scaled_mm", wraps=_torch.scaled_mm) as fp8_mm,
        ):
            x = torch.empty(tokens, inputs, dtype=torch.bfloat16, device=fake_gpu.DEVICE)
            codes, scale, spec = fake_gpu.fake_operands(preset, outputs, inputs)
            out = oplib.IMPLEMENTATIONS[torch.ops.tpquant.linear.default](x, codes, scale, None, spec)
            assert (out.shape, out.dtype, out.device, out.is_contiguous()) == (
                (tokens, outputs),
                x.dtype,
                x.device,
                True,
            )
            used = {"triton": launches, "int_mm": int_mm.called, "scaled_mm": fp8_mm.called}
            expected = (
                "int_mm"
                if spec.exact
                else "scaled_mm"
                if preset == "fp8-dynamic" and capability >= (8, 9)
                else "triton"
            )
            assert [name for name in used if used[name]] == [expected]
            codes, scale, spec = fake_gpu.fake_operands(preset, 4, outputs, inputs)
            ends = torch.empty(4, dtype=torch.int32, device=fake_gpu.DEVICE)
            run = oplib.IMPLEMENTATIONS[torch.ops.tpquant.expert_linear.default]
            assert run(x, codes, scale, ends, [1, 0], spec, [], "").shape == (tokens, outputs)


def test_older_gpus_get_the_reference():
    with fake_gpu.fake_gpu((7, 5)):
        codes, _, _ = fake_gpu.fake_operands("int8", 4, 4)
        assert kernels.backend(torch.empty(4, device=fake_gpu.DEVICE), codes) is reference


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_training_keeps_to_scaled_mms_limits(recipe, capability):
    element, block = RECIPES[recipe]
    with fake_gpu.fake_gpu(capability):
        grads, inputs = (torch.empty(7, width, dtype=torch.bfloat16, device=fake_gpu.DEVICE) for width in (5, 21))
        left, right = cast(grads.t(), element, block, None), cast(inputs.t(), torch.float8_e4m3fn, block, None)
        assert scaled_mm.on_device(left, right, torch.bfloat16, block).shape == (5, 21)


@pytest.mark.parametrize("scope", ["some", pytest.param("everything", marks=pytest.mark.slow)])
def test_the_kernel_compiles_for_sm_80_and_sm_90(scope):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, fake_gpu.__file__, scope], capture_output=True, text=True, env=environment, timeout=590
    )
    assert result.returncode == 0, result.stderr
    compiled = [line.split() for line in result.stdout.splitlines()]
    assert {arch for arch, *_ in compiled} == {"80", "90"}
    for arch, size, shared, uses_tensor_cores, _ in compiled:
        # Consumer GPUs of compute capability 8.6 and 8.9 have the least shared memory.
        assert int(size) and int(shared) <= (99 if arch == "80" else 227) * 1024 and uses_tensor_cores == "True"
    assert [prefetches for *_, prefetches in compiled[:2]] == ["True"] * 2  # int8 at one row, 16 bytes at a time
