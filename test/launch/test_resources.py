import math

import psutil
import pytest

from tpquant._support import resources

GIB = 1 << 30


def process_in(root, cgroup, mounts, files):
    """A stand-in for /proc/self and /sys/fs/cgroup, in the formats of proc(5) and cgroups(7)."""
    lines = ["25 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    lines += [f"36 25 0:32 {top} {root / place} rw - {kind} cgroup {options}" for top, place, kind, options in mounts]
    for name, text in {"cgroup": cgroup, "mountinfo": "\n".join(lines), **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


CONTAINERS = {
    "version 2, in its own namespace": (
        "0::/",
        [("/", "fs", "cgroup2", "rw")],
        {"fs/cpu.max": "150000 100000", "fs/memory.max": str(GIB), "fs/memory.high": "max"},
    ),
    "version 2, limited by an ancestor": (
        "0::/pod/job",
        [("/", "fs", "cgroup2", "rw")],
        {
            "fs/pod/cpu.max": "75000 50000",
            "fs/pod/memory.max": str(GIB),
            "fs/pod/job/cpu.max": "max 100000",
            "fs/pod/job/memory.max": str(2 * GIB),
        },
    ),
    "version 1, with its own folder mounted": (
        "4:memory:/docker/1\n3:cpuset:/other\n2:cpu,cpuacct:/docker/1\n0::/",
        [("/docker/1", "cpu", "cgroup", "rw,cpu,cpuacct"), ("/docker/1", "memory", "cgroup", "rw,memory")],
        {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": str(GIB)},
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_containers_limits(container, tmp_path):
    process = process_in(tmp_path, *CONTAINERS[container])
    assert (resources.cpu_quota(process), resources.memory_limit(process)) == (1.5, GIB)


def test_without_limits_it_is_the_host(tmp_path):
    mounts = [("/", "fs", "cgroup", "rw,cpu,memory")]
    files = {"fs/cpu.cfs_quota_us": "-1", "fs/cpu.cfs_period_us": "100000", "fs/memory.limit_in_bytes": str(2**63)}
    for process in (process_in(tmp_path, "1:cpu,memory:/", mounts, files), tmp_path / "not linux"):
        assert resources.cpu_quota(process) == math.inf
        assert resources.memory_limit(process) == psutil.virtual_memory().total
