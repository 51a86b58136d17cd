"""SmolLM2-360M: prefill of 256 tokens, then 48 decode steps; and 48 steps of 16 sequences that start at 32 tokens.

Each contender lives in processes of its own. All sample greedily.
With --four-bits, `int4-exact` is compared with `int8-exact` and llama.cpp's Q4_0 instead.
Name some contenders, or parts of their names, to run only those. Such a run is printed but not stored.
"""

import argparse
import importlib.util
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import text
import torch
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.comm.group import exchange, group_of
from tpquant.engine.agreement import Call
from tpquant.launch import launcher

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT, STEPS, BATCH, SHORT_PROMPT, ROUNDS = 256, 48, 16, 32, 9
OURS, ORACLE = "int8-exact, 2 ranks", "transformers fp32 eager"
FOUR_BITS = "int4-exact, 2 ranks"
BATCHED = f", batch of {BATCH}"
Contender = tuple[Callable, int, int]  # how to build it, its ranks, and the threads of each rank
transformers = common.quiet_transformers()


class Result(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    tokens: list[int]  # of the last sequence


class Ours:
    def __init__(self, preset: str, folder: Path, mesh: DeviceMesh) -> None:
        self.generator = tpquant.Generator(tpquant.load(folder, mesh, preset, torch.float32))

    def run(self, prompts: list[list[int]]) -> Result:
        times = [time.perf_counter()]
        call = Call(prompts, STEPS + 1, 0.0, 0, 1.0, None, [])
        requests = self.generator._complete(call, lambda requests: times.append(time.perf_counter()))
        return Result(times[-STEPS - 1] - times[0], times[-1] - times[-STEPS - 1], requests[-1].new_tokens)


class Stepwise:
    """A peer whose `prefill` and `step` give each sequence's next logits."""

    def __init__(self, build: Callable, folder: Path, mesh: DeviceMesh) -> None:
        self.decoder = build(folder, mesh)

    def run(self, prompts: list[list[int]]) -> Result:
        start = time.perf_counter()
        tokens = [self.decoder.prefill(prompts).argmax(-1).tolist()]
        middle = time.perf_counter()
        for _ in range(STEPS):
            tokens.append(self.decoder.step(tokens[-1]).argmax(-1).tolist())
        return Result(middle - start, time.perf_counter() - middle, [step[-1] for step in tokens])


class Transformers:
    """Eager with its dynamic cache, or compiled with a static one."""

    def __init__(self, dtype: torch.dtype, torchao: bool, compiled: bool, folder: Path, mesh: DeviceMesh) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        if torchao:
            import torchao.quantization as ao

            ao.quantize_(self.model, ao.Int8WeightOnlyConfig())
        self.static = (
            transformers.StaticCache(config=self.model.config, max_cache_len=PROMPT + STEPS) if compiled else None
        )
        self.forward = torch.compile(self.model.forward, fullgraph=True, dynamic=False) if compiled else self.model

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        if self.static is not None:
            self.static.reset()
        out = self.model(torch.tensor(prompts), cache=self.static, use_cache=True, logits_to_keep=1)
        self.cache = out.cache
        return out.logits[:, -1]

    def step(self, tokens: list[int]) -> torch.Tensor:
        return self.forward(torch.tensor(tokens)[:, None], cache=self.cache, use_cache=True).logits[:, -1]


def llama_cpp(kind: str, flash_attention: bool, folder: Path, mesh: DeviceMesh) -> Any:
    import llama_cpp_peer

    with tempfile.TemporaryDirectory() as scratch:
        llama_cpp_peer.convert(folder, Path(scratch, "model.gguf"), kind)
        return llama_cpp_peer.Decoder(Path(scratch, "model.gguf"), 2, flash_attention)


def llama_cpp_peers(kind: str) -> dict[str, Contender]:
    if not importlib.util.find_spec("llama_cpp"):
        return {}
    return {
        name: (partial(Stepwise, partial(llama_cpp, kind, flash_attention)), 1, 2)
        for name, flash_attention in zip(llama_cpp_names(kind), (False, True))
    }


def llama_cpp_names(kind: str) -> list[str]:
    return [f"llama.cpp {kind}", f"llama.cpp {kind}, flash attention"]


def eight_bit_contenders() -> dict[str, Contender]:
    peers = {
        ORACLE: partial(Transformers, torch.float32, False, False),
        "transformers bf16 eager": partial(Transformers, torch.bfloat16, False, False),
        "transformers bf16 compiled": partial(Transformers, torch.bfloat16, False, True),
    }
    if importlib.util.find_spec("torchao"):
        peers["transformers torchao int8 compiled"] = partial(Transformers, torch.bfloat16, True, True)
    return {
        OURS: (partial(Ours, "int8-exact"), 2, 1),
        "int8, 2 ranks": (partial(Ours, "int8"), 2, 1),
        "int8-exact, 1 rank of 2 threads": (partial(Ours, "int8-exact"), 1, 2),
        "int8-exact, 1 rank of 1 thread": (partial(Ours, "int8-exact"), 1, 1),
        **{name: (partial(Stepwise, build), 1, 2) for name, build in peers.items()},
        **llama_cpp_peers("Q8_0"),
    }


def four_bit_contenders() -> dict[str, Contender]:
    return {
        FOUR_BITS: (partial(Ours, "int4-exact"), 2, 1),
        OURS: (partial(Ours, "int8-exact"), 2, 1),
        **llama_cpp_peers("Q4_0"),
    }


def eight_bit_ratios(prefill: harness.Samples, decode: harness.Samples) -> list[dict]:
    llama = llama_cpp_names("Q8_0")
    return [
        harness.speedup("Decode", decode, OURS, llama, 1.6),
        harness.speedup("Decode", decode, OURS, [name for name in eight_bit_contenders() if "transformers" in name], 3),
        harness.speedup("Decode", decode, OURS, ["int8-exact, 1 rank of 1 thread"], 1.6),
        harness.speedup("Decode", decode, OURS, ["int8, 2 ranks"], 0.95),
        harness.speedup("Decode", decode, OURS + BATCHED, [OURS], 3.5),
        harness.speedup("Decode", decode, OURS + BATCHED, [name + BATCHED for name in llama], 1.0),
        harness.speedup("Prefill", prefill, OURS, llama, 1.5),
    ]


def four_bit_ratios(prefill: harness.Samples, decode: harness.Samples) -> list[dict]:
    llama = llama_cpp_names("Q4_0")
    return [
        harness.speedup("Decode", decode, FOUR_BITS, [OURS], 1.3),
        harness.speedup("Decode", decode, FOUR_BITS, llama, 1.2),
        harness.speedup("Decode", decode, FOUR_BITS + BATCHED, [name + BATCHED for name in llama], None),
        harness.speedup("Prefill", prefill, FOUR_BITS, [OURS], 0.85),
        harness.speedup("Prefill", prefill, FOUR_BITS, llama, 1.0),
    ]


def serve(build: Callable, folder: Path, pipe: Any, mesh: DeviceMesh) -> None:
    """Runs each list of prompts that it is sent."""
    warnings.simplefilter("ignore")
    contender, first_rank = build(folder, mesh), mesh.get_local_rank() == 0
    while prompts := exchange(first_rank and pipe.recv(), group_of(mesh))[0]:
        result = contender.run(prompts)
        if first_rank:
            pipe.send(result)


def request(pipe: Any, prompts: list[list[int]]) -> Result:
    pipe.send(prompts)
    return pipe.recv()


@torch.no_grad()
def check(folder: Path, answers: list[tuple[str, list[int], list[int]]], mesh: DeviceMesh) -> None:
    """Under the float32 model, each contender's tokens must be all but as likely as the best ones."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, prompt, tokens in answers:
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        regret = (logits.amax(-1) - logits[range(len(tokens)), tokens]).mean().item()
        allowed = 0.3 if "int4" in name or "Q4_0" in name else 0.05
        assert regret < allowed, f"{name} gives the wrong answer: its tokens are {regret:.2g} nats below the best"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--four-bits", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if options.four_bits:
        section, contenders, ratios = "decode_four_bits", four_bit_contenders(), four_bit_ratios
    else:
        section, contenders, ratios = "decode", eight_bit_contenders(), eight_bit_ratios
    folder, context = common.fetch(MODEL, revision=None).folder, multiprocessing.get_context("fork")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.english()[:8000]).input_ids
    single, batch = [tokens[:PROMPT]], [tokens[row * SHORT_PROMPT :][:SHORT_PROMPT] for row in range(BATCH)]
    pipes, works = {}, {}
    os.environ["TPQUANT_TIMEOUT"] = "6000"  # ranks sit idle while the peers compile
    try:
        for name, (build, ranks, threads) in contenders.items():
            if any(part in name for part in options.names or [""]):
                pipes[name], theirs = context.Pipe()
                work = partial(serve, build, folder, theirs)
                context.Process(target=launcher.launch, args=(work, ranks, threads)).start()
                theirs.close()
                works[name] = pipes[name], single
                if "transformers" not in name:
                    works[name + BATCHED] = pipes[name], batch
        answers = [(name, prompts[-1], request(pipe, prompts).tokens) for name, (pipe, prompts) in works.items()]
        launcher.launch(partial(check, folder, answers), 1, 2)
        samples = harness.interleave({name: partial(request, *work) for name, work in works.items()}, ROUNDS)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
    prefill = {name: [sample.prefill_seconds / PROMPT for sample in samples[name]] for name in pipes}
    decode = {name: [sample.decode_seconds / STEPS / len(works[name][1]) for sample in samples[name]] for name in works}
    harness.publish(
        None if options.names else section,
        prefill_tokens_per_s={name: harness.spread([1 / t for t in times]) for name, times in prefill.items()},
        decode_tokens_per_s={name: harness.spread([1 / t for t in times]) for name, times in decode.items()},
        ratios=ratios(prefill, decode),
    )


if __name__ == "__main__":
    main()
