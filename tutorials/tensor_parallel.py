"""Quantize two layers, shard them, and compare with the unsharded model.

torchrun --standalone --nproc-per-node 2 tutorials/tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tpquant import colwise_shard, quantize_, rowwise_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)  # every rank starts from the same model and input
model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))
x = torch.randn(8, 1024)

quantize_(model)  # int8; with "int8-exact" the errors below are zero

with torch.no_grad():
    unsharded = model(x)

    colwise_shard(model[0], mesh)  # each rank computes some of the 2048 features
    rowwise_shard(model[2], mesh)  # and multiplies those; the ranks' results are added

    for name, run in [("eager", model), ("compiled", torch.compile(model, fullgraph=True))]:
        error = (run(x) - unsharded).abs().max()
        if dist.get_rank() == 0:
            print(f"{name}: largest error against the unsharded model {error:.2e}")

dist.destroy_process_group()
