"""A server among hang-ups and bad requests. Every good request must get its own reply, and memory must stay flat."""

import collections
import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import harness
import psutil
import servers

MODEL, CALLERS, WARM_UP, REQUESTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12, 500, 1000
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "integer"}}}}
GOOD = [
    {
        "prompt": f"{'Count on and on. ' * (index % 7)}{index},",
        "seed": index,
        "max_tokens": 1 + index % 8,
        "logprobs": 2,
    }
    | ({"response_format": SCHEMA} if index % 5 == 0 else {"stop": "."})
    for index in range(30)
]
BAD = [b"{", b"[" * 9999, {"prompt": [1] * 9999}, {"prompt": "a", "n": 999}, {"prompt": "a", "suffix": "b"}]


def answer(server: servers.Server, body: dict | bytes) -> tuple[int, object]:
    with contextlib.closing(server.send("/v1/completions", body)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read()).get("choices")


def call(server: servers.Server, expected: list[object], number: int) -> str:
    chance = random.Random(number)
    kind, index = chance.choice(["good", "good", "bad", "hang-up"]), chance.randrange(len(GOOD))
    if kind == "good":
        assert answer(server, GOOD[index]) == expected[index]
    elif kind == "bad":
        assert answer(server, chance.choice(BAD))[0] == 400
    else:
        request = {"prompt": f"{number} {'la ' * index}", "max_tokens": 999, "ignore_eos": True, "stream": index > 5}
        with contextlib.closing(server.send("/v1/completions", request)) as connection:
            if index > 12:
                connection.getresponse().read(20 * index)
    return kind


def main() -> None:
    with servers.serving("tpquant", MODEL, "--tp", 2, "--max-batch", 8, "--cache-tokens", 1024) as server:
        ranks, expected, resident = psutil.Process(server.process.pid).children(), [], []
        expected += [answer(server, request) for request in GOOD]
        assert {status for status, _ in expected} == {200}
        for numbers in (range(WARM_UP), range(WARM_UP, WARM_UP + REQUESTS)):
            with ThreadPoolExecutor(CALLERS) as callers:
                kinds = collections.Counter(callers.map(lambda number: call(server, expected, number), numbers))
            resident.append([rank.memory_info().rss for rank in ranks])
    growth = max(after - before for before, after in zip(*resident))
    if growth > 0.03 * max(resident[0]):
        raise AssertionError(f"memory grew by {growth:,} bytes")
    memory = {"resident_mb": round(max(resident[0]) / 1e6), "growth_mb": round(growth / 1e6, 1)}
    harness.publish("server_soak", requests=dict(kinds), warm_up=WARM_UP, **memory)


if __name__ == "__main__":
    main()
