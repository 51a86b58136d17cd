"""Shares a host's cores among its ranks."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from tpquant._support import resources
from tpquant.launch import openmp
from tpquant.parallel.styles.splitter import balanced

SYSFS = Path("/sys/devices/system/cpu")
Core = list[int]  # the logical CPUs of one physical core
# All ranks' CPUs, for a rank whose OpenMP settings name only its own.
_ALL_CPUS = "_TPQUANT_CPUS"


def claim(rank: int, ranks: int, threads: int | None) -> None:
    """Pins this process to its share of the cores, and gives it a thread for each that its container can keep busy.

    `threads` or the user's OpenMP settings come first. Linux takes memory from the node that first touches it, so a
    pinned rank's weights end up beside it.
    """
    threads = threads or openmp.wanted_threads()
    cores = _share(rank, ranks)
    if hasattr(os, "sched_setaffinity") and not openmp.forbids_binding() and not openmp.places():
        os.sched_setaffinity(0, itertools.chain(*cores) if len(cores) >= (threads or 1) else allowed_cpus())
    torch.set_num_threads(threads or max(1, int(min(len(cores), resources.cpu_quota() / ranks))))


def allowed_cpus() -> set[int]:
    """Returns the CPUs that the ranks may use. Where OpenMP binds threads, it has narrowed this one's to one place."""
    if listed := os.environ.get(_ALL_CPUS):
        return set(map(int, listed.split(",")))
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return set().union(*openmp.places()) or os.sched_getaffinity(0)


def needs_own_places() -> bool:
    """Returns whether OpenMP would bind every rank's threads to the same cores.

    Only a new interpreter can change that.
    """
    return bool(openmp.places()) and _ALL_CPUS not in os.environ


@contextlib.contextmanager
def own_places(rank: int, ranks: int, threads: int | None) -> Iterator[dict[str, str]]:
    """Yields the environment for an interpreter that is started meanwhile as this rank."""
    if not needs_own_places():
        yield dict(os.environ)
        return
    cores, cpus, bound = _share(rank, ranks), allowed_cpus(), os.sched_getaffinity(0)
    fits = len(cores) >= (threads or openmp.wanted_threads() or 1)
    settings = openmp.confined_to(set(itertools.chain(*cores)) if fits else set())
    os.sched_setaffinity(0, cpus)  # it inherits these, and OpenMP drops any place outside them
    try:
        yield os.environ | settings | {_ALL_CPUS: ",".join(map(str, sorted(cpus)))}
    finally:
        os.sched_setaffinity(0, bound)


def _share(rank: int, ranks: int) -> list[Core]:
    return shares(cores_by_node(allowed_cpus()), ranks)[rank]


def cores_by_node(cpus: set[int], sysfs: Path = SYSFS) -> list[list[Core]]:
    nodes: dict[str, dict[str, Core]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(cpus):
        folder = sysfs / f"cpu{cpu}"
        siblings = folder / "topology/thread_siblings_list"
        node = next((path.name for path in folder.glob("node*")), "")
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def shares(nodes: list[list[Core]], ranks: int) -> list[list[Core]]:
    """Returns each rank's cores, from one NUMA node if there are enough ranks. Empty if ranks outnumber cores."""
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
