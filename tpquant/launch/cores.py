"""Shares a host's cores among its ranks."""

import itertools
import os
from collections import defaultdict
from pathlib import Path

import torch

from tpquant.parallel.splitter import balanced

SYSFS = Path("/sys/devices/system/cpu")
Core = list[int]  # the logical CPUs of one physical core


def claim(rank: int, ranks: int, threads: int | None) -> None:
    """Pins this process to its share, and gives it a thread for each core there unless told otherwise.

    Linux takes memory from the node that first touches it, so a pinned rank's weights end up beside it.
    """
    if not hasattr(os, "sched_setaffinity"):
        torch.set_num_threads(threads or max(1, (os.cpu_count() or 1) // ranks))
        return
    own = shares(cores_by_node(os.sched_getaffinity(0)), ranks)[rank]
    if own and len(own) >= (threads or 1):
        os.sched_setaffinity(0, itertools.chain(*own))
    torch.set_num_threads(threads or max(1, len(own)))


def cores_by_node(cpus: set[int], sysfs: Path = SYSFS) -> list[list[Core]]:
    nodes: dict[str, dict[str, Core]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(cpus):
        folder = sysfs / f"cpu{cpu}"
        siblings = folder / "topology/thread_siblings_list"
        node = next((path.name for path in folder.glob("node*")), "")
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def shares(nodes: list[list[Core]], ranks: int) -> list[list[Core]]:
    """Each rank's cores, from one NUMA node if there are enough ranks. Empty if ranks outnumber cores."""
    if ranks > sum(map(len, nodes)):
        return [[] for _ in range(ranks)]
    counts = balanced(ranks, len(nodes))
    if not all(0 < count <= len(cores) for count, cores in zip(counts, nodes)):
        nodes, counts = [list(itertools.chain(*nodes))], [ranks]
    result = []
    for cores, count in zip(nodes, counts):
        remaining = iter(cores)
        result += [list(itertools.islice(remaining, size)) for size in balanced(len(cores), count)]
    return result
