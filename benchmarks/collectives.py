"""All-reduce beside gloo, and the cost of calling a tiny sharded layer beside torch's own style."""

import copy
import functools
from collections.abc import Callable

import harness
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from tpquant import colwise_shard, comm, quantize_
from tpquant.launch import launcher


def timer(function: Callable[[], object], calls: int) -> Callable[[], float]:
    def measure() -> float:
        dist.barrier()
        function()  # the ranks leave a barrier at different times
        return harness.seconds_per_call(function, calls)

    return measure


def measure(mesh: DeviceMesh) -> dict[str, harness.Samples]:
    results = {}
    for label, size, calls in [("16 KiB", 16 << 10, 200), ("4 MiB", 4 << 20, 20)]:
        x = torch.full((size // 4,), mesh.get_local_rank() + 1.0)
        theirs = x.clone()
        dist.all_reduce(theirs)
        harness.check("all_reduce", comm.all_reduce(x, mesh), theirs, 0)
        contenders = {
            "tpquant": timer(functools.partial(comm.all_reduce, x, mesh), calls),
            "gloo": timer(functools.partial(dist.all_reduce, torch.zeros_like(x)), calls),
        }
        results[f"All-reduce, {label}"] = harness.interleave(contenders, 15)
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64), torch.randn(1, 64)
    ours = colwise_shard(quantize_(copy.deepcopy(layer)), mesh)
    stock = parallelize_module(layer, mesh, ColwiseParallel())
    harness.check("colwise_shard", ours(x), stock(x), 0.02)
    contenders = {"tpquant": timer(lambda: ours(x), 500), "ColwiseParallel": timer(lambda: stock(x), 200)}
    results["Eager sharded 64x64 layer"] = harness.interleave(contenders, 15)
    return results


if __name__ == "__main__":
    results = launcher.launch(measure, 2, 1)
    harness.publish(
        "collectives",
        microseconds={
            f"{work}, {name}": harness.spread([t * 1e6 for t in times])
            for work, samples in results.items()
            for name, times in samples.items()
        },
        ratios=[
            harness.speedup(work, samples, "tpquant", list(samples)[1:], target)
            for (work, samples), target in zip(results.items(), (20, 3, 10))
        ],
    )
