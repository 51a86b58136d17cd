"""Time to load SmolLM2-1.7B and quantize it on the way, on two threads, with the files in the page cache.

    python benchmarks/loading.py [CHECKOUT]

It is compared with loading the floats as they are. Given the built checkout of another version of tpquant, it is
compared with that version too.
"""

import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import harness
import huggingface_hub
import safetensors
import torch

import tpquant

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOLERANCES = {"int8-exact": 0.02, "int4-exact": 0.12}
THREADS, ROUNDS = 2, 3
FLOATS = "reading the floats"
CHECKED_WEIGHT = "model.layers.0.mlp.up_proj.weight"


def serve(folder: str) -> None:
    """Loads the model for each line of the input, with the tpquant that is on this process's path."""
    torch.set_num_threads(THREADS)
    for preset in map(str.strip, sys.stdin):
        start = time.perf_counter()
        model = tpquant.load(folder, config=None if preset == FLOATS else preset)
        seconds = time.perf_counter() - start
        if preset != FLOATS:
            with safetensors.safe_open(Path(folder, "model.safetensors"), "pt") as file:
                expected = file.get_tensor(CHECKED_WEIGHT)
            harness.check(preset, model.get_parameter(CHECKED_WEIGHT).dequantize(), expected, TOLERANCES[preset])
        del model
        print(seconds, flush=True)


def start(checkout: Path, folder: str) -> subprocess.Popen:
    command, environment = [sys.executable, __file__, "--serve", folder], os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def seconds_to_load(worker: subprocess.Popen, preset: str) -> float:
    assert worker.stdin and worker.stdout
    print(preset, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(other: Path | None) -> None:
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with contextlib.ExitStack() as workers:
        ours = workers.enter_context(start(Path(__file__).parent.parent, folder))
        contenders = {name: functools.partial(seconds_to_load, ours, name) for name in (FLOATS, *TOLERANCES)}
        if other is not None:
            theirs = workers.enter_context(start(other, folder))
            contenders |= {
                f"{name} of {other.name}": functools.partial(seconds_to_load, theirs, name) for name in TOLERANCES
            }
            seconds_to_load(theirs, FLOATS)
        seconds_to_load(ours, FLOATS)  # so that imports and the disk are not timed
        samples = harness.interleave(contenders, ROUNDS)
    ratios = [harness.speedup("Load", samples, preset, [FLOATS], None) for preset in TOLERANCES]
    for preset in TOLERANCES if other is not None else ():
        ratios.append(harness.speedup("Load", samples, preset, [f"{preset} of {other.name}"], 2))
    harness.publish("loading", seconds=harness.medians(samples, 1), ratios=ratios)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        main(Path(sys.argv[1]).resolve() if sys.argv[1:] else None)
