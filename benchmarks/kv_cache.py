"""What a narrow KV cache costs in quality, beside what int8 weights do: KL divergence from fp32."""

import copy

import harness
import quality
import torch

from tpquant import invariant_, quantize_
from tpquant.cli import common

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def divergence(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the mean KL. float32 would bury a 16-bit cache's in its own rounding."""
    blocks = zip(logits.split(64), expected.split(64))
    pairs = ((ours.double().log_softmax(-1), theirs.double().log_softmax(-1)) for ours, theirs in blocks)
    return sum((theirs.exp() * (theirs - ours)).sum().item() for ours, theirs in pairs) / len(logits)


@torch.no_grad()
def costs(name: str) -> dict[str, float]:
    tokens = quality.windows(name)[:1]
    model = common.quiet_transformers().AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model(tokens).logits[0]
    found = {"int8 weights": divergence(quantize_(copy.deepcopy(model), "int8")(tokens).logits[0], expected)}
    for kv_dtype in ("float16", "bfloat16", "int8"):
        logits = invariant_(model, getattr(torch, kv_dtype))(tokens).logits[0]
        found[f"{kv_dtype} cache"] = divergence(logits, expected)
    return {row: float(f"{kl:.3g}") for row, kl in found.items()}


if __name__ == "__main__":
    harness.publish("kv_cache", kl={name.split("/")[1]: costs(name) for name in MODELS})
