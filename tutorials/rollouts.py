"""Teaches SmolLM2-135M to avoid the letter e, with TRL's GRPO and a trainer that agrees exactly with its sampler.

The same sampler then feeds TRL's ordinary bfloat16 trainer. A plot shows each one's reward, and how far its
log-probabilities are from the sampler's.

python tutorials/rollouts.py rollouts.png
"""

import argparse
import re
import tempfile

import datasets
import matplotlib.pyplot as plt
import peft
import torch
import trl

import tpquant

QUANT, NEW_TOKENS, GAP = "int8-exact", 4, "sampling/sampling_logp_difference/max"
OPENINGS = ["The sea", "My cat", "In winter", "Every city", "Last night", "She said", "We need", "The teacher"]
DATA = datasets.Dataset.from_dict({"prompt": OPENINGS})


def without_e(completions: list[str], **others: object) -> list[float]:
    """The reward: how many different words have no "e", for each token that the model may write."""
    words = [set(re.findall("[a-z]+", text.lower())) for text in completions]
    return [sum("e" not in word for word in each) / NEW_TOKENS for each in words]


def lora() -> peft.LoraConfig:
    return peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")


def train(is_exact: bool, model: str, steps: int, seed: int) -> list[dict]:
    """Returns the log of each step."""
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(
            folder,
            max_steps=steps,
            seed=seed,
            learning_rate=1e-3,
            per_device_train_batch_size=32,
            max_completion_length=NEW_TOKENS,
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        )
        if is_exact:
            trainer = tpquant.trl.GRPOTrainer(model, without_e, args, DATA, peft_config=lora(), quant=QUANT)
        else:
            trainer = OrdinaryTrainer(model, args)
        trainer.train()
    return [entry for entry in trainer.state.log_history if GAP in entry]


class OrdinaryTrainer(trl.GRPOTrainer):
    """For comparison only: TRL's trainer, in bfloat16 on the float weights, with the same sampler."""

    def __init__(self, model: str, args: trl.GRPOConfig) -> None:
        self.sampler = peft.get_peft_model(tpquant.load(model, config=QUANT, dtype=torch.float32), lora())
        self.generator = tpquant.Generator(self.sampler.to(args.device))
        super().__init__(model, without_e, args, DATA, peft_config=lora(), rollout_func=self.rollouts)

    def rollouts(self, prompts: list[str], trainer: trl.GRPOTrainer) -> dict[str, list]:
        tpquant.update_weights_(self.sampler, peft.get_peft_model_state_dict(self.model))
        prompt_ids = self.processing_class(prompts)["input_ids"]
        ids, logprobs, _ = zip(*self.generator.generate(prompt_ids, NEW_TOKENS, temperature=1.0))
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": [x.tolist() for x in logprobs]}

    def _get_per_token_logps_and_entropies(self, *args: object, **kwargs: object) -> tuple:
        self.scores = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return self.scores

    def _compute_loss(self, model: torch.nn.Module, inputs: dict) -> torch.Tensor:
        loss = super()._compute_loss(model, inputs)
        gaps = (self.scores[0] - inputs["sampling_per_token_logps"]) * inputs["completion_mask"]
        self._metrics["train"][GAP].append(gaps.abs().max().item())
        return loss


def plot(logs: dict[str, list[list[dict]]], file: str) -> None:
    """Draws each seed as a thin line, and their mean as a thick one."""
    figure, both = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for axes, key, title in zip(both, ["reward", GAP], ["Mean reward", "Largest gap to the sampler"]):
        for (name, runs), color in zip(logs.items(), ["C0", "C1"]):
            values = torch.tensor([[entry[key] for entry in run] for run in runs])
            axes.plot(values.T, color=color, linewidth=0.7, alpha=0.4)
            axes.plot(values.mean(0), color=color, linewidth=2, label=name)
            print(f"{name}, {key}: from {values.min():.3g} to {values.max():.3g}")
        axes.set(xlabel="step", title=title)
    both[0].legend(title="Trainer")
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", help="where to save the plot")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logs = {
        name: [train(is_exact, options.model, options.steps, seed) for seed in range(options.seeds)]
        for name, is_exact in [("tpquant", True), ("ordinary bfloat16", False)]
    }
    plot(logs, options.plot)
