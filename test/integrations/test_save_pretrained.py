"""transformers' `save_pretrained` on models that tpquant has quantized or sharded."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.helpers import assert_same_state
from support.models import tiny
from support.ranks import on_ranks
from transformers import AutoModelForCausalLM, PreTrainedModel

import tpquant


def small():
    return tiny("llama", num_hidden_layers=1, num_key_value_heads=2, vocab_size=104)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@on_ranks(2, slow=[3])
@pytest.mark.parametrize("preset", [None, "int8-exact"])
def test_a_sharded_model_is_saved_over_its_own_files(mesh, preset, tmp_path):
    small().save_pretrained(tmp_path, max_shard_size="200KB")
    dist.barrier(mesh.get_group())
    model, before = tpquant.load(tmp_path, mesh, preset), contents(tmp_path)
    if mesh.get_local_rank() == 0:
        impatient = mock.patch("tpquant.checkpoint.save.TIMEOUT_SECONDS", 0.1)
        with impatient, pytest.raises(RuntimeError, match="every rank must call save_pretrained"):
            model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="takes no variant"):
        model.save_pretrained(tmp_path, variant="small")
    assert contents(tmp_path) == before
    dist.barrier(mesh.get_group())
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    expected = tpquant.quantize_(small(), preset) if preset else small()
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected.state_dict())
    assert_same_state(tpquant.load(tmp_path / "before-tpquant").state_dict(), small().state_dict())


@on_ranks(2)
def test_one_rank_can_save_gathered_floats(mesh, tmp_path):
    model = tpquant.parallelize(small(), mesh)
    state = tpquant.full_state_dict(model)
    if mesh.get_local_rank() == 0:
        model.save_pretrained(tmp_path, state_dict=state)
        assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), small().state_dict())


@on_ranks(2)
def test_the_original_format_is_written_or_refused(mesh, tmp_path):
    tpquant.parallelize(small(), mesh).save_pretrained(tmp_path / "llama", save_original_format=True)
    assert load_file(tmp_path / "llama/model.safetensors").keys() == dict(small().named_parameters()).keys()
    model, folder = tpquant.parallelize(tiny("mixtral", num_hidden_layers=1), mesh), tmp_path / "mixtral"
    with pytest.raises(ValueError, match="leave out save_original_format"):
        model.save_pretrained(folder, save_original_format=True)
    assert not folder.exists()
    dist.barrier(mesh.get_group())
    model.save_pretrained(folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(folder / "model.safetensors")
    state = tpquant.full_state_dict(model)
    if mesh.get_local_rank() == 0:
        model.save_pretrained(tmp_path / "original", state_dict=state, save_original_format=True)
        assert "model.layers.0.block_sparse_moe.experts.0.w2.weight" in load_file(
            tmp_path / "original/model.safetensors"
        )


def test_no_earlier_file_outranks_the_new_shards(tmp_path):
    tpquant.quantize_(small(), "fp8").save_pretrained(tmp_path)
    model = tpquant.quantize_(small(), "int4")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert "model.safetensors" not in os.listdir(tmp_path)
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_what_cannot_be_saved_touches_nothing(tmp_path):
    small().save_pretrained(tmp_path, max_shard_size="200KB")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=tpquant.TransformersConfig())
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="cannot write this state_dict"):
        model.save_pretrained(tmp_path, state_dict=tpquant.quantize_(small(), "fp8").state_dict())
    with pytest.raises(ValueError, match="with variant would overwrite"):
        model.save_pretrained(tmp_path, variant="small")
    model.save_pretrained(tmp_path, is_main_process=False)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_injected_adapter_is_saved_whole_or_not_at_all(tmp_path):
    def adapted(*layers):
        model = tpquant.quantize_(tiny("qwen2", num_hidden_layers=1))
        model.add_adapter(peft.LoraConfig(target_modules=list(layers)))
        return model

    adapted("q_proj").save_pretrained(tmp_path)
    before = contents(tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 2
    with pytest.raises(ValueError, match=r"saved with lm_head\.base_layer\.weight"):
        adapted("q_proj", "lm_head").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@on_ranks(3)
def test_every_rank_may_save_a_loaded_adapter(mesh, tmp_path):
    if mesh.get_local_rank() == 0:
        small().save_pretrained(tmp_path / "base")
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        peft.get_peft_model(base, config).save_pretrained(tmp_path / "first")
    dist.barrier(mesh.get_group())
    tpquant.load(tmp_path / "first", mesh).save_pretrained(tmp_path / "second")
    dist.barrier(mesh.get_group())
    assert_same_state(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("first", "second")))


def test_saving_patches_nothing_that_other_threads_use(tmp_path):
    def settings():
        return torch.get_default_dtype(), torch.nn.init.normal_, PreTrainedModel.tie_weights

    model, before, seen = tpquant.quantize_(small().bfloat16()), settings(), set()
    with torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: seen.add(settings())):
        tpquant.save(model, tmp_path)
    assert seen == {before}


def test_threads_that_load_leave_transformers_as_it_was(tmp_path):
    small().save_pretrained(tmp_path)
    before = PreTrainedModel.tie_weights, torch.get_default_dtype()
    with ThreadPoolExecutor(3) as threads:
        models = list(threads.map(lambda _: tpquant.load(tmp_path, dtype=torch.bfloat16), range(6)))
    assert (PreTrainedModel.tie_weights, torch.get_default_dtype()) == before
    assert_same_state(models[-1].state_dict(), tpquant.load(tmp_path, dtype=torch.bfloat16).state_dict())
