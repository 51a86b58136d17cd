"""What each preset costs in quality: KL divergence from fp32, and perplexity, with the output head quantized."""

import copy
from pathlib import Path

import harness
import text
import torch

from tpquant import quantize_
from tpquant.cli import common
from tpquant.formats.configs import PRESETS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 4, 512


def windows(model: str | Path) -> torch.Tensor:
    tokens = common.quiet_transformers().AutoTokenizer.from_pretrained(model)(text.english()[:20_000]).input_ids
    return torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)


def divergence(logits: torch.Tensor, expected_logits: torch.Tensor) -> float:
    actual, expected = logits.log_softmax(-1), expected_logits.log_softmax(-1)
    return round((expected.exp() * (expected - actual)).sum(-1).mean().item(), 5)


@torch.no_grad()
def main() -> None:
    tokens = windows(MODEL)
    floats = common.quiet_transformers().AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = floats(tokens).logits.log_softmax(-1)
    results = {}
    for preset in ["fp32", *PRESETS]:
        actual = (
            expected if preset == "fp32" else quantize_(copy.deepcopy(floats), preset)(tokens).logits.log_softmax(-1)
        )
        perplexity = (-actual[:, :-1].gather(-1, tokens[:, 1:, None]).mean()).exp().item()
        results[preset] = {"kl": divergence(actual, expected), "perplexity": round(perplexity, 2)}
    harness.publish("quality", presets=results)


if __name__ == "__main__":
    main()
