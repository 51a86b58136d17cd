"""One 4096x4096 layer, with enough copies of the weight that none stays in cache."""

import copy
import ctypes
import functools
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpquant import QuantizedTensor, quantize_
from tpquant.formats.configs import PRESETS
from tpquant.tensor.queries import stored_bytes

SIZE, THREADS = 4096, 2
COPIES = 16  # 268 MB of int8
ROUNDS = {1: 21, 16: 11, 512: 9}
FOUR_BIT_TARGETS = {"int4": 0.75, "int4-exact": 0.75, "mxfp4": 0.6, "nvfp4": 0.6}  # of the read roof
# A contender is its dtype, the error that it may have, and one callable for each copy of the weight.
Contender = tuple[torch.dtype, float, list[Callable[[Tensor], Tensor]]]


def copies(layer: nn.Module, count: int = COPIES) -> list[nn.Module]:
    return [copy.deepcopy(layer) for _ in range(count)]


def ours(layer: nn.Linear) -> Iterator[tuple[str, Contender]]:
    for preset in PRESETS:
        tolerance, count = (0.02 if preset.startswith("int8") else 0.05), COPIES
        if preset in FOUR_BIT_TARGETS:
            tolerance, count = 0.15, 2 * COPIES
        yield preset, (torch.float32, tolerance, copies(quantize_(copy.deepcopy(layer), preset), count))


def torch_peers(layer: nn.Linear) -> Iterator[tuple[str, Contender]]:
    yield "fp32 F.linear", (torch.float32, 1e-5, copies(layer)[: COPIES // 2])
    weight = quantize_(copy.deepcopy(layer)).weight
    for dtype in (torch.float32, torch.bfloat16):
        scale = weight.scale.flatten().to(dtype)
        calls = [functools.partial(_int8pack, weight.qdata.clone(), scale) for _ in range(COPIES)]
        yield f"_weight_int8pack_mm {_name(dtype)}", (dtype, 0.02, calls)
    if "fbgemm" in torch.backends.quantized.supported_engines:
        torch.backends.quantized.engine = "fbgemm"
        packed = [torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)) for _ in range(COPIES)]
        yield "FBGEMM", (torch.float32, 0.05, packed)


def _int8pack(codes: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x, codes, scale)


def torchao_peers(layer: nn.Linear) -> Iterator[tuple[str, Contender]]:
    import torchao.quantization as ao

    torch._dynamo.config.recompile_limit = 64
    compiled = torch.compile(lambda weight, x: F.linear(x, weight), dynamic=False, fullgraph=True)
    formats = {"int8": ao.Int8WeightOnlyConfig, "fp8": ao.Float8WeightOnlyConfig}
    for (name, config), dtype in itertools.product(formats.items(), (torch.float32, torch.bfloat16)):
        quantized = copy.deepcopy(layer).to(dtype)
        ao.quantize_(quantized, config())
        layers = copies(quantized)
        yield f"torchao {name} {_name(dtype)} eager", (dtype, 0.05, layers)
        calls = [functools.partial(compiled, each.weight) for each in layers]
        yield f"torchao {name} {_name(dtype)} compiled", (dtype, 0.05, calls)


def read_roofs() -> dict[str, Callable[[], float]]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("read_roof.c")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/roof.so"], check=True)
        read_all = ctypes.CDLL(f"{folder}/roof.so").read_all
    read_all.argtypes = [ctypes.c_int64] * 5
    weights = [torch.ones(SIZE, SIZE, dtype=torch.int8) for _ in range(COPIES)]

    def roof(streams: int, ahead: int) -> Callable[[], float]:
        calls = [lambda _, w=w: read_all(w.data_ptr(), w.nbytes, streams, ahead, THREADS) for w in weights]
        return timer(calls, torch.empty(0))

    return {
        f"read roof ({s} streams, {a} ahead)": roof(s, a) for s, a in [(1, 0), (1, 2048), (4, 0), (4, 1024), (8, 512)]
    }


def timer(calls: list[Callable[[Tensor], object]], x: Tensor) -> Callable[[], float]:
    turns = itertools.cycle(calls)
    once = harness.seconds_per_call(lambda: next(turns)(x), 1)
    return lambda: harness.seconds_per_call(lambda: next(turns)(x), max(1, min(2 * COPIES, int(0.05 / once))))


def targets(rows: int, samples: harness.Samples) -> Iterator[dict]:
    def named(*prefixes: str) -> list[str]:
        return [name for name in samples if name.startswith(prefixes)] or list(prefixes)

    weight_only = named("torchao int8", "_weight_int8pack_mm")
    fp8 = [preset for preset in PRESETS if "fp8" in preset]
    bytes_wide = [preset for preset in PRESETS if preset not in FOUR_BIT_TARGETS]
    goals = {
        1: [("int8", weight_only, 1.4), *((p, named("read roof"), 0.7 if p in fp8 else 0.85) for p in bytes_wide)],
        16: [
            *((preset, weight_only, 1.5) for preset in ("int8", "int8-exact")),
            ("int8-dynamic", ["FBGEMM"], 0.9),
            *((preset, named("torchao fp8"), 10) for preset in fp8),
            ("int4", ["int8"], None),
            ("int4-exact", ["int8-exact"], 0.9),
        ],
        512: [
            *(
                (preset, ["fp32 F.linear"], goal)
                for preset, goal in [("int8", 0.95), ("fp8", 0.95), ("int8-exact", 1.3)]
            ),
            ("int8-dynamic", ["FBGEMM"], 0.9),
            ("int4", ["int8"], None),
            ("int4-exact", ["int8-exact"], 0.9),
        ],
    }
    goals[1].append(("int4-exact", ["int8-exact"], 1.3))
    work = f"4096x4096, {rows} row{'s' * (rows > 1)}"
    for preset, peers, target in goals[rows]:
        yield harness.speedup(work, samples, preset, peers, target)
    for preset, target in FOUR_BIT_TARGETS.items() if rows == 1 else ():
        share = stored_bytes(QuantizedTensor.from_float(torch.empty(SIZE, SIZE, device="meta"), preset)) / SIZE**2
        roofs = {name: [seconds * share for seconds in samples[name]] for name in named("read roof")}
        yield harness.speedup(work, samples | roofs, preset, list(roofs), target)


def _name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.bfloat16: "bf16"}[dtype]


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    layer = nn.Linear(SIZE, SIZE, bias=False).requires_grad_(False)
    contenders = dict([*ours(layer), *torch_peers(layer)])
    if importlib.util.find_spec("torchao") and "--no-torchao" not in sys.argv:
        contenders.update(torchao_peers(layer))
    ratios, times = [], {}
    for rows, rounds in ROUNDS.items():
        x = torch.randn(rows, SIZE)
        timers = read_roofs() if rows == 1 else {}
        for name, (dtype, tolerance, calls) in contenders.items():
            # At 512 rows the targets name neither of these, and some take seconds a call.
            if rows < 512 or not name.startswith(("torchao", "_weight")):
                harness.check(name, calls[0](x.to(dtype)), layer(x), tolerance)
                timers[name] = timer(calls, x.to(dtype))
        samples = harness.interleave(timers, rounds)
        ratios += targets(rows, samples)
        times |= {f"{name}, {rows} rows": harness.spread([t * 1e3 for t in ts]) for name, ts in samples.items()}
    harness.publish(None if "--no-torchao" in sys.argv else "layer", milliseconds=times, ratios=ratios)


if __name__ == "__main__":
    main()
