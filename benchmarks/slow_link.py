"""The compressed all-reduce between two hosts on a slow link: bytes on the wire, prefill time and quality."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import harness
import namespaces
import quality
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant.cli import common
from tpquant.launch import launcher, torchrun

RATE, PROMPT = "100mbit", 256


def wire_bytes(function: Callable[[], object]) -> int:
    dist.barrier()
    before = namespaces.bytes_sent()
    function()
    dist.barrier()
    return namespaces.bytes_sent() - before


def traffic(mesh: DeviceMesh) -> dict[str, int]:
    x = torch.randn(1 << 20, dtype=torch.bfloat16)
    tpquant.comm.all_reduce(x[:1], mesh)  # connects
    return {
        name: wire_bytes(functools.partial(tpquant.comm.all_reduce, x, mesh, compress=compress))
        for name, compress in [("bfloat16", False), ("compressed", True)]
    }


def prefill(folder: Path, mesh: DeviceMesh) -> dict:
    tokens = quality.windows(folder)[:1, :PROMPT]
    models = {
        "int8, compressed": tpquant.load(folder, mesh, "int8", torch.float32, compress=True),
        "int8": tpquant.load(folder, mesh, "int8", torch.float32),
        "int8-exact": tpquant.load(folder, mesh, "int8-exact", torch.float32),
    }
    runs = {name: functools.partial(model, tokens, logits_to_keep=1) for name, model in models.items()}
    sent = {name: wire_bytes(run) for name, run in runs.items()}
    seconds = harness.interleave(
        {name: functools.partial(harness.seconds_per_call, run, 1) for name, run in runs.items()}, 3
    )
    return {name: {"seconds": harness.spread(seconds[name]), "megabytes": round(sent[name] / 1e6, 1)} for name in runs}


def divergences(folder: Path, mesh: DeviceMesh) -> dict[str, float]:
    tokens = quality.windows(folder)
    expected = tpquant.load(folder, dtype=torch.float32)(tokens).logits
    return {
        name: quality.divergence(
            tpquant.load(folder, mesh, "int8", torch.float32, compress=compress)(tokens).logits, expected
        )
        for name, compress in [("int8", False), ("int8, compressed", True)]
    }


def main() -> None:
    folder = common.fetch(quality.MODEL, revision=None).folder
    with namespaces.two_hosts() as hosts:

        def on_hosts(ranks: tuple[int, int], *job: object) -> dict:
            first, second = hosts.torchrun(ranks, __file__, *job, timeout=900)
            if first.returncode or second.returncode:
                raise RuntimeError(first.stderr + second.stderr)
            return json.loads(first.stdout)

        # With one rank on the first host, the cable carries all that it sends.
        sent = {sum(ranks): on_hosts(ranks, "traffic") for ranks in [(1, 1), (1, 3)]}
        hosts.limit(RATE)
        times = on_hosts((1, 1), "prefill", folder)
    kl = {ranks: launcher.launch(functools.partial(divergences, folder), ranks) for ranks in (2, 3)}
    harness.publish("slow_link", all_reduce_bytes=sent, prefill=times, kl=kl)


if __name__ == "__main__":
    common.quiet_transformers()
    if torchrun.world_size():
        work = traffic if sys.argv[1] == "traffic" else functools.partial(prefill, Path(sys.argv[2]))
        if result := launcher.run(work, None, 1):
            print(json.dumps(result))
    elif namespaces.available():
        main()
    else:
        print("skipped: network namespaces need Linux, iproute2 and root")
