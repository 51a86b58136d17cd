"""`tpquant generate --tp 2` on two cores that are quiet, and while other processes keep both busy."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = ["--tp", "2", "--quant", "int8-exact", "--max-new-tokens", "128", "--json", "--prompt"]
PROMPT = "Tell a long story about a lighthouse."
ROUNDS = 7


@contextlib.contextmanager
def busy(processes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def seconds_per_token(neighbours: int, answers: set[str]) -> float:
    command = [sys.executable, "-m", "tpquant", "generate", MODEL, *OPTIONS, PROMPT]
    with busy(neighbours):
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)
    answers.add(report["text"])
    return 1 / report["decode_tokens_per_s"]


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    answers: set[str] = set()
    loads = {"quiet cores": 0, "both cores busy": 2}
    runs = {name: functools.partial(seconds_per_token, count, answers) for name, count in loads.items()}
    samples = harness.interleave(runs, ROUNDS)
    if len(answers) > 1:
        raise AssertionError(f"the runs gave different answers: {answers}")
    ratio = harness.speedup("Decode", samples, "both cores busy", ["quiet cores"], 0.3)
    harness.publish("neighbour", ratios=[ratio], ms_per_token=harness.medians(samples, 1e3))


if __name__ == "__main__":
    main()
