"""Compiles the kernels that the dispatch can choose, with no GPU, and inspects their machine code.

`python -m tools.check_cuda [--quick] [--arch 80 90]` prints a line for each kernel, and fails on a register spill, too
much shared memory, a main loop without tensor cores or one that has grown, or a dot that Triton gets wrong.
"""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch
import triton
from support.fake_gpu import empty, fake_gpu, fake_weight
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from tpquant import Float8Config, Int4Config, Int8Config, MXConfig
from tpquant.formats.configs import PRESETS
from tpquant.kernels.attention import new_cache
from tpquant.kernels.cuda import attention, backend, invariant, recurrent, shared_inputs
from tpquant.kernels.cuda.problem import LARGEST_BUCKET
from tpquant.kernels.functions import Function
from tpquant.tensor.quantized import as_weight

# Code for sm_80 must also fit the consumer GPUs of its family.
SHARED_KIB = {80: 99, 90: 227}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
MATMULS = ("few_tokens", "many_tokens", "grouped")
BUCKETS = [1 << power for power in range(LARGEST_BUCKET.bit_length())]
SQUARE, NARROW, RAGGED, STACK = (8192, 8192), (1024, 4096), (4099, 4779), (8, 4096, 4096)
# The sizes of a key, a value and a decay.
RECURRENCES = [(128, 128, 1, 1), (128, 128, 128, 1), (96, 192, 1, 1), (256, 64, 1, 1), (16, 4096, 16, 4096)]
OTHER_FORMATS = {
    "int8, one scale": Int8Config("tensor"),
    "int8, groups of 8": Int8Config(8),
    "int8, groups of 32": Int8Config(32),
    "int8, groups of 48": Int8Config(48),
    "int8 by int8, groups of 128": Int8Config(128, torch.int8),
    "int8 by int16, groups of 128": Int8Config(128, torch.int16),
    "int4, groups of 128": Int4Config(128),
    "int4 by int16": Int4Config(activations=torch.int16),
    "nested int4": Int4Config(nested=True),
    "nested int4 by int8, groups of 64": Int4Config(64, activations=torch.int8, nested=True),
    "int4 by int16, groups of 128": Int4Config(128, activations=torch.int16),
    "int4 by int8, symmetric rows": Int4Config("row", symmetric=True, activations=torch.int8),
    "e5m2": Float8Config(dtype=torch.float8_e5m2),
    "e4m3 by e5m2": Float8Config(activations=torch.float8_e5m2),
    "mxfp8 weights": MXConfig(activations=None),
}

# The instructions in the main loops whose speed was first measured, for sm_90 and bfloat16, by Triton's version. Each
# warp of `few_tokens` took 16 outputs, 256 inputs and 8 rows a step, and of `many_tokens` 16, 128 bytes and 128 rows.
MEASURED_LOOPS = {
    "3.6": {
        "few_tokens": {"int8": 415, "fp8": 413, "int8-exact": 116, "int8-dynamic": 106, "fp8-dynamic": 208},
        "many_tokens": {"int8": 245, "fp8": 244, "int8-exact": 97, "int8-dynamic": 83, "fp8-dynamic": 152},
    },
    "3.9": {
        "few_tokens": {"int8": 459, "fp8": 459, "int8-exact": 146, "int8-dynamic": 136, "fp8-dynamic": 239},
        "many_tokens": {"int8": 278, "fp8": 240, "int8-exact": 99, "int8-dynamic": 86, "fp8-dynamic": 151},
    },
}
ALLOWED_GROWTH = 1.15


class Case(NamedTuple):
    format: str
    shape: tuple[int, ...]
    tokens: int
    dtype: torch.dtype = torch.bfloat16
    use: str = "whole"  # or "split" across ranks, or "backward", or "between" the layers, or "recurrent"
    kv_dtype: torch.dtype | None = None

    def __str__(self):
        shape, dtype = "x".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")
        cache = f", {self.kv_dtype}" if self.kv_dtype else ""
        return f"{self.format}, {shape}, {self.tokens} of {dtype}, {self.use}{cache}"


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_kib: float
    loop: list[str]  # the shortest loop that uses tensor cores
    has_shallow_dot: bool


class OfflineDriver:
    """A stand-in for the CUDA driver, with only what compiling needs."""

    def __init__(self, arch):
        self.get_current_device = lambda: arch  # Triton keeps kernels apart by device
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)


def all_cases():
    cases = []
    for preset, tokens in itertools.product(PRESETS, BUCKETS):
        cases += [Case(preset, shape, tokens) for shape in (SQUARE, NARROW, RAGGED)]
        cases += [Case(preset, SQUARE, tokens, dtype) for dtype in (torch.float16, torch.float32)]
        cases += [Case(preset, SQUARE, tokens, use=use) for use in ("split", "backward")]
        cases += [Case(preset, STACK, tokens)]
    cases += [Case(name, SQUARE, tokens) for name, tokens in itertools.product(OTHER_FORMATS, BUCKETS)]
    for preset, dtype, head_size in itertools.product(PRESETS, FLOATS, (64, 80, 128, 256, 512)):
        cases += [Case(preset, (14336, 4096, head_size), 1, dtype, "between")]
    for dtype, kv_dtype, head_size in itertools.product(FLOATS, (torch.float16, torch.int8), (64, 128, 256, 512)):
        cases += [Case("int8-exact", (14336, 4096, head_size), 1, dtype, "between", kv_dtype)]
    cases += [Case("float", sizes, 2, dtype, "recurrent") for sizes, dtype in itertools.product(RECURRENCES, FLOATS)]
    return cases + [Case("int8-exact", (256, 140_000), tokens) for tokens in (1, 64)]


def quick_cases():
    between = Case("int8-exact", (14336, 4096, 128), 1, use="between")
    matmuls = [("int8", 1), ("fp8-block", 32), ("int8-exact", 512), ("int4-exact", 1), ("nvfp4", 1)]
    matmuls += [("int4 by int16", 1)]
    return [*(Case(preset, SQUARE, tokens) for preset, tokens in matmuls), between]


def launches_between_layers(case, arch):
    (hidden, width, head_size), tokens = case.shape, case.tokens
    x, gate, gain = (empty(*shape, dtype=case.dtype) for shape in ([tokens, width], [tokens, hidden], [width]))
    query, key, ids = (
        empty(tokens, 8, head_size, dtype=case.dtype),
        empty(tokens, 2, head_size, dtype=case.dtype),
        empty(tokens, 3, dtype=torch.int64),
    )
    up, down = (as_weight(fake_weight(case.format, 1024, inputs)) for inputs in (width, hidden))
    with fake_gpu(divmod(arch, 10)) as launches, shared_inputs.fusing({}):
        for _ in range(2):  # the second time, they quantize too
            backend.linear(invariant.normalize(x, gain, None, 1e-6, False, False, True), up, None)
            backend.linear(invariant.elementwise(gate, gate, Function.SILU, 0.0), down, None)
        invariant.normalize(x, gain, gain, 1e-6, True, False, False)
        for function in Function:
            invariant.elementwise(x[:, :head_size], None, function, 30.0)
        invariant.softmax(empty(tokens, 128256, dtype=case.dtype), 1.0, True)
        invariant.row_sum(x, width)
        weight = empty(1, 1024, width, dtype=case.dtype).mT
        for left, is_layer in itertools.product((x[None], empty(1, 64, width, dtype=case.dtype)), (False, True)):
            invariant.matmul(left, weight, is_layer)
        invariant.matmul(x[None], weight.contiguous(), False)
        cache = new_cache(key, key, 4, case.kv_dtype)
        invariant.rotate(query, key, key[:, 0], key[:, 0])
        attention.store(*cache, key, key, ids[:, 0])
        for sinks, cap in [(None, 0.0), (gain[:8], 50.0)]:
            for table in (ids, empty(tokens, 64, dtype=torch.int64)):  # the longer context is split
                attention.attend(query, *cache, table, ids, sinks, 0.1, cap)
    return [launch for launch in launches if launch.name not in MATMULS]


def launches_of_recurrent_layers(case, arch):
    (key_size, value_size, *decays), tokens = case.shape, case.tokens
    key, value = (empty(tokens, 16, size, dtype=case.dtype) for size in (key_size, value_size))
    log_decay = empty(tokens, 16, *decays, dtype=torch.float32)
    states, updates = empty(4, 16, key_size, value_size, dtype=torch.float32), empty(tokens, 2, dtype=torch.int64)
    with fake_gpu(divmod(arch, 10)) as launches:
        recurrent.convolve(key[..., 0], key[..., :4], key[0, :, 0], key[..., :3], updates, 1)
        for beta in (None, key[..., 0]):
            recurrent.recur(key, key, value, log_decay, beta, states, updates, 0.1, beta is not None)
    return launches


def launches_of(case, arch):
    if case.use == "recurrent":
        return launches_of_recurrent_layers(case, arch)
    if case.use == "between":
        return launches_between_layers(case, arch)
    weight = fake_weight({**PRESETS, **OTHER_FORMATS}[case.format], *case.shape)
    weight = weight.mT if case.use == "backward" else weight
    *stack, outputs, inputs = weight.shape
    x = empty(case.tokens, inputs, dtype=case.dtype)
    weight = as_weight(weight, empty(*stack, dtype=torch.int32) if stack else None)
    with fake_gpu(divmod(arch, 10)) as launches:
        if case.use == "split":
            x_scales = backend.activation_scales(x, weight.spec) if weight.spec.activations else None
            sums = backend.accumulate(x, weight, x_scales)
            backend.finish(sums, weight, None, x_scales, x.dtype)
        elif stack:
            backend.linear(x, weight, None)
        else:
            bias = None if case.shape == SQUARE else empty(outputs, dtype=case.dtype)
            backend.linear(x, weight, bias)
    return launches


def compile_launch(launch):
    launcher = launch.launcher
    return launcher.kernel.warmup(*launch.arguments, *launcher.bound, grid=(1,), **launcher.options)


def disassemble(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+ )?([A-Z0-9_]+)([^;]*);", listing)
    instructions = [(int(address, 16), name, operands) for address, name, operands in found]
    loops = []
    for end, name, operands in instructions:
        if name == "BRA" and (target := re.search(r"0x[0-9a-f]+", operands)):
            loops.append([name for address, name, _ in instructions if int(target[0], 16) <= address <= end])
    with_tensor_cores = [loop for loop in loops if any(name.endswith("MMA") for name in loop)]
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    loop = min(with_tensor_cores, key=len, default=[])
    return MachineCode(registers, stack, compiled.metadata.shared / 1024, loop, has_shallow_dot(compiled.asm["ttgir"]))


def has_shallow_dot(ir):
    """Returns whether a dot has fewer inputs than its layout covers.

    Four threads each take `kWidth` inputs. With fewer inputs than that, a GPU added half of them twice.
    """
    operands = re.findall(r"tt\.dot .* : tensor<[\dx]*x(\d+)x\w+, #ttg.dot_op<{opIdx = 0, .*?kWidth = (\d+)}", ir)
    return any(int(depth) < 4 * int(width) for depth, width in operands)


def constants_of(launch):
    return dict(zip(launch.launcher.kernel.arg_names[::-1], launch.launcher.bound[::-1]))


def loop_budget(case, launch, arch):
    """Returns the measured loop's size, scaled to a warp's work in this launch, or None if none was measured."""
    by_kernel = MEASURED_LOOPS.get(".".join(triton.__version__.split(".")[:2]), {})
    measured = by_kernel.get(launch.name, {}).get(case.format)
    if not measured or (arch, case.shape, case.dtype) != (90, SQUARE, torch.bfloat16) or case.use == "backward":
        return None
    launcher, x, constants = launch.launcher, launch.arguments[0], constants_of(launch)
    codes = constants["OUTPUTS"] * constants["CHUNK"] * constants.get("CHUNKS", 1) / launcher.options["num_warps"]
    if launch.name == "few_tokens":
        return measured * codes / (16 * 256) if constants["ROWS"] == 8 else None
    itemsize = (x.base if isinstance(x, TensorDescriptor) else x).itemsize
    return measured * codes * itemsize * constants["ROWS"] / (16 * 128 * 128) if constants["ROWS"] >= 128 else None


def faults_in(code, launch, arch, budget):
    faults = []
    # These two keep a table on the stack, for angles so large that they need a slow reduction.
    if code.spilled_bytes and constants_of(launch).get("FUNCTION") not in (Function.COS, Function.SIN):
        faults.append(f"spills {code.spilled_bytes} bytes")
    if code.shared_kib > SHARED_KIB[arch]:
        faults.append(f"needs more than {SHARED_KIB[arch]} KiB of shared memory")
    multiplies = launch.name in MATMULS or (launch.name.startswith("attend") and launch.arguments[0].itemsize == 2)
    if multiplies and not code.loop:
        faults.append("has no loop on tensor cores")
    if code.has_shallow_dot:
        faults.append("has a dot that is shallower than its layout")
    if budget and len(code.loop) > budget * ALLOWED_GROWTH:
        faults.append(f"has a loop more than {ALLOWED_GROWTH} times the measured {budget:.0f}")
    return faults


def check(arch, cases):
    """Prints each distinct kernel once, under the first case that needs it, and returns the faults."""
    triton.runtime.driver.set_active(OfflineDriver(arch))
    seen, faults = set(), []
    for case in cases:
        for launch in launches_of(case, arch):
            compiled = compile_launch(launch)
            if compiled.hash in seen:
                continue
            seen.add(compiled.hash)
            code, budget = disassemble(compiled), loop_budget(case, launch, arch)
            line = f"sm_{arch} {launch.name} [{case}]: {code.registers} registers, {code.shared_kib:.0f} KiB shared"
            if code.loop:
                commonest = ", ".join(
                    f"{name} {count}" for name, count in collections.Counter(code.loop).most_common(3)
                )
                line += f", loop of {len(code.loop)} ({commonest})" + (f", measured {budget:.0f}" if budget else "")
            print(line, flush=True)
            faults += [f"sm_{arch} {launch.name} [{case}] {fault}" for fault in faults_in(code, launch, arch, budget)]
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only a few kernels")
    parser.add_argument("--arch", type=int, nargs="+", choices=SHARED_KIB, default=list(SHARED_KIB))
    parser.add_argument("--only", default="", help="only the cases whose description matches this pattern")
    options = parser.parse_args()
    cases = [case for case in (quick_cases() if options.quick else all_cases()) if re.search(options.only, str(case))]
    if not cases:
        sys.exit(f"no case matches {options.only!r}")
    with concurrent.futures.ProcessPoolExecutor(len(options.arch), multiprocessing.get_context("fork")) as pool:
        faults = [fault for found in pool.map(check, options.arch, itertools.repeat(cases)) for fault in found]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
