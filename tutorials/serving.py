"""Sends one seeded request 50 times among other traffic, and counts the different replies.

    pip install ".[serve]" openai matplotlib
    python tutorials/serving.py serving.png

It starts `tpquant serve` twice, in bfloat16: as it is by default, and with an inexact preset.
"""

import argparse
import contextlib
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import openai

parser = argparse.ArgumentParser()
parser.add_argument("plot")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--repeats", type=int, default=50)
args = parser.parse_args()
TOPICS = ["tides", "chess", "bread", "glaciers", "jazz", "bees", "maps", "radio"]


@contextlib.contextmanager
def server(preset):
    command = [sys.executable, "-m", "tpquant", "serve", args.model, "--quant", preset, "--dtype", "bfloat16"]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if url := re.search(r"http://\S+/v1", line):
                    break
            else:
                sys.exit("the server did not start")
            yield openai.OpenAI(base_url=url[0], api_key="none")
        finally:
            process.terminate()


def ask(client, question, seed, tokens):
    messages = [{"role": "user", "content": question}]
    reply = client.chat.completions.create(
        model=args.model, messages=messages, seed=seed, max_tokens=tokens, logprobs=True
    )
    return reply.choices[0].message.content, tuple(token.logprob for token in reply.choices[0].logprobs.content)


def replies_among_traffic(client):
    """Each time, our request is sent together with up to seven others, of random lengths."""
    chance = random.Random(0)

    def other():
        topics = " and ".join(chance.sample(TOPICS, chance.randint(1, 6)))
        return f"Tell me about {topics}.", chance.randrange(1000), chance.randint(1, 32)

    with ThreadPoolExecutor(8) as callers:
        for _ in range(args.repeats):
            requests = [("Tell me a story about a lighthouse.", 0, 32), *(other() for _ in range(chance.randrange(8)))]
            ours, *_ = callers.map(lambda request: ask(client, *request), requests)
            yield ours


figure, panels = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
for preset in ("int8-exact", "int8"):
    with server(preset) as client:
        texts, logprobs = zip(*replies_among_traffic(client))
    print(f"{preset}: {len(set(texts))} different texts, {len(set(logprobs))} different log-probabilities")
    for axes, results, title in zip(panels, (texts, logprobs), ("Texts", "Log-probabilities")):
        sent = range(1, len(results) + 1)
        axes.step(sent, [len(set(results[:count])) for count in sent], where="post", label=preset)
        axes.set(title=title, xlabel="Times that the request was sent")
panels[0].set(ylabel="Different results so far", ylim=(0, None))
panels[0].legend()
figure.savefig(args.plot, dpi=100)
