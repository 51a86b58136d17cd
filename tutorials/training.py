"""Train a small transformer on English in FP8, with tensor and sequence parallelism.

torchrun --standalone --nproc-per-node 2 tutorials/training.py --recipe tensorwise --checkpoint run

Run it again with more --steps, on any number of ranks, and it goes on from the checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import tpquant
from tpquant.styles import Colwise, PrepareFloat8Input, Rowwise

WIDTH, HIDDEN, LAYERS, CONTEXT, BATCH = 128, 384, 2, 64, 16
# The bytes of Python's language reference, which every install has.
TEXT = torch.tensor(list(" ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode()))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head_dim = 32  # tells the plan to split by whole heads
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.out = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.out(F.silu(self.w1(x)) * self.w2(x))


class Residual(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.norm, self.body = nn.RMSNorm(WIDTH), body

    def forward(self, x):
        return x + self.body(self.norm(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Residual(kind()) for _ in range(LAYERS) for kind in (Attention, MLP)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(CONTEXT).expand_as(ids))
        return self.head(self.norm(self.blocks(x)))


# Between the blocks each rank has some of the tokens. Inside one it has all tokens and some of the features.
PLAN = {
    **{name: Rowwise(output_layouts=Shard(1)) for name in ("tokens", "positions", "blocks.*.body.out")},
    **{name: "sequence_parallel" for name in ("blocks.*.norm", "norm")},
    **{f"blocks.*.body.{name}": "colwise" for name in ("q", "k", "v", "w1", "w2")},
    "blocks.*.body": PrepareFloat8Input(input_layouts=Shard(1)),
    "head": Colwise(input_layouts=Shard(1), output_layouts=Replicate()),
}


def build(recipe, mesh):
    torch.manual_seed(0)  # every rank starts from the same model
    model = Transformer()
    if recipe != "none":
        tpquant.quantize_for_training_(model, recipe, lambda module, name: name != "head")
    return tpquant.parallelize(model, mesh, PLAN)


def train_step(model, optimizer, step, clip=tpquant.clip_grad_norm_):
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    ids = TEXT[starts + torch.arange(CONTEXT + 1)]  # the same on every rank
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    clip(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(recipe, mesh, steps, checkpoint=None):
    """Yields each step's number and loss."""
    model = build(recipe, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    # A checkpoint is complete once it has its metadata.
    first = max((int(file.parent.name) for file in checkpoint.glob("*/.metadata")), default=0) if checkpoint else 0
    if first:
        dcp.load(saved := state(), checkpoint_id=checkpoint / str(first), process_group=mesh.get_group())
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in range(first, steps):
        yield step, train_step(model, optimizer, step)
    if checkpoint and steps > first:
        dcp.save(state(), checkpoint_id=checkpoint / str(steps), process_group=mesh.get_group())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", default="tensorwise", choices=["tensorwise", "rowwise", "mxfp8", "none"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for step, loss in train(options.recipe, mesh, options.steps, options.checkpoint):
        if dist.get_rank() == 0 and (step % 20 == 0 or step == options.steps - 1):
            print(f"step {step}: loss {loss:.4f}", flush=True)
    dist.destroy_process_group()
