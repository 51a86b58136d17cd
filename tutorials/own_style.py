"""Define a style for a module that tpquant does not know: a weighted sum over features.

torchrun --standalone --nproc-per-node 2 tutorials/own_style.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tpquant


class Score(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(features))

    def forward(self, x):
        return (x.tanh() * self.weight).sum(-1)


class SplitScore(tpquant.styles.Style):
    def layouts(self, module, splitter):
        # The splitter cuts where it cut the layer before, so each rank's weights line up with its own features.
        return {"weight": splitter.layout(dim=0, size=len(module.weight), summed=True)}

    def forward(self, site, x):
        partial = site.run_module((x,), {})  # the module's own forward, on this rank's weights
        return tpquant.comm.all_reduce(partial, site.mesh)


tpquant.styles.register("split_score", SplitScore())

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)  # every rank starts from the same model and input
unsharded = tpquant.quantize_(nn.Sequential(nn.Linear(32, 101), Score(101)))
model = tpquant.parallelize(copy.deepcopy(unsharded), mesh, {"0": "colwise", "1": "split_score"})

x = torch.randn(4, 32, requires_grad=True)
actual, expected = model(x), unsharded(x)
gradients = [torch.autograd.grad(out.sum(), x)[0] for out in (actual, expected)]
if dist.get_rank() == 0:
    print(f"output: largest error against the unsharded model {(actual - expected).abs().max():.2e}")
    print(f"gradient: largest error against the unsharded model {(gradients[0] - gradients[1]).abs().max():.2e}")

dist.destroy_process_group()
