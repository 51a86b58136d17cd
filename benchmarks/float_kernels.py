"""The invariant float kernels against the torch ops that they replace."""

import functools
import sys
from collections.abc import Callable, Iterator

import harness
import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import Function

THREADS, ROUNDS, SECONDS_A_ROUND = 2, 7, 0.01
# Rows, inputs and outputs: a prefill, an output head in decode, a router, and a LoRA adapter.
LAYERS = [(256, 960, 2560), (1, 960, 49152), (4, 960, 49152), (16, 960, 49152), (1, 2048, 128), (1, 960, 8)]
FUNCTIONS = {
    Function.EXP: torch.exp,
    Function.LOG: torch.log,
    Function.SIGMOID: torch.sigmoid,
    Function.TANH: torch.tanh,
    Function.SOFTPLUS: F.softplus,
    Function.RSQRT: torch.rsqrt,
    Function.GELU: F.gelu,
}
Case = tuple[str, Callable[[], Tensor], Callable[[], Tensor]]  # the work, our call and torch's


def cases() -> Iterator[Case]:
    call = functools.partial
    weights = {shape: torch.rand(shape) - 0.5 for shape in {(outputs, inputs) for _, inputs, outputs in LAYERS}}
    for rows, inputs, outputs in LAYERS:
        for dtype in (torch.float32, torch.bfloat16) if rows <= 4 else (torch.float32,):
            x, weight = torch.randn(1, rows, inputs).to(dtype), weights[outputs, inputs].to(dtype)
            work = f"linear {rows}x{inputs}x{outputs} {dtype}"
            yield work, call(kernels.matmul, x, weight.T[None], True), call(F.linear, x, weight)
    for batch, rows, depth, columns in [(1, 256, 960, 2560), (1, 1, 960, 49152), (15, 256, 256, 64), (5, 3, 1024, 64)]:
        a, b = torch.randn(batch, rows, depth), torch.rand(batch, depth, columns)
        yield f"bmm {batch}x{rows}x{depth}x{columns}", call(kernels.matmul, a, b, False), call(torch.bmm, a, b)
    x, gain, logits = torch.rand(256, 960) + 0.01, torch.randn(960), torch.randn(1, 151936)
    yield "mean 256x960", call(kernels.row_sum, x, 960), call(x.mean, -1, True)
    norm = call(kernels.normalize, x, gain, None, 1e-5, False, False, True)
    yield "RMS norm 256x960", norm, call(F.rms_norm, x, [960], gain, 1e-5)
    yield "softmax 1x151936", call(kernels.softmax, logits, 1.0, False), call(logits.softmax, -1)
    for function, plain in FUNCTIONS.items():
        yield f"{function.name} 256x960", call(kernels.elementwise, x, None, function, 0.0), call(plain, x)
    for queries in (512, 1):
        operands, is_causal = (torch.randn(1, 15, queries, 64), *torch.randn(2, 1, 5, 512, 64)), queries > 1
        ours = call(kernels.attend_dense, *operands, None, None, 0.125, 0.0, is_causal)
        theirs = call(F.scaled_dot_product_attention, *operands, is_causal=is_causal, enable_gqa=True)
        yield f"dense attention {queries}x512", ours, theirs


def timer(function: Callable[[], Tensor]) -> Callable[[], float]:
    calls = max(1, int(SECONDS_A_ROUND / harness.seconds_per_call(function, 1)))
    return lambda: harness.seconds_per_call(function, calls)


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    ratios = []
    for work, ours, theirs in cases():
        if all(word in work for word in sys.argv[1:]):
            harness.check(work, ours(), theirs(), 1e-2 if "bfloat16" in work else 1e-5)
            samples = harness.interleave({"tpquant": timer(ours), "torch": timer(theirs)}, ROUNDS)
            microseconds = harness.medians(samples, 1e6)["tpquant"]
            ratios.append({**harness.speedup(work, samples, "tpquant", ["torch"], None), "microseconds": microseconds})
    harness.publish(None, ratios=ratios)


if __name__ == "__main__":
    main()
