"""The kernels under AddressSanitizer, and on emulated instructions, against the reference."""

import os
import platform
import re
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from support.helpers import assert_close, assert_equal, linear_problems, size_of_terms
from support.matmul_cases import many_token_problems
from support.selection import Needs, quick_and_slow

from tpquant.kernels import cpu, reference
from tpquant.kernels.cpu import abi, native

HERE = Path(__file__).parent
SOURCES = Path(cpu.__file__).with_name("csrc")
IS_X86 = platform.machine() == "x86_64"
EMULATION = ["-fopenmp", f'-DTPQUANT_EMULATION="{HERE / "emulated_extensions.h"}"']
BUILDS = {
    "asan": (["g++", "-Og", "-fsanitize=address", *EMULATION], []),
    "asan-avx512": (["g++", "-Og", "-fsanitize=address", "-DTPQUANT_AVX512", *EMULATION], []),
    "neon": (["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
}


def spanned_bytes(tensor):
    """The memory from a tensor's first element to its last."""
    if tensor is None or tensor.numel() == 0:
        return b""
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((count,), (1,)).view(torch.uint8).numpy().tobytes()


def encoded(problem, extension):
    x, weight, bias = problem
    with mock.patch.object(native, "call") as call:
        out = cpu.linear(*problem)
    arguments = call.call_args.args[1]
    arguments.extension, arguments.threads = extension, 2
    bias = bias if bias is None else bias.contiguous()
    buffers = map(spanned_bytes, (weight.codes, weight.scale, weight.extra, bias, x.contiguous(), out))
    return bytes(arguments) + b"".join(struct.pack("q", len(data)) + data for data in buffers)


def drawn_problems():
    problems = []
    given(linear_problems())(lambda problem: problems.append(problem))()
    problems = [problem for problem in problems if cpu.supports(*problem)]
    assert len(problems) >= 50
    return problems


def compile_driver(compiler, sources, folder):
    files = [HERE / "fuzz_driver.cpp", sources / "linear.cpp", sources / "cpu_check.cpp"]
    flags = ["-std=c++17", "-ffp-contract=off", "-I", sources, "-o", folder / "driver"]
    subprocess.run([*compiler, *flags, *files], check=True, timeout=300)
    return folder / "driver"


def run(*command, stream=b"", **variables):
    variables = {**os.environ, "OMP_WAIT_POLICY": "passive", **variables}
    return subprocess.run(command, input=stream, capture_output=True, env=variables, timeout=500)


def check(command, problems, extensions=(abi.Extension.NO_EXTENSION,)):
    """Compares the driver's outputs with the reference's, and checks that only the extension asked for ran."""
    expected = [reference.linear(*problem) for problem in problems]
    for extension in extensions:
        result = run(*command, stream=b"".join(encoded(problem, extension) for problem in problems))
        report = f"emulated {native.name_of(extension)}\n" if extension else ""
        assert (result.returncode, result.stderr.decode()) == (0, report)
        outputs = torch.frombuffer(bytearray(result.stdout), dtype=torch.uint8).split([out.nbytes for out in expected])
        for problem, wanted, raw in zip(problems, expected, outputs, strict=True):
            actual = raw.clone().view(wanted.dtype).view(wanted.shape) if wanted.numel() else wanted
            if problem[1].spec.exact:
                assert_equal(actual, wanted)
            else:
                assert_close(actual, wanted, scale=size_of_terms(*problem))


def check_with_each_extension(driver):
    check([driver], drawn_problems() + many_token_problems(), abi.Extension)
    for extension in (abi.Extension.AVX_VNNI, abi.Extension.AMX):
        assert run(driver, str(extension.value)).returncode == 0
        assert run(driver, str(extension.value), WRONG_PRODUCTS="1").returncode == 3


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
    if "avx512" in build and native.instruction_set() not in ("avx512", "amx"):
        Needs.AVX512.skip()
    driver = compile_driver(compiler, SOURCES, tmp_path)
    if "asan" in build and IS_X86:
        check_with_each_extension(driver)
    else:
        check([*runner, driver], drawn_problems())


@pytest.mark.skipif(not (IS_X86 and Path("/usr/include/simde").exists()), reason=Needs.SIMDE.value)
def test_emulated_avx512_matches_the_reference(tmp_path):
    """This also runs AMX beside the vectors that it has on real CPUs."""
    sources = shutil.copytree(SOURCES, tmp_path / "csrc")
    text = (sources / "simd_avx512.h").read_text().replace("<immintrin.h>", f'"{HERE / "emulated_avx512.h"}"')
    text = re.sub(r'#pragma GCC target.*|asm\("" .*', "", text)
    text = re.sub(r'asm\("vp(dp\w+) .*"v"\((\w+)\), "v"\((\w+)\)\);', r"sum = _mm512_\1_epi32(sum, \2, \3);", text)
    (sources / "simd_avx512.h").write_text(text)
    driver = compile_driver(["g++", "-Og", "-Wno-psabi", "-DTPQUANT_AVX512", *EMULATION], sources, tmp_path)
    check_with_each_extension(driver)
