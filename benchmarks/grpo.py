"""Times a step of tpquant's GRPO trainer beside TRL's own, with 16 completions of 64 tokens.

python benchmarks/grpo.py --rounds 3
"""

import argparse
import collections
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import harness
import peft
import torch
import transformers
import trl

import tpquant
from tpquant.trl import GRPOTrainer

QUESTIONS = ["Why is the sky blue?", "How does a refrigerator keep food cold?"]
CASES = {
    "int8-exact": ("int8-exact", False),
    "int4-exact": ("int4-exact", False),
    "int4-exact, LoRA": ("int4-exact", True),
}
PRECISIONS = {"float32": {"bf16": False}, "autocast": {}, "bfloat16": {"model_init_kwargs": {"dtype": "bfloat16"}}}
TOKENS = 64

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--no-store", action="store_true", help="only print the results")


class Run(transformers.TrainerCallback):
    """A trainer with TRL's default settings, which takes one step at a time and times its parts."""

    def __init__(self, model: str, quant: str | None, has_lora: bool, **settings: Any) -> None:
        self.folder = tempfile.TemporaryDirectory()
        settings = {"gradient_accumulation_steps": 2, "max_completion_length": TOKENS} | settings
        settings |= {"generation_kwargs": {"min_new_tokens": TOKENS}, "use_cpu": not torch.cuda.is_available()}
        args = trl.GRPOConfig(self.folder.name, max_steps=1, logging_steps=1, save_strategy="no", **settings)
        data = datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in QUESTIONS]})
        adapter = peft.LoraConfig(target_modules="all-linear") if has_lora else None
        make = functools.partial(GRPOTrainer, quant=quant) if quant else trl.GRPOTrainer
        self.trainer = make(model, variety, args, data, peft_config=adapter, callbacks=[self])
        self.trainer.remove_callback(transformers.ProgressCallback)
        self.is_ours = quant is not None
        self.parts: dict[str, list[float]] = collections.defaultdict(list)
        self._time(self.trainer, "_generate_single_turn", "sampling")
        self._time(self.trainer, "compute_loss", "forward and backward")
        self._time(self.trainer.accelerator, "backward", "forward and backward")
        if self.is_ours:
            self._time(self.trainer._sampler, "refresh", "refresh")

    def _time(self, owner: Any, method: str, part: str) -> None:
        function: Callable[..., Any] = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), function(*args, **kwargs)
            self.seconds[part] += now() - start
            return result

        setattr(owner, method, timed)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = collections.defaultdict(float, step=-now())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds["step"] += now()

    def __call__(self) -> float:
        self.trainer.train()
        log = self.trainer.state.log_history[0]
        assert log["completions/min_length"] == TOKENS and log["grad_norm"] > 0
        assert not self.is_ours or log["sampling/sampling_logp_difference/max"] == 0
        for part, seconds in self.seconds.items():
            self.parts[part].append(seconds)
        return self.seconds["step"]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def variety(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [sum(set(ids)) / 1e5 for ids in completion_ids]


def faster_precision(model: str) -> str:
    """Returns the precision in which TRL's second step is fastest here. A smaller step can favour a slower one."""
    if not (torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()):
        return "float32"  # without instructions for it, bfloat16 is slower, and can take many minutes

    def seconds(precision: str) -> float:
        run = Run(model, None, False, **PRECISIONS[precision])
        run()
        return run()

    return min(PRECISIONS, key=seconds)


def memory_share(run: Run) -> float:
    """Returns the bytes of the trainer's and the sampler's weights together, over those of the base in bfloat16."""
    weights = [*run.trainer.model.parameters(), *run.trainer._sampler.model.parameters()]
    parts = [part for x in weights for part in (x.parts() if isinstance(x, tpquant.QuantizedTensor) else [x])]
    stored = {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}
    return sum(stored.values()) / sum(2 * x.numel() for x in run.trainer.model.parameters() if not x.requires_grad)


def main() -> None:
    options = parser.parse_args()
    fastest = faster_precision(options.model)
    precision = PRECISIONS[fastest]
    peers = {case: "TRL, LoRA" if CASES[case][1] else "TRL" for case in options.cases}
    runs = {peer: Run(options.model, None, "LoRA" in peer, **precision) for peer in sorted(set(peers.values()))}
    runs |= {case: Run(options.model, *CASES[case], **precision) for case in options.cases}
    for run in runs.values():  # the first step checks the Generator, and makes the optimizer's state
        run()
        run.parts.clear()
    steps = harness.interleave(dict(runs), options.rounds)
    passes = {name: run.parts["forward and backward"] for name, run in runs.items()}
    harness.publish(
        None if options.no_store else "grpo",
        model=options.model,
        precision=fastest,
        seconds={name: harness.medians(run.parts, 1) for name, run in runs.items()},
        speedups=[
            harness.speedup(work, samples, case, [peer], target)
            for work, samples, target in [("Step", steps, 2), ("Forward and backward", passes, 1 / 1.3)]
            for case, peer in peers.items()
        ],
        refresh_share={
            case: harness.spread([a / b for a, b in zip(runs[case].parts["refresh"], steps[case])]) | {"target": 0.05}
            for case in peers
        },
        memory_share={
            case: {"share": round(memory_share(runs[case]), 3), "target": 0.4} for case in peers if CASES[case][1]
        },
    )


if __name__ == "__main__":
    main()
