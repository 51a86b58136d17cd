"""What the GPU's backend launches, and that those kernels compile."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support.selection import Needs, quick_and_slow

if sys.platform != "linux":
    Needs.TRITON.skip()

import triton
from support.fake_gpu import empty, fake_gpu, fake_weight
from support.helpers import ALL_PRESETS, quantized
from torch.utils._python_dispatch import TorchDispatchMode

from tools import check_cuda
from tpquant import kernels
from tpquant._support import torch_private
from tpquant._support.checks import require
from tpquant.formats.configs import PRESETS
from tpquant.kernels import reference
from tpquant.kernels.cuda import backend, routes
from tpquant.kernels.cuda.launch import Launcher, allocator_for
from tpquant.tensor.quantized import as_weight

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)


class TorchKernels(TorchDispatchMode):
    """Lists the torch ops that would launch something."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def launched(capability, weight, tokens, bias=None, ends=None):
    x = empty(tokens, weight.shape[-1])
    with fake_gpu(capability) as launches, TorchKernels() as torch_kernels:
        out = backend.linear(x, as_weight(weight, ends), bias)
    assert (out.shape, out.dtype, out.is_contiguous()) == ((tokens, weight.shape[-2]), x.dtype, True)
    return [launch.name for launch in launches] + torch_kernels.names


@pytest.mark.parametrize("capability", [AMPERE, ADA, HOPPER])
@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_few_tokens_take_two_launches_at_most_and_no_copy(preset, capability):
    whole = fake_weight(preset, 1024, 2048)
    for weight in (whole, whole[3:104, 70:333], whole[:, 512:], whole.t()):
        for tokens in (1, 5, 32, 64):
            names = launched(capability, weight, tokens, empty(len(weight)))
            assert len(names) in (1, 2) and set(names) <= {"quantize_tokens", "few_tokens", "many_tokens", "grouped"}


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("int8", ["decode_rows", "mm"]),
        ("mxfp8", ["quantize_tokens", "decode_rows", "mm"]),
        ("int8-exact", ["quantize_tokens", "sum_rows", "many_tokens"]),
        ("int4-exact", ["quantize_tokens", "expand_rows", "many_tokens"]),
        ("int8-dynamic", ["quantize_tokens", "many_tokens"]),
        ("fp8-dynamic", ["quantize_tokens", "_scaled_mm"]),
        ("fp8-block", ["quantize_tokens", "_scaled_mm"]),
        ("int4", ["grouped"]),  # 4-bit weights never get a float copy
        ("nvfp4", ["grouped"]),
    ],
)
def test_many_tokens_take_torchs_matmuls_where_those_win(preset, expected):
    assert launched(HOPPER, fake_weight(preset, 1024, 2048), 2047) == expected


def test_programs_that_split_the_inputs_sum_their_own_codes():
    """Given the whole rows' sums, each would add them again."""
    names = launched(HOPPER, fake_weight("int8-exact", 1024, 40_000), 2048)
    assert names == ["quantize_tokens", "many_tokens", "finish_sums"]


@pytest.mark.parametrize("preset", ["fp8-dynamic", "fp8-block"])
def test_a_weight_is_never_padded_for_torchs_matmul(preset):
    assert launched(HOPPER, fake_weight(preset, 1001, 2047), 2048) == ["quantize_tokens", "many_tokens"]


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_experts_take_as_many_launches_as_one_weight(preset):
    for count, tokens in [(2, 1), (128, 8), (128, 4096)]:
        names = launched(HOPPER, fake_weight(preset, count, 96, 256), tokens, ends=empty(count, dtype=torch.int32))
        assert len(names) == (3 if PRESETS[preset].activations else 2) and names[-1] == "zeros"


def test_a_route_is_chosen_once_for_a_bucket():
    with fake_gpu(HOPPER) as launches, mock.patch.object(routes, "choose", wraps=routes.choose) as choose:
        for weight in [quantized(64, 256, config="int8-exact", seed=seed) for seed in range(2)]:
            for tokens in range(33, 65):
                torch.nn.functional.linear(torch.zeros(tokens, 256), weight)
    assert choose.call_count == 1 and len({launch.launcher for launch in launches}) == 2


def test_a_later_launch_passes_what_triton_would():
    compiled = mock.MagicMock(function=11, packed_metadata=(4, 1, 0), **{"launch_metadata.return_value": None})
    with mock.patch.multiple(triton.knobs.runtime, launch_enter_hook=None, launch_exit_hook=None):
        triton.compiler.CompiledKernel.__getitem__(compiled, (2, 3, 5))("x", 64, stream=77)
    kernel = mock.MagicMock(arg_names=["x", "WIDTH"])
    kernel.__getitem__.return_value = lambda *arguments, **options: compiled
    launcher = Launcher(kernel, WIDTH=64)
    with mock.patch.multiple(torch_private, current_gpu=lambda: 1, gpu_stream_getter=lambda: {1: 77}.get):
        for _ in range(2):
            launcher((2, 3, 5), "x")
    tritons, ours = compiled.run.call_args_list
    assert ours == tritons


def test_the_quick_allocation_is_contiguous():
    """The function for the CPU takes the same arguments."""
    with mock.patch.object(torch_private, "empty_on_current_gpu", torch._C._dynamo.guards._empty_strided_cpu):
        out = allocator_for(torch.device("cuda"))((2, 1, 3, 5), torch.int8)
    assert (out.shape, out.stride(), out.dtype) == ((2, 1, 3, 5), torch.empty(2, 1, 3, 5).stride(), torch.int8)


def test_older_gpus_get_the_reference():
    with fake_gpu((7, 5)):
        assert kernels.backend_for(empty(4), as_weight(fake_weight("int8", 4, 4))) is reference


@pytest.mark.parametrize(
    ("arch", "cases"),
    quick_and_slow([("90", "."), ("80", "(int8|int8-exact|int4-exact|int4 by int16), 8192x8192")], [("80", ".")]),
    ids=["sm_90", "sm_80-integer-matmuls", "sm_80"],
)
def test_some_kernels_compile_to_good_code(arch, cases):
    """`make check-cuda` does this for all of them."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", check_cuda.__name__, "--quick", "--arch", arch, "--only", cases]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert all(f"sm_{arch} {kernel}" in result.stdout for kernel in check_cuda.MATMULS)


def test_the_check_finds_each_fault():
    (launch,) = check_cuda.launches_of(check_cuda.Case("int8", check_cuda.SQUARE, 1), 80)
    good = check_cuda.MachineCode(
        registers=64, spilled_bytes=0, shared_kib=64, loop=["HMMA"] * 100, has_shallow_dot=False
    )
    assert check_cuda.faults_in(good, launch, 80, budget=100) == []
    loops = {"loop": []}, {"loop": ["HMMA"] * 116}
    for change in ({"spilled_bytes": 8}, {"shared_kib": 100}, {"has_shallow_dot": True}, *loops):
        assert len(check_cuda.faults_in(good._replace(**change), launch, 80, budget=100)) == 1


@pytest.mark.parametrize("depth, is_shallow", [(16, True), (32, False)])
def test_the_check_reads_a_dots_depth(depth, is_shallow):
    """As Triton 3.6 wrote the dot that was wrong on an H200."""
    left = f"tensor<16x16x{depth}xbf16, #ttg.dot_op<{{opIdx = 0, parent = #mma, kWidth = 8}}>>"
    right = f"tensor<16x{depth}x8xbf16, #ttg.dot_op<{{opIdx = 1, parent = #mma, kWidth = 8}}>>"
    line = f"%part = tt.dot %a, %b, %c, inputPrecision = tf32 : {left} * {right} -> tensor<16x16x8xf32, #mma>"
    assert check_cuda.has_shallow_dot(line) == is_shallow


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_check_asserts_on_the_device_only_inside_a_capture(is_capturing):
    """An assertion on the device would end the CUDA context, where one on the host raises."""
    condition = mock.Mock(is_cuda=True)
    with (
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=is_capturing),
        mock.patch.object(torch_private, "assert_on_device") as asserted,
    ):
        require(condition, "a message")
    asserted.assert_called_once_with(condition if is_capturing else condition.cpu(), "a message")
