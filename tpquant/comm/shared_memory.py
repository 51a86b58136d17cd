"""Collectives through a memory segment, for CPU ranks on one Linux host.

The segment is a file that never has a name. The other ranks open it through rank 0's descriptor, which only
the same user can do, and the kernel frees it with its last process, however that ends.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tpquant._support import resources, torch_private
from tpquant.comm.group import exchange
from tpquant.comm.process_group import ProcessGroupTransport
from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.abi import Collective

DIRECTORY = "/dev/shm"
HEADER_BYTES = 128
SLOT_BYTES = 128 << 10  # two ranks' slots stay in a core's L2 cache

_REDUCIBLE = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64}
_SPIN_NS = 300_000  # a peer that is later than this has most likely lost its core
_REDUCTIONS = {"sum": Collective.SUM, "max": Collective.MAX}


class _Address(NamedTuple):
    path: str
    boot_id: str
    device: int
    inode: int


class SharedMemoryTransport(ProcessGroupTransport):
    def __init__(self, group: dist.ProcessGroup, fd: int, memory: mmap.mmap, cores: int) -> None:
        super().__init__(group.group_name)
        self._memory = memory
        self._size = group.size()
        timeout = torch_private.group_timeout(group).total_seconds()
        self._failure: str | None = None
        self._channel = abi.Channel(
            base=ctypes.addressof(ctypes.c_char.from_buffer(memory)),
            rank=group.rank(),
            size=group.size(),
            slot_bytes=SLOT_BYTES,
            fd=fd,
            spin_ns=_spin_ns(group.size(), cores),
            timeout_ns=int(min(timeout, 1e9) * 1e9),
        )
        weakref.finalize(self, os.close, fd)

    def reduces(self, x: Tensor) -> bool:
        """Returns whether it sums such a tensor itself, and does not leave that to the process group."""
        return x.is_cpu and x.dtype in _REDUCIBLE

    def all_reduce(self, x: Tensor, op: str) -> Tensor:
        if not self.reduces(x):
            return super().all_reduce(x, op)
        return self._run(_REDUCTIONS[op], x, torch.empty_like(x), x.nbytes)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._run(Collective.ALL_GATHER, x, x.new_empty((self._size, *x.shape)), x.nbytes)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if not self.reduces(x):
            return super().reduce_scatter(x)
        return self._run(Collective.REDUCE_SCATTER, x, x.new_empty(x.shape[1:]), x.nbytes // self._size)

    def _run(self, kind: Collective, x: Tensor, out: Tensor, part_bytes: int) -> Tensor:
        if self._failure:
            raise native.GroupFailure(f"this group is out of step after an earlier failure: {self._failure}")
        dtype = abi.DTYPE_IDS.get(x.dtype, 0)
        signature = hash((int(kind), _fingerprint(x.dtype), x.shape))
        call = abi.CollectiveCall(self._channel, kind, x.data_ptr(), out.data_ptr(), dtype, part_bytes, signature)
        try:
            native.call("tpq_collective", call)
        except RuntimeError as error:
            message = f"{error} (this rank ran {kind.name.lower()} of {x.dtype} {list(x.shape)})"
            if not isinstance(error, native.GroupFailure):
                message += ". If a rank has caught an error that the others did not have, they are out of step"
            # Every rank sees a mismatch in the same round, so that alone leaves the group usable.
            self._failure = message if isinstance(error, native.GroupFailure) else None
            raise type(error)(message) from None
        return out


def connect(group: dist.ProcessGroup) -> SharedMemoryTransport | None:
    """Sets up a group's shared segment. Every rank calls this, and gets a transport only if all of them can."""
    wanted = sys.platform == "linux" and os.environ.get("TPQUANT_SHARED_MEMORY") != "0" and native.library()
    size = group.size() * (HEADER_BYTES + 2 * SLOT_BYTES)
    fd = memory = offer = None
    with contextlib.suppress(OSError):
        if wanted and group.rank() == 0:
            fd = os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
            os.posix_fallocate(fd, 0, size)  # a full /dev/shm must fail here, not as SIGBUS later
            offer = _address(f"/proc/{os.getpid()}/fd/{fd}")
    offer = exchange(offer, group)[0]
    with contextlib.suppress(OSError):
        if wanted and offer and _address(offer.path) == offer and os.stat(DIRECTORY).st_dev == offer.device:
            fd = os.open(offer.path, os.O_RDWR) if fd is None else fd
            mapped = mmap.mmap(fd, size)
            os.lseek(fd, group.rank(), os.SEEK_SET)
            os.lockf(fd, os.F_TLOCK, 1)  # the sign of life that waiting ranks look for
            memory = mapped
    cores = exchange(None if memory is None else os.sched_getaffinity(0), group)
    if all(cores):
        assert fd is not None and memory is not None
        return SharedMemoryTransport(group, fd, memory, len(set().union(*cores)))
    if fd is not None:
        os.close(fd)
    return None


@functools.cache
def _fingerprint(dtype: torch.dtype) -> int:
    """Returns a number for a dtype. Unlike its hash, it is the same in every process."""
    return zlib.crc32(str(dtype).encode())


def _spin_ns(ranks: int, cpus: int) -> int:
    """Returns how long a rank spins before it sleeps.

    A rank that spins takes time from any other that has no core, or that shares its container's quota.
    """
    is_passive = os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive"
    return 0 if is_passive or ranks > min(cpus, resources.cpu_quota()) else _SPIN_NS


def _address(path: str) -> _Address:
    # On another host or in another container the same path is some other file.
    status = os.stat(path)
    return _Address(path, Path("/proc/sys/kernel/random/boot_id").read_text(), status.st_dev, status.st_ino)
