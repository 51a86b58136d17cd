"""Speculative decoding against plain decoding: one greedy request at a time, on two ranks. Their bits must be equal.

    python benchmarks/speculation.py [WORK ...]

The time is that of whole `generate` calls, prefill included. A run of only some works is printed but not stored.
"""

import functools
import sys
import time
from pathlib import Path

import harness
import text
import torch
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.launch import launcher

ROUNDS, PLAIN = 5, "no draft"
PASSAGE = " ".join(text.english().split()[:110])
WORKS = {  # the model's size, its draft, the new tokens, the questions, and a target
    "Editing a text": (
        "360M",
        "lookup",
        128,
        [
            f"Copy this text, but write 'thing' for 'object':\n\n{PASSAGE}",
            f"Fix any spelling mistakes in this text, and give all of it back:\n\n{PASSAGE.replace('the ', 'teh ', 2)}",
        ],
        1.8,
    ),
    "Free writing": ("360M", "lookup", 96, ["Write a story about a lighthouse.", "Why is the sky blue?"], 0.97),
    "Chat": ("1.7B", "135M", 64, ["Why is the sky blue?", "Give me some advice for a job interview."], 1.25),
}


def measure(folders: dict[str, Path], works: list[str], mesh: DeviceMesh) -> list[dict]:
    load = functools.cache(lambda size: tpquant.load(folders[size], mesh, "int8-exact", torch.float32))
    tokenizer, ratios = common.quiet_transformers().AutoTokenizer.from_pretrained(folders["135M"]), []
    for work in works:
        size, draft, count, questions, target = WORKS[work]
        chats = [[{"role": "user", "content": question}] for question in questions]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        name, drafts, results = f"{size} with {draft}", [load(draft) if draft in folders else draft, None], {}
        generators = [tpquant.Generator(load(size), draft=each, kv_dtype=torch.float16) for each in drafts]
        samples: harness.Samples = {name: [], PLAIN: []}
        for prompt in prompts * (ROUNDS + 1):
            for label, generator in zip(samples, generators):
                start = time.perf_counter()
                results[label] = generator.generate([prompt], count)[0].logprobs
                samples[label].append(time.perf_counter() - start)
            assert torch.equal(results[name], results[PLAIN])
        warm = {label: times[len(prompts) :] for label, times in samples.items()}
        ratios.append(harness.speedup(work, warm, name, [PLAIN], target))
    return ratios


if __name__ == "__main__":
    sizes = ("135M", "360M", "1.7B")
    folders = {size: common.fetch(f"HuggingFaceTB/SmolLM2-{size}-Instruct", revision=None).folder for size in sizes}
    ratios = launcher.launch(functools.partial(measure, folders, sys.argv[1:] or list(WORKS)), 2, 1)
    harness.publish(None if sys.argv[1:] else "speculation", ratios=ratios)
