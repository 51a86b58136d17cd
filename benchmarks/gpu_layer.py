"""One 8192x8192 layer on a GPU, beside bfloat16 and torchao, with the quantizing of its input included."""

import copy
import functools
import sys
from collections.abc import Callable

import harness
import torch
from torch import Tensor, nn

import tpquant

SIZE, COPIES = 8192, 8  # enough copies that none stays in the L2 cache
ROWS = (1, 32, 128, 2048)
ROUNDS = 9
# Speed against bfloat16 at each of ROWS, on an H100 or H200.
TARGETS = {
    "int8": (1.75, 1.0, 0.75, 0.85),
    "fp8": (1.75, 1.0, 0.75, 0.85),
    "int8-exact": (1.55, 1.45, 0.95, 0.75),
    "int8-dynamic": (1.55, 1.55, 1.3, 1.5),
    "fp8-dynamic": (1.55, 1.55, 1.3, 1.5),
    "fp8-block": (1.55, 1.4, 1.2, 1.4),
    "mxfp8": (1.05, None, None, 0.8),
    "int4, groups of 128": (2.3, None, None, None),
    "int4 by int16, groups of 128": (2.3, None, None, None),
    "int4-exact": (2.3, None, None, 0.7),
    **dict.fromkeys(("int4", "int4 by int16", "mxfp4", "nvfp4"), (None,) * len(ROWS)),
}
GROUPS_OF_128 = {
    "int4, groups of 128": tpquant.Int4Config(128),
    "int4 by int16, groups of 128": tpquant.Int4Config(128, activations=torch.int16),
}
CONFIGS = {"int4 by int16": tpquant.Int4Config(activations=torch.int16), **GROUPS_OF_128}
TORCHAO_INT4_TARGET = 1.3  # for groups of 128, with one row
HOST_TARGET = 0.5  # an eager call takes the host at most twice as long as F.linear does
Layer = Callable[[Tensor], Tensor]


def torchao_configs() -> dict[str, object]:
    import torchao.quantization as ao

    return {
        **dict.fromkeys(GROUPS_OF_128, ao.Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d")),
        "int8": ao.Int8WeightOnlyConfig(),
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "fp8": ao.Float8WeightOnlyConfig(),
        "fp8-dynamic": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "fp8-block": ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
        ),
    }


def device_timer(layers: list[Layer], x: Tensor) -> Callable[[], float]:
    """Seconds for a layer, when all are replayed as one CUDA graph."""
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
        graph.replay()  # the device is then busy when the clock starts
        start.record()
        for _ in range(5):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / (5 * len(layers))

    return measure


def host_timer(layer: nn.Linear, x: Tensor) -> Callable[[], float]:
    """Seconds until an eager call returns. The calls are too few to fill the device's queue."""

    def measure() -> float:
        torch.cuda.synchronize()
        return harness.seconds_per_call(functools.partial(nn.functional.linear, x, layer.weight), 50)

    return measure


def torchao_layers(floats: nn.ModuleList, preset: str) -> nn.ModuleList | None:
    from torchao.quantization import quantize_ as torchao_quantize_

    if preset not in torchao_configs():
        return None
    torchao_quantize_(layers := copy.deepcopy(floats), torchao_configs()[preset])
    return layers


def torchao_timers(
    layers: nn.ModuleList, x: Tensor, expected: Tensor, tolerance: float
) -> dict[str, Callable[[], float]]:
    torch.compiler.reset()
    matmul = torch.compile(nn.functional.linear, dynamic=False)
    contenders = {
        "torchao eager": list(layers),
        "torchao compiled": [lambda x, weight=layer.weight: matmul(x, weight) for layer in layers],
    }
    timers = {}
    for name, calls in contenders.items():
        try:
            harness.check(name, calls[0](x), expected, tolerance)
            timers[name] = device_timer(calls, x)
        except (RuntimeError, AssertionError) as error:
            print(f"{name} cannot run {len(x)} rows: {str(error).splitlines()[0]}", file=sys.stderr)
    return timers


@torch.no_grad()
def measure() -> list[dict]:
    floats = nn.ModuleList(nn.Linear(SIZE, SIZE, False, "cuda", torch.bfloat16) for _ in range(COPIES))
    results = []
    for preset, targets in TARGETS.items():
        ours, theirs = (
            tpquant.quantize_(copy.deepcopy(floats), CONFIGS.get(preset, preset)),
            torchao_layers(floats, preset),
        )
        tolerance = 0.06 if ours[0].weight.packing is None else 0.2
        for rows, target in zip(ROWS, targets):
            x = torch.randn(rows, SIZE, dtype=torch.bfloat16, device="cuda")
            harness.check(preset, ours[0](x), floats[0](x), tolerance)
            peers = {} if theirs is None else torchao_timers(theirs, x, floats[0](x), tolerance)
            timers = {"bf16": device_timer(list(floats), x), preset: device_timer(list(ours), x), **peers}
            device, work = harness.interleave(timers, ROUNDS), f"{rows} row{'s' * (rows > 1)}"
            host = harness.interleave({"bf16": host_timer(floats[0], x), preset: host_timer(ours[0], x)}, ROUNDS)
            peer_target = TORCHAO_INT4_TARGET if preset in GROUPS_OF_128 and rows == 1 else None
            results.append(
                {
                    "preset": preset,
                    "rows": rows,
                    "microseconds": harness.medians(device, 1e6),
                    "host_microseconds": harness.medians(host, 1e6),
                    "bf16": harness.speedup(work, device, preset, ["bf16"], target),
                    "torchao": harness.speedup(work, device, preset, list(peers), peer_target) if peers else None,
                    "host": harness.speedup(work, host, preset, ["bf16"], HOST_TARGET),
                }
            )
            print(preset, work, results[-1]["microseconds"], "host", results[-1]["host_microseconds"], flush=True)
    return results
