"""Whole experts beside split ones, and the time to find and check a plan. Both are on two ranks of one thread."""

import copy
import functools
import time

import harness
import torch
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.launch import launcher

transformers = common.quiet_transformers()
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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
            harness.check(preset, *(own(ids).logits for own in layouts.values()), 1e-3)
            steps = {name: functools.partial(own, ids, use_cache=False) for name, own in layouts.items()}
            timers = {name: functools.partial(harness.seconds_per_call, step, calls) for name, step in steps.items()}
            work, (peer, ours) = f"{tokens} token{'s' * (tokens > 1)}", layouts
            ratios.append(harness.speedup(work, harness.interleave(timers, 11), ours, [peer], None))
    return ratios


def time_planning(layers: int, mesh: DeviceMesh) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=layers)
    start = time.perf_counter()
    tpquant.parallelize(model, mesh, "auto", example_inputs=(torch.arange(16)[None],))
    return round(time.perf_counter() - start, 1)


def main() -> None:
    common.fetch(MODEL, revision=None)
    seconds = {str(layers): launcher.launch(functools.partial(time_planning, layers), 2, 1) for layers in (4, 32)}
    harness.publish("plans", ratios=launcher.launch(compare_experts, 2, 1), planning_seconds=seconds)


if __name__ == "__main__":
    main()
