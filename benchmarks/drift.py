"""How far the log-probabilities of one text move when only the way of computing them changes."""

from collections.abc import Callable

import harness
import text
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import tpquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, BATCH = 64, 4
RANKS = 3  # transformers needs a number that divides the 9 heads and the 3 KV heads


def stock(mesh: DeviceMesh) -> nn.Module:
    sharding = {"distributed_config": transformers.DistributedConfig(tp_size=RANKS)} if mesh.size() > 1 else {}
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **sharding)


def ours(mesh: DeviceMesh) -> nn.Module:
    return tpquant.invariant_(tpquant.load(MODEL, mesh, "int8-exact", torch.bfloat16))


def alone(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens[None, :LENGTH]).logits[0]


def in_a_padded_batch(model: nn.Module, tokens: Tensor) -> Tensor:
    """The other rows are longer, so the text is padded on the left."""
    padding = LENGTH // 3
    batch = tokens[: BATCH * (LENGTH + padding)].view(BATCH, -1).clone()
    batch[0] = batch[0].roll(padding)
    mask = torch.ones_like(batch)
    mask[0, :padding] = 0
    return model(batch, attention_mask=mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0)).logits[0, padding:]


def token_by_token(model: nn.Module, tokens: Tensor) -> Tensor:
    rows, cache = [], None
    for token in tokens[:LENGTH]:
        out = model(token.view(1, 1), cache=cache, use_cache=True)
        rows.append(out.logits[0, 0])
        cache = out.cache
    return torch.stack(rows)


@torch.no_grad()
def logprobs(mesh: DeviceMesh, tokens: Tensor, ways: list[Callable]) -> dict[str, list[Tensor]]:
    results = {}
    for name, build in {"transformers, bfloat16": stock, "tpquant, int8-exact": ours}.items():
        model = build(mesh)
        results[name] = [
            way(model, tokens).double().log_softmax(-1)[range(LENGTH), tokens[1:][:LENGTH]] for way in ways
        ]
    return results


def main() -> None:
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text.english()[:4000]).input_ids)
    (on_one,) = tpquant.spawn(logprobs, 1, tokens, [alone, in_a_padded_batch, token_by_token])
    on_several, *_ = tpquant.spawn(logprobs, RANKS, tokens, [alone])
    ways = ["In a padded batch", "Token by token, as a sampler", f"On {RANKS} ranks"]
    changes = {
        name: {way: float(f"{(other - first).abs().max():.3g}") for way, other in zip(ways, others + on_several[name])}
        for name, (first, *others) in on_one.items()
    }
    harness.publish("drift", largest_change=changes)


if __name__ == "__main__":
    main()
