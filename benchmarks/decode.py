"""Whole models beside their peers: a prefill, and then 48 decode steps. A batch is 16 prompts of 32 tokens.

    python benchmarks/decode.py SUITE [--rounds N] [NAME ...]

Each contender lives in processes of its own. All sample greedily.
Name some contenders, or parts of their names, to run only those. Such a run is printed but not stored.
"""

import argparse
import importlib.util
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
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

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
PROMPT, LONG_PROMPT, STEPS, BATCH, SHORT_PROMPT = 256, 2048, 48, 16, 32
OURS, FOUR_BITS, THREADED = "int8-exact, 2 ranks", "int4-exact, 2 ranks", "int8-exact, 1 rank of 2 threads"
OPENVINO, BFLOAT16 = "OpenVINO int8", "transformers bf16 eager"
BATCHED, LONG = f", batch of {BATCH}", f", prompt of {LONG_PROMPT:,}"
Contender = tuple[Callable, int, int]  # how to build it, its ranks, and the threads of each rank
BUILT = Path(__file__).parents[1] / "build"
EXPORTED = BUILT / "openvino"  # by `make bench-peers`
transformers = common.quiet_transformers()


class Result(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    tokens: list[int]  # of the last sequence


class Ours:
    """A `Generator` with the commands' defaults."""

    def __init__(self, preset: str, folder: Path, mesh: DeviceMesh) -> None:
        self.generator = tpquant.Generator(tpquant.load(folder, mesh, preset, torch.float32), kv_dtype=torch.float16)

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

    converted = BUILT / "gguf" / f"{folder.name}-{kind}.gguf"  # the folder is named after the model's commit
    if not converted.exists():
        converted.parent.mkdir(parents=True, exist_ok=True)
        llama_cpp_peer.convert(folder, converted.with_suffix(".part"), kind)
        converted.with_suffix(".part").rename(converted)
    return llama_cpp_peer.Decoder(converted, 2, flash_attention)


def llama_cpp_peers(kind: str) -> dict[str, Contender]:
    if not importlib.util.find_spec("llama_cpp"):
        return {}
    return {
        name: (partial(Stepwise, partial(llama_cpp, kind, flash_attention)), 1, 2)
        for name, flash_attention in zip(llama_cpp_names(kind), (False, True))
    }


def llama_cpp_names(kind: str) -> list[str]:
    return [f"llama.cpp {kind}", f"llama.cpp {kind}, flash attention"]


def openvino(model: str, folder: Path, mesh: DeviceMesh) -> Any:
    import openvino_peer

    return openvino_peer.Decoder(EXPORTED / Path(model).name, 2)


def other_engines(model: str) -> dict[str, Contender]:
    peers = llama_cpp_peers("Q8_0") | llama_cpp_peers("Q4_0")
    if (EXPORTED / Path(model).name).exists():
        peers[OPENVINO] = partial(Stepwise, partial(openvino, model)), 1, 2
    return peers


def transformers_peer(dtype: torch.dtype, torchao: bool = False, compiled: bool = False) -> Contender:
    return partial(Stepwise, partial(Transformers, dtype, torchao, compiled)), 1, 2


def fast_bfloat16() -> dict[str, Contender]:
    """Without instructions for it, bfloat16 is slower than float32, and a long prompt would take minutes."""
    return {BFLOAT16: transformers_peer(torch.bfloat16)} if torch.cpu._is_avx512_bf16_supported() else {}


def ours(preset: str, ranks: int, threads: int) -> Contender:
    return partial(Ours, preset), ranks, threads


class Suite(NamedTuple):
    model: str
    contenders: dict[str, Contender]
    works: Callable[[str], list[str]]  # for a contender: "" for the prompt of 256, `BATCHED` and `LONG`
    ratios: list[tuple[str, str, list[str], float | None]]  # the work, ours, the peers and a target
    rounds: int


def suites() -> dict[str, Suite]:
    q8, q4 = llama_cpp_names("Q8_0"), llama_cpp_names("Q4_0")
    exact = {OURS: ours("int8-exact", 2, 1), THREADED: ours("int8-exact", 1, 2), FOUR_BITS: ours("int4-exact", 2, 1)}
    eight_bit_peers = {name: peer for name, peer in other_engines(SMALL).items() if name not in q4}
    in_transformers = {
        "transformers fp32 eager": transformers_peer(torch.float32),
        BFLOAT16: transformers_peer(torch.bfloat16),
        "transformers bf16 compiled": transformers_peer(torch.bfloat16, compiled=True),
        "transformers torchao int8 compiled": transformers_peer(torch.bfloat16, torchao=True, compiled=True),
    }

    def against_engines(work: str, suffix: str, targets: tuple[float | None, float | None]) -> list[Any]:
        groups = [[name + suffix for name in names] for names in (q8, [OPENVINO])]
        return [(work, OURS + suffix, peers, target) for peers, target in zip(groups, targets)]

    def against_the_fastest(suffix: str, target: float | None) -> list[Any]:
        peers = [name + suffix for name in (*q8, OPENVINO, BFLOAT16)]
        return [("Prefill", name + suffix, peers, target) for name in (OURS, THREADED)]

    return {
        "decode": Suite(
            SMALL,
            exact | other_engines(SMALL) | fast_bfloat16(),
            lambda name: [""] if name == BFLOAT16 else ["", BATCHED],
            [
                *against_engines("Decode", "", (1.2, None)),
                *against_engines("Decode", BATCHED, (1.5, None)),
                ("Prefill", OURS, q8, None),
                *against_the_fastest("", 1.0),
                ("Decode", FOUR_BITS, [OURS], 1.3),
                ("Decode", FOUR_BITS, q4, 1.4),
                ("Decode", FOUR_BITS + BATCHED, [OURS + BATCHED], 0.9),
                ("Decode", FOUR_BITS + BATCHED, [name + BATCHED for name in q4], None),
                ("Prefill", FOUR_BITS, [OURS], 0.9),
                ("Prefill", FOUR_BITS, q4, None),
            ],
            9,
        ),
        "long": Suite(
            SMALL,
            {name: exact[name] for name in (OURS, THREADED)} | eight_bit_peers | fast_bfloat16(),
            lambda name: ["", LONG] if name in exact else [LONG],
            [
                *(("Decode", name + LONG, [name], 0.82) for name in (OURS, THREADED)),
                *against_engines("Decode", LONG, (None, None)),
                ("Prefill", OURS + LONG, [name + LONG for name in q8], None),
                *against_the_fastest(LONG, 0.75),
            ],
            5,
        ),
        "large": Suite(
            LARGE,
            {name: exact[name] for name in (OURS, FOUR_BITS)} | other_engines(LARGE) | fast_bfloat16(),
            lambda name: [""],
            [
                *against_engines("Decode", "", (None, None)),
                *against_engines("Prefill", "", (None, None)),
                ("Decode", FOUR_BITS, [OURS], None),
                ("Decode", FOUR_BITS, q4, None),
                ("Prefill", FOUR_BITS, q4, None),
            ],
            5,
        ),
        "transformers": Suite(
            SMALL,
            {OURS: exact[OURS], "int8, 2 ranks": ours("int8", 2, 1), "int8-exact, 1 thread": ours("int8-exact", 1, 1)}
            | in_transformers,
            lambda name: [""],
            [
                ("Decode", OURS, list(in_transformers), 3),
                ("Prefill", OURS, list(in_transformers), None),
                ("Decode", OURS, ["int8-exact, 1 thread"], 1.6),
                ("Decode", OURS, ["int8, 2 ranks"], 0.95),
            ],
            9,
        ),
    }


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
    logits_of = cache(lambda ids: model(torch.tensor([ids]), logits_to_keep=STEPS + 1).logits[0])
    for name, prompt, tokens in answers:
        logits = logits_of((*prompt, *tokens[:-1]))
        regret = (logits.amax(-1) - logits[range(len(tokens)), tokens]).mean().item()
        allowed = 0.3 if "int4" in name or "Q4_0" in name else 0.05
        assert regret < allowed, f"{name} gives the wrong answer: its tokens are {regret:.2g} nats below the best"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites())
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    suite, context = suites()[options.suite], multiprocessing.get_context("fork")
    folder, rounds = common.fetch(suite.model, revision=None).folder, options.rounds or suite.rounds
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.english()[:16000]).input_ids
    batch = [tokens[row * SHORT_PROMPT :][:SHORT_PROMPT] for row in range(BATCH)]
    prompts, works = {"": [tokens[:PROMPT]], LONG: [tokens[:LONG_PROMPT]], BATCHED: batch}, {}
    os.environ["TPQUANT_TIMEOUT"] = "6000"  # ranks sit idle while the peers compile
    try:
        answers = []
        for name, (build, ranks, threads) in suite.contenders.items():
            if any(part in name for part in options.names or [""]):
                pipe, theirs = context.Pipe()
                work = partial(serve, build, folder, theirs)
                context.Process(target=launcher.launch, args=(work, ranks, threads)).start()
                theirs.close()
                for kind in suite.works(name):  # one loads at a time, which bounds the memory
                    works[name + kind] = pipe, prompts[kind]
                    answers.append((name + kind, prompts[kind][-1], request(pipe, prompts[kind]).tokens))
        launcher.launch(partial(check, folder, answers), 1, 2)
        samples = harness.interleave({name: partial(request, *work) for name, work in works.items()}, rounds)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
    seconds = {"Prefill": {}, "Decode": {}}  # for a token
    for name, (_, given) in works.items():
        seconds["Decode"][name] = [sample.decode_seconds / STEPS / len(given) for sample in samples[name]]
        if len(given) == 1:
            seconds["Prefill"][name] = [sample.prefill_seconds / len(given[0]) for sample in samples[name]]
    speeds = {
        f"{work.lower()}_tokens_per_s": {
            name: harness.spread([1 / t for t in times]) for name, times in by_name.items()
        }
        for work, by_name in seconds.items()
    }
    ratios = [harness.speedup(work, seconds[work], *rest) for work, *rest in suite.ratios if rest[0] in works]
    harness.publish(None if options.names else options.suite, rounds=rounds, **speeds, ratios=ratios)


if __name__ == "__main__":
    main()
