"""The memory and the CPU time that this process may use. In a container, its cgroups allow less than the host has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

PROCESS = Path("/proc/self")


def memory_limit(process: Path = PROCESS) -> int:
    """Returns the bytes that this process shares with the others of its container or host."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups("memory", process):
        limits += _numbers(folder / "memory.max", folder / "memory.high", folder / "memory.limit_in_bytes")
    return min(limits)


def cpu_quota(process: Path = PROCESS) -> float:
    """Returns how many cores' worth of time its container may take. With no quota, that is infinity."""
    quotas = [math.inf]
    for folder in _cgroups("cpu", process):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(quota / period)
    return min(quotas)


def _cgroups(controller: str, process: Path) -> Iterator[Path]:
    """Yields the folder of each cgroup whose limits apply, in version 1 or 2: the process's own and its ancestors."""
    paths: dict[str, Path] = {}
    for line in _text(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _text(process / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        is_version_1 = kind == "cgroup" and controller in options.split(",")
        cgroup = paths.get(controller) if is_version_1 else paths.get("") if kind == "cgroup2" else None
        if cgroup and cgroup.is_relative_to(root):
            below = cgroup.relative_to(root)
            yield from (mount_point / folder for folder in (below, *below.parents))


def _numbers(*files: Path) -> list[int]:
    """Returns the limits in a cgroup file, without "max" and -1, which mean none."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:  # not Linux, or a file of the other version
        return ""
