"""Llama 70B and 405B, DeepSeek-V3 and Qwen3-235B on the meta device. A fake process group plays each rank in turn."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from support.selection import quick_and_slow
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from typer.testing import CliRunner

from tpquant import QuantizedTensor, cli, parallelize, quantize_
from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.nn.shards import slot_region

SHAPES = {
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
    "405B": {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_hidden_layers": 126},
}


def config_of(size, **changes):
    return transformers.LlamaConfig(**SHAPES[size] | {"num_key_value_heads": 8, "vocab_size": 128256} | changes)


@contextlib.contextmanager
def sharded(config, preset, rank, world, **options):
    def everyone_agrees(values, value, group):
        values[:] = [value] * world

    with torch.device("meta"):
        model = quantize_(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), preset)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        with mock.patch.object(dist, "all_gather_object", everyone_agrees):  # the fake group moves no data
            # DTensor caches by mesh, and would hand back an earlier rank's if the two compared equal.
            yield parallelize(model, init_device_mesh("cpu", (world,), mesh_dim_names=(f"tp as {rank}",)), **options)
    finally:
        dist.destroy_process_group()


def held_bytes(model):
    tensors = [torch_private.stored_local(parameter) for parameter in model.parameters()]
    return sum(x.qdata.nbytes + x.scale.nbytes if isinstance(x, QuantizedTensor) else x.nbytes for x in tensors)


def planned_bytes(config, preset, world, folder, *flags):
    config.save_pretrained(folder)
    options = ["--tp", str(world), "--quant", preset, "--dtype", "bfloat16", "--json", *flags]
    return json.loads(CliRunner().invoke(cli.app, ["plan", str(folder), *options]).stdout)["bytes_per_rank"]


@pytest.mark.parametrize("world", quick_and_slow([6], [6, 8, 16, 64]))
@pytest.mark.parametrize(
    ("size", "preset"), quick_and_slow([("70B", "fp8-block")], [("70B", "fp8-block"), ("405B", "int8")])
)
def test_every_element_is_held_and_the_plan_has_the_true_bytes(size, preset, world, tmp_path):
    config, holders, actual = config_of(size, num_hidden_layers=1), {}, []
    for rank in range(world):
        with sharded(config, preset, rank, world) as model:
            actual.append(held_bytes(model))
            for slot, *_ in modules.slots_by_parameter(model):
                region, local = slot_region(slot), torch_private.stored_local(slot.get())
                assert local.shape == tuple(sum(stop - start for start, stop in ranges) for ranges in region.ranges)
                for dim, ranges in enumerate(region.ranges):
                    counts = holders.setdefault((slot.fqn, dim), torch.zeros(region.shape[dim]))
                    for start, stop in ranges:
                        counts[start:stop] += 1
    assert planned_bytes(config, preset, world, tmp_path) == actual
    assert all(counts.min() >= 1 for counts in holders.values())
    for name in ("self_attn.o_proj", "mlp.down_proj"):  # what is summed must be held exactly once
        assert (holders[f"model.layers.0.{name}.weight", 1] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("world", [6, 8, 16, 64])
@pytest.mark.parametrize("size", SHAPES)
def test_at_full_depth(size, world, tmp_path):
    planned = planned_bytes(config_of(size), "fp8-block", world, tmp_path)
    with sharded(config_of(size), "fp8-block", world - 1, world) as model:
        assert held_bytes(model) == planned[-1]


MIXTURES = {
    "DeepSeek-V3": transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=1),
    "Qwen3-235B": transformers.Qwen3MoeConfig(
        hidden_size=4096, moe_intermediate_size=1536, num_attention_heads=64, head_dim=128, num_hidden_layers=1
    ),
}


@pytest.mark.parametrize("world", quick_and_slow([24], [24, 8, 16]))
@pytest.mark.parametrize(
    ("name", "experts"), quick_and_slow([("DeepSeek-V3", 256)], [("DeepSeek-V3", 256), ("Qwen3-235B", 128)])
)
def test_whole_experts_are_shared_out_and_the_plan_has_the_true_bytes(name, experts, world, tmp_path):
    config = MIXTURES[name]
    planned = planned_bytes(config, "fp8-block", world, tmp_path, "--expert-parallel")
    fewest, with_one_more = divmod(experts, world)
    for rank in {0, with_one_more, world - 1}:
        with sharded(config, "fp8-block", rank, world, expert_parallel=True) as model:
            # A model that is built in bfloat16 has its routers in that. One that is loaded keeps them in float32.
            assert 0 <= planned[rank] - held_bytes(model) <= 2 * experts * (config.hidden_size + 1)
            slot = modules.slot_named(model, f"model.layers.{config.num_hidden_layers - 1}.mlp.experts.down_proj")
            start = rank * fewest + min(rank, with_one_more)
            local_experts = ((start, start + fewest + (rank < with_one_more)),)
            assert slot_region(slot).ranges == (
                local_experts,
                ((0, config.hidden_size),),
                ((0, config.moe_intermediate_size),),
            )
