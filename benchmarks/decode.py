"""SmolLM2-360M: prefill of 256 tokens, then 48 decode steps. Each contender lives in processes of its own.

Name some contenders, or parts of their names, to run only those. Such a run is printed but not stored.
"""

import functools
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np
import text
import torch
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.comm.group import exchange, group_of
from tpquant.launch import launcher

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT, STEPS, ROUNDS = 256, 48, 9
OURS, ORACLE = "int8-exact, 2 ranks", "transformers fp32 eager"
transformers = common.quiet_transformers()


def ours(preset: str, folder: Path, mesh: DeviceMesh) -> Any:
    from tpquant.engine.decoder import Decoder

    decoder = Decoder(tpquant.load(folder, mesh, preset, torch.float32), PROMPT + STEPS)
    decoder.compile()
    return decoder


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

    def prefill(self, prompt: list[int]) -> torch.Tensor:
        if self.static is not None:
            self.static.reset()
        out = self.model(torch.tensor([prompt]), cache=self.static, use_cache=True, logits_to_keep=1)
        self.cache = out.cache
        return out.logits[0, -1]

    def step(self, token: int) -> torch.Tensor:
        return self.forward(torch.tensor([[token]]), cache=self.cache, use_cache=True).logits[0, -1]


def llama_cpp(flash_attention: bool, folder: Path, mesh: DeviceMesh) -> Any:
    import llama_cpp_peer

    with tempfile.TemporaryDirectory() as scratch:
        llama_cpp_peer.convert(folder, Path(scratch, "q8_0.gguf"))
        return llama_cpp_peer.Decoder(Path(scratch, "q8_0.gguf"), 512, 2, flash_attention)


def contenders() -> dict[str, tuple[Callable, int, int]]:
    """For each: how to build it, its ranks, and the threads of each rank."""
    partial = functools.partial
    result = {
        ORACLE: (partial(Transformers, torch.float32, False, False), 1, 2),
        OURS: (partial(ours, "int8-exact"), 2, 1),
        "int8, 2 ranks": (partial(ours, "int8"), 2, 1),
        "int8-exact, 1 rank of 1 thread": (partial(ours, "int8-exact"), 1, 1),
        "transformers bf16 eager": (partial(Transformers, torch.bfloat16, False, False), 1, 2),
        "transformers bf16 compiled": (partial(Transformers, torch.bfloat16, False, True), 1, 2),
    }
    if importlib.util.find_spec("torchao"):
        result["transformers torchao int8 compiled"] = partial(Transformers, torch.bfloat16, True, True), 1, 2
    if importlib.util.find_spec("llama_cpp"):
        result["llama.cpp Q8_0"] = partial(llama_cpp, False), 1, 2
        result["llama.cpp Q8_0, flash attention"] = partial(llama_cpp, True), 1, 2
    return result


def serve(build: Callable, folder: Path, tokens: list[int], pipe: Any, mesh: DeviceMesh) -> None:
    """One pass over the same tokens for each request."""
    warnings.simplefilter("ignore")
    decoder, first_rank = build(folder, mesh), mesh.get_local_rank() == 0
    while exchange(first_rank and pipe.recv(), group_of(mesh))[0]:
        start = time.perf_counter()
        decoder.prefill(tokens[:PROMPT])
        middle = time.perf_counter()
        for token in tokens[PROMPT:]:
            logits = decoder.step(token)
            int(logits.argmax())
        times = middle - start, time.perf_counter() - middle
        if first_rank:
            pipe.send((times, logits.float().log_softmax(-1).numpy()))


def request(pipe: Any) -> Any:
    pipe.send(True)
    return pipe.recv()


def main() -> None:
    folder, context = common.fetch(MODEL, revision=None), multiprocessing.get_context("fork")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.english()[:4000]).input_ids[: PROMPT + STEPS]
    pipes, expected = {}, None
    os.environ["TPQUANT_TIMEOUT"] = "6000"  # ranks sit idle while the peers compile
    try:
        for name, (build, ranks, threads) in contenders().items():
            if name == ORACLE or any(part in name for part in sys.argv[1:] or [""]):
                pipes[name], theirs = context.Pipe()
                work = functools.partial(serve, build, folder, tokens, theirs)
                start = time.perf_counter()
                context.Process(target=launcher.launch, args=(work, ranks, threads)).start()
                theirs.close()
                _, actual = request(pipes[name])
                expected = actual if expected is None else expected
                divergence = float((np.exp(expected) * (expected - actual)).sum())
                print(f"{name}: ready in {time.perf_counter() - start:.0f} s, KL {divergence:.2g}", flush=True)
                assert divergence < 0.05, f"{name} gives the wrong answer"
        samples = harness.interleave({name: lambda p=pipe: request(p)[0] for name, pipe in pipes.items()}, ROUNDS)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
    prefill, decode = ({name: [pair[i] for pair in pairs] for name, pairs in samples.items()} for i in (0, 1))
    llama = ["llama.cpp Q8_0", "llama.cpp Q8_0, flash attention"]
    harness.publish(
        None if sys.argv[1:] else "decode",
        prefill_tokens_per_s={name: harness.spread([PROMPT / t for t in ts]) for name, ts in prefill.items()},
        decode_tokens_per_s={name: harness.spread([STEPS / t for t in ts]) for name, ts in decode.items()},
        ratios=[
            harness.speedup("Decode", decode, OURS, llama, 1.0),
            harness.speedup("Decode", decode, OURS, [name for name in decode if "transformers" in name], 3),
            harness.speedup("Decode", decode, OURS, ["int8-exact, 1 rank of 1 thread"], 1.6),
            harness.speedup("Decode", decode, OURS, ["int8, 2 ranks"], 0.95),
            harness.speedup("Prefill", prefill, OURS, llama, 1.3),
        ],
    )


if __name__ == "__main__":
    main()
