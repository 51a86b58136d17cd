"""The tutorial's transformer: loss curves for each recipe, and step time beside torchao's emulation."""

import functools
import itertools
import runpy
import statistics
import tempfile
import warnings
from pathlib import Path

import harness
import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as stock
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import config as mx
from torchao.quantization.quantize_.common import KernelPreference

import tpquant
from tpquant.comm.transport import recording
from tpquant.launch import launcher

TUTORIAL = runpy.run_path(str(Path(__file__).parent.parent / "tutorials/training.py"))
RECIPES = ["tensorwise", "rowwise", "mxfp8"]
STEPS, RESUME_AT, LAST = 300, 150, 30
ENTRIES = [f"blocks.*.body.{name}" for name in ("q", "k", "v", "w1", "w2")]
STOCK_PLANS = {
    "TP": {**dict.fromkeys(ENTRIES, stock.ColwiseParallel()), "blocks.*.body.out": stock.RowwiseParallel()},
    "SP": {
        **dict.fromkeys(ENTRIES, stock.ColwiseParallel()),
        **dict.fromkeys(
            ["tokens", "positions"], stock.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        ),
        **dict.fromkeys(["blocks.*.norm", "norm"], stock.SequenceParallel()),
        "blocks.*.body": stock.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "blocks.*.body.out": stock.RowwiseParallel(output_layouts=Shard(1)),
        "head": stock.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    },
}


class TorchaoMX(nn.Linear):
    """torchao's MXFP8Linear, with the casts that run without a GPU."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        casts = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
        options = 32, KernelPreference.EMULATED, *casts, mx.ScaleCalculationMode.RCEIL, False
        return mx_mm.apply(x, self.weight, *[torch.float8_e4m3fn] * 3, *options)


def torchao_model(recipe: str, mesh: DeviceMesh, plan: str | None) -> nn.Module:
    torch.manual_seed(0)
    model = TUTORIAL["Transformer"]()
    if recipe == "mxfp8":
        for layer in model.blocks.modules():
            layer.__class__ = TorchaoMX if isinstance(layer, nn.Linear) else type(layer)
    else:
        config = Float8LinearConfig(**vars(Float8LinearConfig.from_recipe_name(recipe)) | {"emulate": True})
        convert_to_float8_training(model.blocks, config=config)
    return stock.parallelize_module(model, mesh, STOCK_PLANS[plan]) if plan else model


@torch.enable_grad()
def step_times(recipe: str, mesh: DeviceMesh) -> harness.Samples:
    models = {"tpquant": TUTORIAL["build"](recipe, mesh)}
    for plan in STOCK_PLANS if mesh.size() > 1 else [None]:
        models[f"torchao, stock {plan}" if plan else "torchao"] = torchao_model(recipe, mesh, plan)
    steps = {
        name: functools.partial(TUTORIAL["train_step"], model, torch.optim.AdamW(model.parameters(), lr=2e-3), 0)
        for name, model in models.items()
    }
    losses = {name: torch.tensor([step() for _ in range(3)]) for name, step in steps.items()}
    for name, loss in losses.items():
        harness.check(name, loss, losses["tpquant"], 0.005)

    def timed(step: functools.partial) -> float:
        dist.barrier()
        return harness.seconds_per_call(step, 3)

    return harness.interleave({name: functools.partial(timed, step) for name, step in steps.items()}, 9)


@torch.enable_grad()
def curve(recipe: str, steps: int, checkpoint: Path | None, mesh: DeviceMesh) -> list[float]:
    return [loss for _, loss in TUTORIAL["train"](recipe, mesh, steps, checkpoint)]


def gathered_bytes(mesh: DeviceMesh) -> dict[str, int]:
    """What a rank sends to give one block its bfloat16 input, with the scale and the lengths."""
    sizes = {}
    for recipe in ("none", *RECIPES):
        block = TUTORIAL["build"](recipe, mesh).bfloat16().blocks[1].body
        for layer in block.children():
            layer.forward = lambda x: torch.zeros(1)  # leaves the gather alone
        tokens = torch.randn(TUTORIAL["BATCH"], TUTORIAL["CONTEXT"], TUTORIAL["WIDTH"], dtype=torch.bfloat16)
        with recording() as sent:
            block(tpquant.shard(tokens, mesh, [Shard(1)]).to_local())
        sizes[recipe] = sum(transfer.numel * transfer.dtype.itemsize for transfer in sent)
    return sizes


def plot(curves: dict[tuple[str, int], list[float]]) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for index, ((recipe, ranks), losses) in enumerate(curves.items()):
        look = {"color": f"C{index // 2}", "linestyle": "-" if ranks == 1 else "--", "linewidth": 1}
        left.plot(losses, label=f"{recipe.replace('none', 'fp32')}, {ranks} rank{'s' * (ranks > 1)}", **look)
        ratios = torch.tensor(losses) / torch.tensor(curves["none", 1])
        right.plot(range(LAST - 1, STEPS), 100 * (ratios.unfold(0, LAST, 1).mean(1) - 1), **look)
    left.set(xlabel="step", ylabel="loss, nats per byte")
    right.set(xlabel="step", ylabel=f"% above fp32, mean of {LAST} steps", ylim=(-2, 2))
    left.legend()
    figure.savefig(harness.RESULTS.with_name("training.png"), dpi=100)


def main() -> None:
    warnings.filterwarnings("ignore", "Parallelize plan key")  # one plan names the layers of both kinds of block
    ratios = []
    for recipe, ranks in itertools.product(RECIPES, (1, 2)):
        samples = launcher.launch(functools.partial(step_times, recipe), ranks, 1)
        row = harness.speedup(f"Step, {ranks} rank{'s' * (ranks > 1)}", samples, "tpquant", list(samples)[1:], 1.0)
        ratios.append(row | {"ours": recipe, "milliseconds": round(1e3 * statistics.median(samples["tpquant"]))})
    curves = {
        (recipe, ranks): launcher.launch(functools.partial(curve, recipe, STEPS, None), ranks, 1)
        for recipe, ranks in itertools.product(["none", *RECIPES], (1, 2))
    }
    with tempfile.TemporaryDirectory() as folder:
        parts = [functools.partial(curve, "tensorwise", stop, Path(folder, "run")) for stop in (RESUME_AT, STEPS)]
        if [loss for part in parts for loss in launcher.launch(part, 2, 1)] != curves["tensorwise", 2]:
            raise AssertionError("the resumed run left the curve")
    final = {key: statistics.mean(losses[-LAST:]) for key, losses in curves.items()}
    harness.publish(
        "training",
        ratios=ratios,
        final_loss={
            recipe.replace("none", "fp32"): [
                f"{final[recipe, ranks]:.4f} ({final[recipe, ranks] / final['none', 1] - 1:+.2%})" for ranks in (1, 2)
            ]
            for recipe in ["none", *RECIPES]
        },
        gathered_bytes=launcher.launch(gathered_bytes, 2, 1),
    )
    plot(curves)


if __name__ == "__main__":
    main()
