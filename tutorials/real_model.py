"""Load a hub model quantized and sharded, have it write, save it, and load it again unsharded.

torchrun --standalone --nproc-per-node 2 tutorials/real_model.py smollm2-int8
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

import tpquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 9 heads and 3 KV heads, which 2 ranks do not divide

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", help="where to save the quantized model")
folder = parser.parse_args().folder

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

# Each rank reads and quantizes only its own part.
model = tpquant.load(MODEL, mesh, "int8-exact", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
prompt = tokenizer("The capital of France is", return_tensors="pt")

# Every rank makes the same calls.
answer = model.generate(**prompt, max_new_tokens=8)
logits = model(**prompt).logits
tpquant.save(model, folder)

if dist.get_rank() == 0:
    print(tokenizer.decode(answer[0]))
    alone = tpquant.load(folder)  # the files do not depend on the world size
    print("same bits on one rank:", torch.equal(alone(**prompt).logits, logits))

dist.destroy_process_group()
