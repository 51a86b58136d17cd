"""What the processes of the crash tests run. They have to be able to import it."""

import os
import signal

import torch
import torch.distributed as dist
from ranks import TIMEOUT
from torch.distributed.device_mesh import init_device_mesh

from tpquant import comm
from tpquant.cli import launcher


def sum_until_rank_1_is_killed(rank, directory, errors):
    dist.init_process_group("gloo", f"file://{directory}/store", TIMEOUT, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    try:
        kill_rank_1(mesh)
    except RuntimeError as error:
        errors.put(str(error))


def kill_rank_1(mesh):
    comm.all_reduce(torch.ones(1), mesh)
    if mesh.get_local_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    comm.all_reduce(torch.ones(1), mesh)


def launch_and_kill_rank_1(errors):
    try:
        launcher.launch(kill_rank_1, 3)
    except launcher.RankError as error:
        errors.put(str(error))
