"""Reinforcement learning with a quantized sampler and a trainer that agrees with it to the last bit.

The model learns to answer in exactly five words. The same loop then runs with an ordinary bfloat16 trainer, and a plot
shows the reward of each, and how far each trainer's log-probabilities are from its sampler's.

python tutorials/rollouts.py rollouts.png
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import tpquant

QUESTIONS = ["Describe the sea.", "Describe a cat.", "Describe winter.", "Describe a city."]
WORDS, NEW_TOKENS = 5, 12

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("plot", help="where to save the plot")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--samples", type=int, default=8, help="answers to each question in a step")
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)


def encode(question: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def reward(token_ids: list[int]) -> float:
    words = tokenizer.decode(token_ids, skip_special_tokens=True).split()
    return 1 / (1 + abs(len(words) - WORDS))


def score(trainer: torch.nn.Module, prompts: list[list[int]], rollouts: list) -> list[torch.Tensor]:
    """The trainer's log-probability of each sampled token, from one padded batch."""
    rows = [torch.tensor(prompt + rollout.token_ids) for prompt, rollout in zip(prompts, rollouts)]
    ids, mask = (pad_sequence(x, batch_first=True, padding_side="left") for x in (rows, [*map(torch.ones_like, rows)]))
    longest = max(len(rollout.token_ids) for rollout in rollouts)
    logits = trainer(ids, attention_mask=mask, logits_to_keep=longest + 1, use_cache=False).logits[:, :-1]
    scores = tpquant.logprobs(logits, ids[:, -longest:])
    return [row[-len(rollout.token_ids) :] for row, rollout in zip(scores, rollouts)]


def train(is_exact: bool) -> tuple[list[float], list[float]]:
    # Pass a mesh here, or to tpquant.parallelize for the trainer, and the two still agree.
    sampler = tpquant.load(options.model, config="int8-exact", dtype=torch.bfloat16)
    generator = tpquant.Generator(sampler)
    trainer = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    if is_exact:
        tpquant.invariant_(tpquant.quantize_for_training_(trainer, "int8-exact"))
    # A step is too small for bfloat16 to hold, so the optimizer keeps float32 weights.
    masters = [weight.detach().float() for weight in trainer.parameters()]
    optimizer = torch.optim.Adam(masters, lr=2e-5)
    prompts = [encode(question) for question in QUESTIONS for _ in range(options.samples)]
    rewards, gaps = [], []

    for step in range(options.steps):
        seeds = range(step * len(prompts), (step + 1) * len(prompts))
        rollouts = generator.generate(prompts, NEW_TOKENS, temperature=1.0, seeds=seeds)
        earned = torch.tensor([reward(rollout.token_ids) for rollout in rollouts]).view(len(QUESTIONS), -1)
        advantages = (earned - earned.mean(-1, keepdim=True)).flatten()

        scores = score(trainer, prompts, rollouts)
        loss = -sum(advantage * score.sum() for advantage, score in zip(advantages, scores)) / len(prompts)
        for master, gradient in zip(masters, torch.autograd.grad(loss, list(trainer.parameters()))):
            master.grad = gradient.float()
        optimizer.step()
        for weight, master in zip(trainer.parameters(), masters):
            weight.detach().copy_(master)
        tpquant.update_weights_(sampler, trainer.state_dict())

        rewards.append(earned.mean().item())
        gaps.append(max((score - rollout.logprobs).abs().max().item() for score, rollout in zip(scores, rollouts)))
        print(f"step {step}: reward {rewards[-1]:.3f}, largest gap {gaps[-1]:.3g}", flush=True)
    return rewards, gaps


figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for name, is_exact in [("straight-through, invariant", True), ("ordinary bfloat16", False)]:
    print(f"Trainer: {name}")
    for axes, values in zip((left, right), train(is_exact)):
        axes.plot(values, marker=".", label=name)
left.set(xlabel="step", title="Mean reward")
right.set(xlabel="step", title="Largest gap in log-probability to the sampler")
left.legend(title="Trainer")
figure.savefig(options.plot, dpi=100)
