"""Chooses between CPU ranks and one GPU a rank."""

import enum
import sys

import torch


class Device(str, enum.Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


# Small Python values and checkpoint scales travel as CPU tensors, so GPU ranks get gloo too.
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}


def choose(wanted: Device, local_ranks: int) -> str:
    if wanted is Device.cpu:
        return "cpu"
    gpus = torch.cuda.device_count()
    if gpus >= local_ranks:
        return "cuda"
    shortage = f"each rank needs a GPU, but torch {torch.__version__} sees {gpus} on this host for {local_ranks}"
    if wanted is Device.cuda:
        raise ValueError(f"{shortage}; use {'fewer ranks, or ' * bool(gpus)}--device cpu")
    if gpus:
        print(f"running on the CPU: {shortage}", file=sys.stderr)
    return "cpu"
