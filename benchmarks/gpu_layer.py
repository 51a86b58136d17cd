"""One 8192x8192 layer on a GPU, beside bfloat16 and torchao. Every contender is replayed as a CUDA graph."""

import copy
import functools
import sys
from collections.abc import Callable

import harness
import torch
from torch import nn

import tpquant

SIZE, COPIES = 8192, 8  # enough copies that none stays in the L2 cache
ROWS = (1, 16, 128, 2048)


def torchao_configs() -> dict[str, object]:
    import torchao.quantization as ao

    return {
        "int8": ao.Int8WeightOnlyConfig(),
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "fp8": ao.Float8WeightOnlyConfig(),
        "fp8-dynamic": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "fp8-block": ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
        ),
    }


def timer(layers: list[Callable], x: torch.Tensor) -> Callable[[], float]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for layer in layers:
            layer(x)
    with torch.cuda.graph(graph, stream=stream):
        for layer in layers:
            layer(x)

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(10):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / (10 * len(layers))

    return measure


@torch.no_grad()
def main() -> None:
    from torchao.quantization import quantize_ as torchao_quantize_

    floats = nn.ModuleList(nn.Linear(SIZE, SIZE, False, "cuda", torch.bfloat16) for _ in range(COPIES))
    ratios = []
    for preset in tpquant.config.PRESETS:
        models = {"bf16": floats, preset: tpquant.quantize_(copy.deepcopy(floats), preset)}
        for rows in ROWS:
            x = torch.randn(rows, SIZE, dtype=torch.bfloat16, device="cuda")
            harness.check(preset, models[preset][0](x), floats[0](x), 0.06)
            timers = {name: timer(list(model), x) for name, model in models.items()}
            peers = {
                "torchao eager": lambda layer: layer,
                "torchao compiled": functools.partial(torch.compile, dynamic=False),
            }
            for name, prepare in peers.items() if preset in torchao_configs() else ():
                torch.compiler.reset()
                try:
                    torchao_quantize_(theirs := copy.deepcopy(floats), torchao_configs()[preset])
                    models[name] = theirs  # a graph does not keep its weights alive
                    harness.check(name, prepare(theirs[0])(x), floats[0](x), 0.06)
                    timers[name] = timer([prepare(layer) for layer in theirs], x)
                except (RuntimeError, AssertionError) as error:
                    print(f"{name} cannot run {preset} at {rows} rows: {str(error).splitlines()[0]}", file=sys.stderr)
            samples, work = harness.interleave(timers, 15), f"{SIZE}x{SIZE}, {rows} row{'s' * (rows > 1)}"
            ratios.append(harness.speedup(work, samples, preset, ["bf16"], 1.7 if rows == 1 else None))
            ratios += [harness.speedup(work, samples, preset, list(peers), 1.0)] if peers.keys() & timers else []
            models = {name: models[name] for name in ("bf16", preset)}
    harness.publish(None, gpu=torch.cuda.get_device_name(), ratios=ratios)


if __name__ == "__main__":
    main() if torch.cuda.is_available() else print("skipped: there is no CUDA device")
