"""The kernels under AddressSanitizer, and on NEON under qemu-user, against the reference."""

import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from support.helpers import assert_close, assert_equal, linear_problems, size_of_terms
from support.selection import Needs, quick_and_slow

from tpquant.kernels import cpu, reference
from tpquant.kernels.cpu import native

HERE = Path(__file__).parent
SOURCES = Path(cpu.__file__).with_name("csrc")
BUILDS = {
    "asan": (["g++", "-O1", "-fsanitize=address"], []),
    "asan-avx512": (["g++", "-O1", "-fsanitize=address", "-DTPQUANT_AVX512"], []),
    "neon": (["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
}


def spanned_bytes(tensor):
    """The memory from a tensor's first element to its last."""
    if tensor is None or tensor.numel() == 0:
        return b""
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((count,), (1,)).view(torch.uint8).numpy().tobytes()


def encoded(problem):
    x, weight, bias = problem
    with mock.patch.object(native, "call") as call:
        out = cpu.linear(*problem)
    bias = bias if bias is None else bias.contiguous()
    buffers = map(spanned_bytes, (weight.codes, weight.scale, weight.extra, bias, x.contiguous(), out))
    return bytes(call.call_args.args[1]) + b"".join(struct.pack("q", len(data)) + data for data in buffers)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason=Needs.NEON_TOOLS.value)
def test_the_whole_library_compiles_for_neon(tmp_path):
    flags = ["-std=c++17", "-O1", "-fopenmp", "-shared", "-fPIC", "-Wl,--no-undefined", "-o", tmp_path / "library"]
    assert subprocess.run(["aarch64-linux-gnu-g++", *flags, *SOURCES.glob("*.cpp")], timeout=300).returncode == 0


@pytest.mark.parametrize("build", quick_and_slow(["neon", "asan"], ["neon", "asan", "asan-avx512"]))
def test_matches_the_reference(build, tmp_path):
    compiler, runner = BUILDS[build]
    if build == "neon" and not all(map(shutil.which, [compiler[0], *runner])):
        Needs.NEON_TOOLS.skip()
    if "avx512" in build and native.instruction_set() != "avx512":
        Needs.AVX512.skip()
    sources = [HERE / "fuzz_driver.cpp", SOURCES / "linear.cpp"]
    flags = ["-std=c++17", "-ffp-contract=off", "-I", SOURCES, "-o", tmp_path / "driver"]
    subprocess.run([*compiler, *flags, *sources], check=True, timeout=300)
    problems = []
    given(linear_problems())(lambda problem: problems.append(problem))()
    problems = [problem for problem in problems if cpu.supports(*problem)]
    assert len(problems) >= 50
    stream = b"".join(map(encoded, problems))
    result = subprocess.run([*runner, tmp_path / "driver"], input=stream, capture_output=True, timeout=500)
    assert result.returncode == 0, result.stderr.decode()
    outputs = torch.frombuffer(bytearray(result.stdout), dtype=torch.uint8)
    expected = [reference.linear(*problem) for problem in problems]
    for problem, wanted, raw in zip(problems, expected, outputs.split([out.nbytes for out in expected]), strict=True):
        actual = raw.clone().view(wanted.dtype).view(wanted.shape) if wanted.numel() else wanted
        if problem[1].spec.exact:
            assert_equal(actual, wanted)
        else:
            assert_close(actual, wanted, scale=size_of_terms(*problem))
