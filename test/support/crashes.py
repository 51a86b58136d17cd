"""The functions that the failure tests run in other processes, which must be able to import them."""

import contextlib
import functools
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tpquant
from support.helpers import MLP
from support.ranks import TIMEOUT
from tpquant import comm
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.io.safetensors_writer import FileWriter
from tpquant.launch import launcher

PLAN = {"up": "colwise", "down": "rowwise"}


def fail(how, *unused):
    if how == "raise":
        raise OSError("the disk is on fire")
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "stall": signal.SIGSTOP}[how])


def life_cycle(stage, how, folder, mesh):
    """Loads, runs and saves. One rank fails on the way: for a save the one that writes, and otherwise rank 1."""
    fails = mesh.get_local_rank() == int(stage != "save")

    def failing_in(this_stage, *target):
        is_due = fails and stage == this_stage
        return mock.patch.object(*target, functools.partial(fail, how)) if is_due else contextlib.nullcontext()

    with failing_in("load", Entry, "read"):
        model = tpquant.load(folder, mesh, "int8", model=MLP(8, 16), plan=PLAN)
    with failing_in("collective", model.up, "forward"):  # not earlier, since planning traces it
        model(torch.ones(8))
    with failing_in("save", FileWriter, "add"):
        tpquant.save(model, folder)


def sum_forever(folder, mesh):
    """All-reduces a value that tells this job from others, until a file named stop appears."""
    value = len(folder.name)
    comm.all_reduce(torch.ones(1), mesh)
    (folder / f"{os.getpid()}.pid").touch()
    while True:
        total, stop = comm.all_reduce(torch.tensor([value, (folder / "stop").exists()]), mesh).tolist()
        assert total == value * mesh.size()
        if stop:
            return
        time.sleep(0.002)


def launch(work, environment, log):
    """Runs `work` on three ranks as a command would, with standard error in `log`."""
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch("tpquant.cli.app", lambda prog_name: launcher.launch(work, 3)):
        tpquant.cli.main()


def sum_until_rank_1_is_killed(rank, directory, errors):
    dist.init_process_group("gloo", f"file://{directory}/store", TIMEOUT, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    comm.all_reduce(torch.ones(1), mesh)
    try:
        fail("kill") if rank else comm.all_reduce(torch.ones(1), mesh)
    except RuntimeError as error:
        errors.put(str(error))


if __name__ == "__main__":  # under torchrun
    launcher.run(functools.partial(life_cycle, *sys.argv[1:3], Path(sys.argv[3])), None)
