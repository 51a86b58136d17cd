"""`tpquant serve` on two ranks: 16 streams beside `generate` and `transformers serve`, and a chat's second turn.

    python benchmarks/serving.py [--rounds N]

The client runs on the same cores. Each of our rounds has a new `cache_salt`, so it finds no earlier round's pages.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import servers
import text
import torch
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.comm.group import exchange, group_of
from tpquant.launch import launcher

MODEL, NEW_TOKENS, FIRST_TURN = "HuggingFaceTB/SmolLM2-360M-Instruct", 64, 1000
TOPICS = "tides chess bread glaciers jazz bees maps radio trains coral opera deserts clocks tea comets bridges"
CHATS = [[{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in TOPICS.split()]
OURS, DIRECT, PEER = "tpquant serve", "generate", "transformers serve, continuous batching"
CACHED, UNCACHED = "prefix cache", "no cache"


def generate(folder: Path, prompts: list[list[int]], pipe: Any, mesh: DeviceMesh) -> None:
    generator = tpquant.Generator(tpquant.load(folder, mesh, "int8-exact", torch.float32), kv_dtype=torch.float16)
    while exchange(mesh.get_local_rank() == 0 and pipe.recv(), group_of(mesh))[0]:
        completions = generator.generate(prompts, NEW_TOKENS)
        if mesh.get_local_rank() == 0:
            pipe.send([completion.token_ids for completion in completions])


def main(rounds: int) -> None:
    folder = common.fetch(MODEL, revision=None).folder
    tokenizer = common.quiet_transformers().AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, return_dict=False)
    os.environ["TPQUANT_TIMEOUT"] = "6000"  # ranks sit idle while the peer runs
    pipe, theirs = multiprocessing.Pipe()
    work, texts = functools.partial(generate, folder, prompts, theirs), {}
    (ranks := multiprocessing.get_context("fork").Process(target=launcher.launch, args=(work, 2, 1))).start()

    def direct() -> float:
        start = time.perf_counter()
        pipe.send(True)
        tokens = pipe.recv()
        seconds = time.perf_counter() - start
        texts[DIRECT] = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return seconds / sum(map(len, tokens))

    def streams(name: str, server: servers.Server) -> float:
        request = {"model": MODEL, "temperature": 0, "max_tokens": NEW_TOKENS}
        request |= {"cache_salt": uuid.uuid4().hex} if name == OURS else {}
        start = time.perf_counter()
        with ThreadPoolExecutor(len(CHATS)) as pool:
            replies = list(pool.map(lambda chat: server.chat(messages=chat, **request), CHATS))
        texts[name] = [reply.text for reply in replies]
        return (time.perf_counter() - start) / sum(reply.tokens for reply in replies)

    def second_turn(name: str) -> float:
        salt = uuid.uuid4().hex
        chat = [{"role": "user", "content": tokenizer.decode(tokenizer(text.english()[:8000]).input_ids[:FIRST_TURN])}]
        if name == CACHED:
            texts["first turn"] = ours.chat(messages=chat, temperature=0, max_tokens=16, cache_salt=salt).text
        chat += [
            {"role": "assistant", "content": texts["first turn"]},
            {"role": "user", "content": "Say that briefly."},
        ]
        reply = ours.chat(messages=chat, temperature=0, max_tokens=4, cache_salt=salt)
        texts[name] = reply.text
        return reply.first_seconds

    with contextlib.ExitStack() as stack:
        stack.callback(ranks.kill)
        ours = stack.enter_context(servers.serving("tpquant", MODEL, "--tp", 2))
        # Without instructions for it, bfloat16 is slower than float32.
        dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
        options = "--continuous-batching", "--device", "cpu", "--dtype", dtype, "--cb-max-memory-percent", 0.1
        peer = stack.enter_context(servers.serving("transformers", MODEL, *options))
        contenders = {DIRECT: direct} | {
            name: functools.partial(streams, name, server) for name, server in {OURS: ours, PEER: peer}.items()
        }
        contenders |= {name: functools.partial(second_turn, name) for name in (CACHED, UNCACHED)}
        for warm_up in [*contenders.values(), contenders[OURS]]:
            warm_up()
        assert texts[OURS] == texts[DIRECT] and texts[CACHED] == texts[UNCACHED]
        agreeing = sum(a[:20] == b[:20] for a, b in zip(texts[OURS], texts[PEER]))
        assert agreeing >= len(CHATS) // 2, f"only {agreeing} replies start as the peer's do"
        samples = harness.interleave(contenders, rounds)
    ratios = [
        harness.speedup("16 streams", samples, OURS, [peer], goal) for peer, goal in {DIRECT: 0.9, PEER: 3}.items()
    ]
    ratios.append(harness.speedup("First token of a second turn", samples, CACHED, [UNCACHED], 1 / 0.15))
    speeds = {name: harness.spread([1 / seconds for seconds in samples[name]]) for name in (OURS, DIRECT, PEER)}
    harness.publish("serving", rounds=rounds, tokens_per_s=speeds, ratios=ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args().rounds)
