"""A model of Llama-3.1-8B's shapes with random weights, on one GPU: a `Generator` beside compiled bfloat16."""

import copy
import functools
import time
from collections.abc import Callable

import harness
import torch
import transformers

import tpquant
from tpquant.engine.agreement import Call
from tpquant.formats.configs import PRESETS

SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
SHAPES |= {"num_attention_heads": 32, "num_key_value_heads": 8}
PROMPT, STEPS, BATCH, ROUNDS = 512, 16, 32, 5
WORKS = ("decode", "batch", "prefill")
TARGETS = {"decode": 1.55, "batch": 1.2, "prefill": 0.7}  # for int8-exact
Times = tuple[float, float]  # of the prefill, and of one step


def prompts(batch: int) -> list[list[int]]:
    return [list(range(row, row + PROMPT)) for row in range(batch)]


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def ours(generator: tpquant.Generator, batch: int) -> Times:
    """Some requests get ahead while others are still in prefill, so only steps with all of them count."""
    steps = [(now(), 0)]
    call = Call(prompts(batch), STEPS + 1, 0.0, 0, 1.0, None, [])
    generator._complete(call, lambda requests: steps.append((now(), len(requests))))
    full = [moment for moment, count in steps if count == batch]
    return steps[1][0] - steps[0][0], (full[-1] - full[0]) / (len(full) - 1)


def compiled(model: torch.nn.Module, batch: int) -> Callable[[], Times]:
    """transformers with a static cache, compiled and replayed as CUDA graphs. A batch's prefill is not timed."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=PROMPT + STEPS)
    step = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
    ids, prefill = torch.tensor(prompts(batch), device="cuda"), step if batch == 1 else model
    model(ids, cache=cache, use_cache=True, logits_to_keep=1)  # the cache is allocated outside the graphs

    def run() -> Times:
        cache.reset()
        start = now()
        tokens = prefill(ids, cache=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
        middle = now()
        for _ in range(STEPS):
            tokens = step(tokens, cache=cache, use_cache=True).logits.argmax(-1)
            tokens.tolist()
        return middle - start, (now() - middle) / STEPS

    return run


@torch.no_grad()
def measure() -> list[dict]:
    with torch.device("cuda"):
        floats = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPES), dtype=torch.bfloat16)
    baselines, results = {batch: compiled(floats.eval(), batch) for batch in (BATCH, 1)}, []
    for preset in PRESETS:
        generator, runs = tpquant.Generator(tpquant.quantize_(copy.deepcopy(floats), preset), BATCH), {}
        for batch, baseline in baselines.items():
            contenders = {"bf16": baseline, preset: functools.partial(ours, generator, batch)}
            harness.interleave(contenders, 3)  # each compiles, and then captures its graphs
            runs[batch] = harness.interleave(contenders, ROUNDS)
        result = {"preset": preset, "milliseconds": {}}
        for work, batch, part in zip(WORKS, (1, BATCH, 1), (1, 1, 0)):
            samples = {name: [times[part] for times in rounds] for name, rounds in runs[batch].items()}
            result[work] = harness.speedup(
                work, samples, preset, ["bf16"], TARGETS[work] if "exact" in preset else None
            )
            result["milliseconds"][work] = harness.medians(samples, 1e3)
        print(result, flush=True)
        results.append(result)
        generator.close()
    return results
