"""What each preset costs in quality: KL divergence from fp32, and perplexity."""

import copy
import importlib.util
from pathlib import Path

import harness
import text
import torch
from torch import nn

from tpquant import Int4Config, QuantizedTensor, quantize_
from tpquant.cli import common
from tpquant.formats.configs import PRESETS
from tpquant.tensor.queries import stored_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, LENGTH = 4, 512
CALIBRATION_START = 60_000  # characters into the text, far past what is scored
Q4_0 = "llama.cpp's Q4_0"
WITH_A_FLOAT_HEAD = {  # the config, and whether it is calibrated
    "int4": ("int4", False),
    "int4, calibrated": ("int4", True),
    "int4-exact": ("int4-exact", False),
    "int4-exact, calibrated": ("int4-exact", True),
    "Int4Config(64), calibrated": (Int4Config(64), True),
    "mxfp4": ("mxfp4", False),
    "nvfp4": ("nvfp4", False),
}


def windows(model: str | Path, start: int = 0) -> torch.Tensor:
    prose = text.english()[start : start + 20_000]
    tokens = common.quiet_transformers().AutoTokenizer.from_pretrained(model)(prose).input_ids
    return torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)


def divergence(logits: torch.Tensor, expected_logits: torch.Tensor) -> float:
    actual, expected = logits.log_softmax(-1), expected_logits.log_softmax(-1)
    return round((expected.exp() * (expected - actual)).sum(-1).mean().item(), 5)


def as_q4_0(model: nn.Module) -> nn.Module:
    """Rounded by llama.cpp's own library, and left in floats."""
    import gguf

    kind = gguf.GGMLQuantizationType.Q4_0
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and is_in_the_body(layer, name):
            layer.weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(layer.weight.numpy(), kind), kind)))
    return model


def is_in_the_body(module: nn.Module, name: str) -> bool:
    return ".layers." in name


def bits_per_weight(model: nn.Module) -> float:
    weights = [weight for weight in model.parameters() if isinstance(weight, QuantizedTensor)]
    return round(8 * sum(map(stored_bytes, weights)) / sum(weight.numel() for weight in weights), 2)


@torch.no_grad()
def main() -> None:
    tokens, other_text = windows(MODEL), list(windows(MODEL, CALIBRATION_START).split(1))
    floats = common.quiet_transformers().AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    floats.requires_grad_(False)
    expected = floats(tokens).logits.log_softmax(-1)

    def scores(model: nn.Module, bits: float | None = None) -> dict[str, float]:
        actual = model(tokens).logits.log_softmax(-1)
        perplexity = (-actual[:, :-1].gather(-1, tokens[:, 1:, None]).mean()).exp().item()
        return {
            "bits": bits or bits_per_weight(model),
            "kl": divergence(actual, expected),
            "perplexity": round(perplexity, 2),
        }

    presets = {"fp32": scores(floats, 32)}
    presets |= {preset: scores(quantize_(copy.deepcopy(floats), preset)) for preset in PRESETS}
    for preset in ("int4", "int4-exact"):
        presets[f"{preset}, calibrated"] = scores(quantize_(copy.deepcopy(floats), preset, calibration=other_text))
    four_bits = {Q4_0: scores(as_q4_0(copy.deepcopy(floats)), 4.5)} if importlib.util.find_spec("gguf") else {}
    for name, (config, is_calibrated) in WITH_A_FLOAT_HEAD.items():
        model = quantize_(
            copy.deepcopy(floats), config, is_in_the_body, calibration=other_text if is_calibrated else None
        )
        four_bits[name] = scores(model)
    for row in four_bits.values() if Q4_0 in four_bits else ():
        row["kl_over_q4_0"] = round(row["kl"] / four_bits[Q4_0]["kl"], 2)
    harness.publish("quality", presets=presets, four_bits=four_bits)


if __name__ == "__main__":
    main()
