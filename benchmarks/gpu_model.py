"""A model of Llama-3.1-8B's shapes with random weights, on one GPU, decoded as `tpquant generate --compile` does."""

import copy
import functools
import time
from collections.abc import Callable

import harness
import torch
import transformers

import tpquant
from tpquant.engine.decoder import Decoder
from tpquant.formats.configs import PRESETS

SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
SHAPES |= {"num_attention_heads": 32, "num_key_value_heads": 8}
PROMPT, STEPS, ROUNDS = list(range(512)), 16, 5


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def seconds_per_step(decoder: Decoder) -> float:
    decoder.prefill(PROMPT)
    return seconds(lambda: [int(decoder.step(1).argmax()) for _ in range(STEPS)]) / STEPS


def compiled_decoder(model: torch.nn.Module) -> Decoder:
    decoder = Decoder(model, len(PROMPT) + STEPS)
    decoder.compile()
    if not decoder.prefill(PROMPT).isfinite().all():
        raise AssertionError("the logits are not finite")
    return decoder


def measure() -> list[dict]:
    with torch.device("cuda"):
        floats = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPES), dtype=torch.bfloat16)
    baseline, results = compiled_decoder(floats.eval()), []
    for preset in PRESETS:
        decoders = {"bf16": baseline, preset: compiled_decoder(tpquant.quantize_(copy.deepcopy(floats), preset))}
        steps = {name: functools.partial(seconds_per_step, decoder) for name, decoder in decoders.items()}
        prefills = {
            name: functools.partial(seconds, functools.partial(decoder.prefill, PROMPT))
            for name, decoder in decoders.items()
        }
        decode, prefill = harness.interleave(steps, ROUNDS), harness.interleave(prefills, ROUNDS)
        results.append(
            {
                "preset": preset,
                "step_milliseconds": harness.medians(decode, 1e3),
                "prefill_milliseconds": harness.medians(prefill, 1e3),
                "decode": harness.speedup("decode", decode, preset, ["bf16"], None),
                "prefill": harness.speedup("prefill", prefill, preset, ["bf16"], None),
            }
        )
        print(preset, "step", results[-1]["step_milliseconds"], "prefill", results[-1]["prefill_milliseconds"])
        decoders[preset].close()
    return results
