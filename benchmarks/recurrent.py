"""A hybrid of Qwen3.5-0.8B's shapes, with random weights in `int8-exact`: a Generator against transformers' `generate`.

Both run the same quantized model greedily, on one rank of two threads: a prompt of 128 tokens, then 16 decode steps.
It also times the gated delta rule of one such layer in training, against transformers' chunked function.
"""

import argparse
import time
from functools import partial
from types import SimpleNamespace

import harness
import torch

import tpquant
from tpquant.cli import common
from tpquant.engine.agreement import Call
from tpquant.invariant import recurrence

PROMPT, STEPS, TRAINED_TOKENS = 128, 16, 512
OURS, PEER = "tpquant", "transformers"
SIZES = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
transformers = common.quiet_transformers()
Run = tuple[float, float, list[int]]  # the seconds for a token of the prompt and for a step, and the new tokens


def random_model() -> torch.nn.Module:
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SIZES))
    return tpquant.quantize_(model.eval(), "int8-exact")


def timed(times: list[float], start: float, tokens: list[int]) -> Run:
    return (times[-STEPS - 1] - start) / PROMPT, (times[-1] - times[-STEPS - 1]) / STEPS, tokens


def run_generator(generator: tpquant.Generator, prompt: list[int]) -> Run:
    times, start = [], time.perf_counter()
    call = Call([prompt], STEPS + 1, 0.0, 0, 1.0, None, [])
    (request,) = generator._complete(call, lambda requests: times.append(time.perf_counter()))
    return timed(times, start, request.new_tokens)


def run_transformers(model: torch.nn.Module, prompt: list[int]) -> Run:
    times, start = [], time.perf_counter()
    clock = SimpleNamespace(put=lambda tokens: times.append(time.perf_counter()), end=lambda: None)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=STEPS + 1, do_sample=False, streamer=clock)
    return timed(times, start, ids[0, PROMPT:].tolist())


@torch.no_grad()
def generation(rounds: int) -> tuple[harness.Samples, harness.Samples]:
    model, prompt = random_model(), torch.randint(SIZES["vocab_size"], (PROMPT,)).tolist()
    generator = tpquant.Generator(model, max_batch=1, cache_tokens=2 * PROMPT)
    contenders = {OURS: partial(run_generator, generator, prompt), PEER: partial(run_transformers, model, prompt)}
    # Under transformers' forward, our tokens must be all but as likely as the best ones.
    tokens = contenders[OURS]()[2]
    logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).mean() < 0.01, "the Generator's tokens are wrong"
    samples = harness.interleave(contenders, rounds)
    prefill, decode = ({name: [run[part] for run in runs] for name, runs in samples.items()} for part in (0, 1))
    return prefill, decode


def training(rounds: int) -> harness.Samples:
    chunked = transformers.models.qwen3_5.modeling_qwen3_5.torch_chunk_gated_delta_rule
    shape = 1, TRAINED_TOKENS, 16, 128
    leaves = [*(torch.randn(shape) for _ in range(3)), -torch.rand(shape[:3]), torch.rand(shape[:3])]
    query, key, value, log_decay, beta = (x.requires_grad_() for x in leaves)
    operands = query, key, value, log_decay[..., None, None], beta, torch.zeros(1, 16, 128, 128)
    forwards = {
        OURS: lambda: recurrence.recur(*operands, None, 128**-0.5, True)[0],
        PEER: lambda: chunked(*leaves, use_qk_l2norm_in_kernel=True)[0],
    }
    steps = {name: lambda run=run: torch.autograd.grad(run(), leaves, value) for name, run in forwards.items()}
    for found, expected in zip(steps[OURS](), steps[PEER]()):
        harness.check("a gradient", found, expected, 1e-3)
    return harness.interleave(
        {name: partial(harness.seconds_per_call, step, 1) for name, step in steps.items()}, rounds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    torch.set_num_threads(2)
    trained, (prefill, decode) = training(rounds), generation(rounds)
    harness.publish(
        "recurrent",
        prefill_tokens_per_s={name: harness.spread([1 / t for t in times]) for name, times in prefill.items()},
        decode_tokens_per_s={name: harness.spread([1 / t for t in times]) for name, times in decode.items()},
        ratios=[
            harness.speedup("Decode", decode, OURS, [PEER], 2),
            harness.speedup("Prefill", prefill, OURS, [PEER], None),
            harness.speedup("Forward and backward of the gated delta rule", trained, OURS, [PEER], None),
        ],
    )


if __name__ == "__main__":
    main()
