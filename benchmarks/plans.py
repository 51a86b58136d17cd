"""Whole experts beside split ones, and how the time to plan grows with depth. All are for two ranks of one thread."""

import copy
import functools
import time

import harness
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.launch import launcher
from tpquant.parallel.plan.pipeline import make_plan
from tpquant.parallel.plan.values import Request

transformers = common.quiet_transformers()
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEPTHS, MOST_GROWTH = (4, 32), 1.3
MIXTURE = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 4}
MIXTURE |= {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 1024}


@torch.no_grad()
def compare_experts(mesh: DeviceMesh) -> list[dict]:
    torch.manual_seed(0)
    floats, ratios = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**MIXTURE)).eval(), []
    for preset in ("int8", "int8-exact"):
        model = tpquant.quantize_(copy.deepcopy(floats), preset)
        layouts = {
            "split experts": tpquant.parallelize(copy.deepcopy(model), mesh),
            f"{preset}, whole experts": tpquant.parallelize(model, mesh, expert_parallel=True),
        }
        for tokens, calls in [(1, 8), (16, 3), (256, 1)]:
            ids = torch.randint(1024, (1, tokens))
            harness.check(preset, *(model(ids).logits for model in layouts.values()), 1e-3)
            steps = {name: functools.partial(model, ids, use_cache=False) for name, model in layouts.items()}
            timers = {name: functools.partial(harness.seconds_per_call, step, calls) for name, step in steps.items()}
            work, (peer, ours) = f"{tokens} token{'s' * (tokens > 1)}", layouts
            ratios.append(harness.speedup(work, harness.interleave(timers, 11), ours, [peer], None))
    return ratios


class Block(nn.Module):
    """A layer of GPT-2 medium, as a user would write it."""

    def __init__(self, width: int = 1024, heads: int = 16) -> None:
        super().__init__()
        self.num_heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(50304, 1024), nn.Linear(1024, 50304)
        self.layers = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def smollm(layers: int) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers)
    return transformers.AutoModelForCausalLM.from_config(config)


def compare_depths() -> list[dict]:
    """Returns how many times longer planning takes for 32 layers than for 4. Planning reads no weights."""
    torch.set_num_threads(1)
    rows = []
    cases = [("SmolLM2-360M", smollm, None), ("SmolLM2-360M", smollm, "auto"), ("an `nn.ModuleList`", GPT, "auto")]
    for name, make, spec in cases:
        with torch.device("meta"):
            steps = {str(layers): functools.partial(make_plan, Request(make(layers), spec, 2)) for layers in DEPTHS}
        assert [len(step().cuts) for step in steps.values()] == [2 * layers for layers in DEPTHS]
        timers = {layers: functools.partial(harness.seconds_per_call, step, 1) for layers, step in steps.items()}
        samples = harness.interleave(timers, 11)
        growth = harness.spread([deep / shallow for shallow, deep in zip(*samples.values())])
        seconds = harness.medians(samples, 1)
        rows.append({"model": name, "plan": spec or "its own", "seconds": seconds, **growth, "target": MOST_GROWTH})
    return rows


def time_parallelize(layers: int, mesh: DeviceMesh) -> float:
    """Returns the seconds to plan, to check the plan on real weights, and to split them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=layers)
    start = time.perf_counter()
    tpquant.parallelize(model, mesh, "auto", example_inputs=(torch.arange(16)[None],))
    return round(time.perf_counter() - start, 1)


def main() -> None:
    common.fetch(MODEL, revision=None)
    seconds = {str(layers): launcher.launch(functools.partial(time_parallelize, layers), 2, 1) for layers in DEPTHS}
    ratios = launcher.launch(compare_experts, 2, 1)
    harness.publish("plans", ratios=ratios, planning_seconds=seconds, planning_growth=compare_depths())


if __name__ == "__main__":
    main()
