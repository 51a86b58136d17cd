"""The ways to run a function on ranks: `spawn` for users, and `run` for the commands."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from tpquant.launch import messages, processes, torchrun
from tpquant.launch.devices import Device, choose
from tpquant.launch.rank import RankError, T, Work


def spawn(fn: Callable[..., T], ranks: int, *args: Any, device: str = "cpu", threads: int | None = None) -> list[T]:
    """Calls `fn(mesh, *args)` on new local ranks, and returns their results in rank order.

    It works from a script or a notebook. Each rank gets its own copy of `args` and of the globals that `fn` uses, and
    all get the same seed, drawn from torch's random state here. If one raises, all end, and its exception is raised
    here with its traceback as the cause. No process is left behind, also after Ctrl-C.

    Args:
        device: "cpu", "cuda" for a GPU each, or "auto" for GPUs if there are enough.
        threads: For each CPU rank. By default `OMP_NUM_THREADS`, or else its share of the cores.
    """
    if not callable(fn):
        raise TypeError(f"spawn takes a function and then the number of ranks; got {type(fn).__name__} first")
    for name, count in {"ranks": ranks, "threads": 1 if threads is None else threads}.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a whole number, at least 1; got {count!r}")
    if device not in list(Device):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'auto'; got {device!r}")
    seed = int(torch.randint(2**31, (), device="cpu"))
    work = functools.partial(_as_the_caller_would, fn, args, seed, torch.get_default_dtype())
    try:
        with messages.sending_code_of(fn):
            return processes.run(work, ranks, threads, choose(Device(device), ranks), may_fork=False)
    except processes.Failure as failure:
        raise failure.original() from RankError(failure.details)


def run(
    work: Work[T],
    ranks: int | None,
    threads: int | None = None,
    device: Device = Device.cpu,
    *,
    forwards_sigterm: bool = False,
) -> T | None:
    """Calls `work(mesh)` on every rank. Returns rank 0's result, or None on torchrun's other ranks.

    Args:
        forwards_sigterm: Leaves that signal to the ranks, as torchrun does. Otherwise it ends them at once.
    """
    if size := torchrun.world_size():
        return torchrun.join(functools.partial(_for_a_command, work), size, ranks, threads, device)
    return launch(work, ranks or 1, threads, device, forwards_sigterm)


def launch(
    work: Work[T], ranks: int, threads: int | None = None, device: Device = Device.cpu, forwards_sigterm: bool = False
) -> T:
    """Returns rank 0's result, for a process that has run no torch op. A failure is raised as a command words it."""
    work = functools.partial(_for_a_command, work)
    try:
        return processes.run(
            work, ranks, threads, choose(device, ranks), may_fork=True, forwards_sigterm=forwards_sigterm
        )[0]
    except processes.Failure as failure:
        original = failure.original()
        raise (original if isinstance(original, BrokenPipeError) else RankError(failure.summary)) from None


def _as_the_caller_would(fn: Callable[..., T], args: Any, seed: int, dtype: torch.dtype, mesh: DeviceMesh) -> T:
    torch.manual_seed(seed)
    torch.set_default_dtype(dtype)
    return fn(mesh, *args)


def _for_a_command(work: Work, mesh: DeviceMesh) -> Any:
    with torch.no_grad():
        result = work(mesh)
    return result if mesh.get_local_rank() == 0 else None
