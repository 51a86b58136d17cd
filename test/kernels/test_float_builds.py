"""The invariant float kernels give this build's bits under AddressSanitizer, and on NEON under qemu-user."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import invariant_cases
from support.selection import Needs

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.cpu.replay import Arena, Recording
from tpquant.kernels.functions import Function

SOURCES = Path(abi.__file__).with_name("csrc")
KERNELS = ["tpq_matmul", "tpq_arithmetic", "tpq_row_sum", "tpq_normalize", "tpq_elementwise", "tpq_softmax"]
DTYPES = {abi.DTYPE_IDS[dtype]: dtype for dtype in FLOATS}
BUILDS = {
    "asan": (["g++", "-O1", "-fsanitize=address"], []),
    "neon": (["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
}


def operands_of(kernel, call):
    """Yields each operand's field, address, dtype, shape and strides. The output is last."""
    if kernel == "tpq_matmul":
        yield "left", call.left.data, call.dtype, (call.batch, call.rows, call.depth), call.left.strides
        yield "right", call.right.data, call.dtype, (call.batch, call.depth, call.columns), call.right.strides
        yield "out", call.out, call.dtype, [call.batch * call.rows * call.columns], [1]
        return
    for name in ("left", "right", "out") if kernel == "tpq_arithmetic" else ("x", "factor", "bias", "out"):
        if not (operand := getattr(call, name)).data:
            continue
        if kernel == "tpq_arithmetic":
            yield name, operand.data, operand.dtype, call.shape, operand.strides
        else:
            rows = 1 if kernel == "tpq_normalize" and name in ("factor", "bias") else call.rows
            width = 1 if (kernel, name) == ("tpq_row_sum", "out") else call.width
            yield name, operand.data, operand.dtype, (rows, width), (operand.stride, 1)


def memory(address, dtype, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return ctypes.string_at(address, span * DTYPES[dtype].itemsize)


def run_every_kernel():
    for dtype in FLOATS:
        for function in Function:
            invariant_cases.check_rows("cpu", dtype, 1031 if function == Function.SILU else 3 + 5 * function, function)
        for shape in [(2, 1, 37, 35), (1, 4, 8, 16), (1, 13, 265, 33), (1, 2, 40, 530), (1, 270, 3, 2)]:
            invariant_cases.check_matmul("cpu", dtype, *shape, is_layer=False)
        x = invariant_cases.normal(3, 5, 530, seed=0, dtype=dtype)
        Recording(lambda x=x: torch.stack([(1 - x) * x[..., :1], x / 0.3], -1) + x[0, 0, 0], Arena())
    for function in invariant_cases.PRECISE:
        invariant_cases.check_over_all_floats("cpu", function)


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
def test_another_build_gives_the_same_bits(build, tmp_path):
    compiler, runner = BUILDS[build]
    if not all(map(shutil.which, [compiler[0], *runner])):
        Needs.NEON_TOOLS.skip()
    sources = [
        Path(__file__).with_name("float_driver.cpp"),
        *(SOURCES / f"{x}.cpp" for x in ("rows", "matmul", "replay")),
    ]
    flags = ["-std=c++17", "-ffp-contract=off", "-I", SOURCES, "-o", tmp_path / "driver"]
    subprocess.run([*compiler, *flags, *sources], check=True, timeout=300)
    stream, outputs, call_natively = [], [], native.call

    def call_and_note(kernel, call):
        operands = list(operands_of(kernel, call))
        stream.append(struct.pack("qq", KERNELS.index(kernel), ctypes.sizeof(call)) + bytes(call))
        stream.append(struct.pack("q", len(operands)))
        for name, *place in operands:
            stream.append(struct.pack("qq", getattr(type(call), name).offset, len(data := memory(*place))) + data)
        call_natively(kernel, call)
        outputs.append((kernel, torch.frombuffer(bytearray(memory(*place)), dtype=DTYPES[place[1]])))

    with mock.patch.object(native, "call", call_and_note):
        run_every_kernel()
    assert {kernel for kernel, _ in outputs} == set(KERNELS)
    result = subprocess.run([*runner, tmp_path / "driver"], input=b"".join(stream), capture_output=True, timeout=500)
    assert result.returncode == 0, result.stderr.decode()
    written = torch.frombuffer(bytearray(result.stdout), dtype=torch.uint8).split([out.nbytes for _, out in outputs])
    for raw, (_, out) in zip(written, outputs, strict=True):
        invariant_cases.assert_same_bits(raw.clone().view(out.dtype), out)


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
def test_another_builds_attention_gives_the_same_bits(build, tmp_path):
    compiler, runner = BUILDS[build]
    if not all(map(shutil.which, [compiler[0], *runner])):
        Needs.NEON_TOOLS.skip()

    def output(compiler, runner, *kernels):
        flags = ["-std=c++17", "-ffp-contract=off", "-I", SOURCES, "-o", tmp_path / "driver"]
        driver = Path(__file__).with_name("attention_driver.cpp")
        subprocess.run([*compiler, *flags, driver, *kernels], check=True, timeout=300)
        return subprocess.run([*runner, tmp_path / "driver"], stdout=subprocess.PIPE, check=True, timeout=300).stdout

    expected = output(["g++"], [], native.library()._name)
    assert expected and output(compiler, runner, SOURCES / "attention.cpp", SOURCES / "kv_cache.cpp") == expected
