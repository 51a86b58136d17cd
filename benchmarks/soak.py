"""Long runs: mixed collectives on more ranks than cores, and decoding with memory that stays flat."""

import ctypes
import functools
import os
import random
import time
from pathlib import Path

import harness
import psutil
import quality
import torch
from torch.distributed.device_mesh import DeviceMesh

import tpquant
from tpquant import comm
from tpquant.cli import common
from tpquant.comm.collectives import chunk_sizes
from tpquant.comm.group import exchange, group_of
from tpquant.launch import launcher

COLLECTIVES, TOKENS, WARM_UP = 100_000, 5_000, 500
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64]


def collectives(mesh: DeviceMesh) -> dict:
    """Every result is checked. Values are small integers, whose sums are exact, and differ from call to call."""
    rank, size = mesh.get_local_rank(), mesh.size()
    shared, private = random.Random(0), random.Random(rank)
    pool = torch.randint(-30, 30, (size, 1 << 18), generator=torch.Generator().manual_seed(0))
    start = time.perf_counter()
    for call in range(COLLECTIVES):
        # Mostly small; sometimes empty, and sometimes several rounds of the shared segment.
        length = shared.randrange(1 << 17 if shared.random() < 0.01 else 300)
        parts = pool.narrow(1, shared.randrange(1 << 17), length).to(shared.choice(DTYPES))
        kind, sizes = shared.choice(["sum", "max", "gather", "scatter"]), chunk_sizes(length, size)
        if private.random() < 0.001:
            time.sleep(private.random() / 50)  # long enough for the others to go to sleep
        if kind == "gather":
            actual, expected = comm.all_gather(parts[0].split(sizes)[rank], mesh), parts[0]
        elif kind == "scatter":
            actual, expected = comm.reduce_scatter(parts[rank], mesh), sum(parts).split(sizes)[rank]
        else:
            actual, expected = comm.all_reduce(parts[rank], mesh, kind), sum(parts) if kind == "sum" else parts.amax(0)
        if not torch.equal(actual, expected):
            raise AssertionError(f"call {call}, a {kind} of {length} {parts.dtype}, gave a wrong value")
    return {"calls": COLLECTIVES, "ranks": size, "seconds": round(time.perf_counter() - start)}


def bytes_in_use() -> int:
    """Resident memory, once glibc has given back what is free. How much of that it keeps differs from run to run."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def decoding(folder: Path, mesh: DeviceMesh) -> dict:
    """Calls of the same size, so that the cache has no reason to grow."""
    generator, resident = tpquant.Generator(tpquant.load(folder, mesh, "int8-exact", torch.float32)), []
    generate = functools.partial(generator.generate, [[1]], WARM_UP, temperature=1.0, stop_token_ids=[])
    generate(seeds=[0])
    before = bytes_in_use()
    for call in range(1, TOKENS // WARM_UP):
        generate(seeds=[call])
        resident.append(psutil.Process().memory_info().rss)
    growth, peak = (max(exchange(after - before, group_of(mesh))) for after in (bytes_in_use(), max(resident)))
    if growth > 0.01 * before:
        raise AssertionError(f"memory grew by {growth:,} bytes")
    return {
        "tokens": TOKENS,
        "resident_mb": round(before / 1e6),
        "growth_mb": round(growth / 1e6, 1),
        "growth_with_free_mb": round(peak / 1e6, 1),
    }


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["TPQUANT_TIMEOUT"] = "120"  # a hang becomes an error
    harness.publish(
        "soak",
        collectives=launcher.launch(collectives, 4, 1),
        decoding=launcher.launch(functools.partial(decoding, common.fetch(quality.MODEL, revision=None).folder), 2, 1),
    )
