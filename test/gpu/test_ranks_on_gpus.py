"""Ranks that communicate over NCCL, which can all share one GPU. As a script, this is one of them."""

import copy
import json

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from support.helpers import MLP, assert_close, assert_equal, varied, with_reference
from support.hosts import run_as_hosts, run_python
from support.models import tiny
from support.selection import Needs

from tpquant import colwise_shard, rowwise_shard
from tpquant.comm.transport import recording

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason=Needs.GPU.value)


@pytest.fixture
def folder(tmp_path):
    """A model whose tokenizer takes bytes, so that nothing is downloaded."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny("llama", vocab_size=256, max_position_embeddings=512).save_pretrained(tmp_path)
    return tmp_path


def generate(folder, *options):
    command = "-m", "tpquant", "generate", folder, "--quant", "int8-exact", "--max-new-tokens", 8, "--json"
    return *command, "--dtype", "float32", *options  # the CPU's default


def tokens_of(output):
    return json.loads(output)["token_ids"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_generate_on_local_gpus_gives_the_cpus_tokens(ranks, folder):
    if ranks > GPUS:
        Needs.MORE_GPUS.skip()
    on_gpus = run_python(*generate(folder, "--tp", ranks, "--device", "cuda"))
    assert tokens_of(on_gpus) == tokens_of(run_python(*generate(folder, "--device", "cpu")))


def test_generate_across_hosts_ends_after_capturing_collectives(folder):
    on_gpus = run_as_hosts(3, *generate(folder, "--device", "cuda"))
    assert tokens_of(on_gpus) == tokens_of(run_python(*generate(folder, "--device", "cpu")))


@pytest.mark.parametrize("hosts", [0, 2])
def test_verify(hosts, folder):
    command = "-m", "tpquant", "verify", folder, "--device", "cuda", "--json", "--tp", 1
    (run,) = json.loads(run_as_hosts(hosts, *command) if hosts else run_python(*command))["runs"]
    assert run["unsharded"]["equal_bits"] and not run["broken"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_sharded_layers_and_their_graphs(ranks):
    assert run_as_hosts(ranks, __file__).endswith("ended\n")


def sharded(mesh, preset):
    model, reference = with_reference(MLP(1000, 768), preset)
    model = copy.deepcopy(model).to("cuda")
    colwise_shard(model.up, mesh)
    rowwise_shard(model.down, mesh)
    return model, reference


@torch.no_grad()
def one_rank():
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl")
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    model, reference = sharded(mesh, "fp8-block")
    assert_close(model(varied(3, 1000).cuda()).cpu(), reference(varied(3, 1000)), 0.05)
    model, reference = sharded(mesh, "int8-exact")
    for tokens, kinds in [(140, ["max", "reduce_scatter", "all_gather"]), (3, ["max", "sum"])]:
        x = varied(tokens, 1000)
        with recording() as sent:
            assert_equal(model(x.cuda()).cpu(), reference(x))
        assert [transfer.kind for transfer in sent] == kinds

    graph, static = torch.cuda.CUDAGraph(), x.cuda()
    with torch.cuda.graph(graph):
        out = model(static)
    graph.replay()
    assert_equal(out.cpu(), reference(x))
    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(3):  # it warms up, records, and replays
        assert_equal(compiled(static).cpu(), reference(x))

    # The way to end that docs/gpus.md gives.
    graph.reset()
    torch.compiler.reset()
    dist.destroy_process_group()
    print("ended")


if __name__ == "__main__":
    one_rank()
