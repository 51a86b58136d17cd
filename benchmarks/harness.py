"""What all benchmarks share: interleaved timing, and the results file."""

import json
import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tpquant.kernels.cpu import native

RESULTS = Path(__file__).parent.parent / "docs/benchmarks.json"
Samples = dict[str, list[float]]


def interleave(contenders: dict[str, Callable[[], float]], rounds: int) -> Samples:
    """Runs each contender once a round, so that a noisy stretch hits them all alike.

    The order changes, since what ran just before leaves its mark. It is the same on every rank.
    """
    samples: Samples = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return samples


def seconds_per_call(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def spread(values: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": float(f"{median:.4g}"), "q1": float(f"{low:.4g}"), "q3": float(f"{high:.4g}")}


def medians(samples: Samples, factor: float) -> dict[str, float]:
    return {name: float(f"{statistics.median(values) * factor:.4g}") for name, values in samples.items()}


def speedup(work: str, samples: Samples, ours: str, peers: list[str], target: float | None) -> dict:
    """How many times faster `ours` is than the fastest of `peers`, round by round. Samples are times."""
    present = [peer for peer in peers if peer in samples]
    if not present:
        return {"work": work, "ours": ours, "peer": f"{peers[0]} (not installed)", "target": target}
    peer = min(present, key=lambda name: statistics.median(samples[name]))
    ratios = [theirs / seconds for theirs, seconds in zip(samples[peer], samples[ours])]
    return {"work": work, "ours": ours, "peer": peer, "target": target, **spread(ratios)}


def check(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: relative error {error:.3g}, allowed {tolerance}")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {native.instruction_set()}, torch {torch.__version__}"


def without_targets(results: Any) -> Any:
    """A target is printed for whoever tunes. What is stored is what was measured."""
    if isinstance(results, dict):
        return {key: without_targets(value) for key, value in results.items() if key != "target"}
    return [without_targets(value) for value in results] if isinstance(results, list) else results


def publish(section: str | None, **results: object) -> None:
    """Prints one benchmark's results, and replaces its section of the results file."""
    for key, value in results.items():
        for row in value.items() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
            print(f"{key}: {row}")
    if section is None:
        return
    everything = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    everything[section] = {"machine": machine(), **without_targets(results)}
    RESULTS.write_text(json.dumps(everything, indent=1) + "\n")
