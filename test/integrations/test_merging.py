"""peft's merges on a quantized, straight-through or sharded base. The oracle is peft on a whole float one."""

import peft
import pytest
import torch
import transformers
from support.helpers import MLP, assert_close, assert_close_gradients, assert_equal, assert_same_state, varied
from support.models import TOKENS, as_floats, tiny
from support.ranks import on_ranks, run_command
from support.selection import quick_and_slow
from torch.distributed.fsdp import fully_shard

from tpquant import full_state_dict, load, parallelize, quantize_, quantize_for_training_, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EVERY_LAYER = {"target_modules": "all-linear"}
ADAPTERS = {
    "lora": ("llama", EVERY_LAYER),
    "packed": ("phi3", EVERY_LAYER),
    "conv1d": ("gpt2", EVERY_LAYER | {"fan_in_fan_out": True}),
    "a trained head": ("llama", EVERY_LAYER | {"modules_to_save": ["lm_head"]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    "a tied head": ("llama", {"target_modules": ["q_proj", "lm_head"]}),
    "an embedding": ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
}


def base(kind="lora"):
    return tiny(ADAPTERS[kind][0], num_hidden_layers=1)


def adapted(model, kind="lora", size=0.02):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **ADAPTERS[kind][1]))
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            parameter.data.normal_(std=size)
    return model.eval()


def on_floats(kind, preset):
    return adapted(as_floats(quantize_(base(kind), preset), base(kind)), kind)


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("quantize", [quantize_, quantize_for_training_])
def test_the_adapters_whole_effect_is_kept(kind, quantize, tmp_path):
    expected = on_floats(kind, "int4")(TOKENS).logits
    assert (expected - quantize_(base(kind), "int4")(TOKENS).logits).abs().max() > 0.003
    merged = adapted(quantize(base(kind), "int4"), kind).merge_and_unload()
    assert_close(merged(TOKENS).logits, expected)
    merged.save_pretrained(tmp_path)
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, merged(TOKENS).logits)


SHARDED = ["lora", "packed", "conv1d", "a trained head", "a tied head"]


@on_ranks(3, slow=[4])
@pytest.mark.parametrize("kind", quick_and_slow(["packed"], SHARDED))
def test_sharded(mesh, kind, tmp_path):
    expected = adapted(quantize_(base(kind), "int4-exact"), kind).merge_and_unload().requires_grad_()
    model = parallelize(adapted(quantize_(base(kind), "int4-exact"), kind), mesh)
    model(TOKENS, labels=TOKENS).loss.backward()
    model.zero_grad()
    merged = model.merge_and_unload().requires_grad_()
    assert_same_state(full_state_dict(merged), expected.state_dict())
    assert_close(merged(TOKENS).logits, on_floats(kind, "int4-exact")(TOKENS).logits, 1e-4)
    for each in (merged, expected):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_close_gradients(merged, expected)
    save(merged, tmp_path)
    torch.distributed.barrier(mesh.get_group())
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, expected(TOKENS).logits)


@on_ranks(slow=[(2, 2)])
@pytest.mark.parametrize("with_tp", [False, True])
def test_under_fsdp(mesh, with_tp):
    model = adapted(quantize_(base(), "int4-exact"))
    fully_shard((parallelize(model, mesh["tp"]) if with_tp else model).get_base_model(), mesh=mesh["dp"])
    assert_close(model.merge_and_unload()(TOKENS).logits, on_floats("lora", "int4-exact")(TOKENS).logits, 1e-4)


@on_ranks(2)
def test_float_shards_merge_and_unmerge_an_adapter_that_has_never_run(mesh):
    def with_adapter(model, seed):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["up", "down"], init_lora_weights=False))

    model = with_adapter(parallelize(MLP(8, 41), mesh, {"up": "colwise", "down": "rowwise"}), mesh.get_local_rank())
    expected = with_adapter(MLP(8, 41), 0)
    for step in ("merge_adapter", "unmerge_adapter"):
        for each in (model, expected):
            getattr(each, step)()
        assert_same_state(full_state_dict(model), expected.state_dict())
        assert_close(model(varied(3, 8)), expected(varied(3, 8)))


@pytest.mark.parametrize("quantize", [quantize_, quantize_for_training_])
def test_a_merge_into_layers_that_stay_quantized_is_refused(quantize):
    model = adapted(quantize(base(), "int4"))
    before = model(TOKENS).logits
    for merge in (model.merge_adapter, model.get_base_model().model.layers[0].mlp.up_proj.merge):
        with pytest.raises(NotImplementedError, match="would round much of the adapter's effect away"):
            merge()
    assert_equal(model(TOKENS).logits, before)
    assert_same_state(model.unload().state_dict(), quantize(base(), "int4").state_dict())


def test_half_precision_is_kept_unless_it_would_lose_the_adapter():
    assert adapted(quantize_(base().bfloat16())).merge_and_unload().dtype == torch.bfloat16
    model = adapted(quantize_(base().bfloat16()), size=0.003)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    before, change = layer.base_layer.weight.dequantize(), layer.get_delta_weight("default")
    with pytest.warns(UserWarning, match="is in float32, since half precision would keep only"):
        merged = model.merge_and_unload()
    assert_close(merged.model.layers[0].mlp.up_proj.weight - before, change, 1e-3)


@pytest.mark.parametrize("write", [save, lambda model, folder: model.save_pretrained(folder)])
def test_a_command_rounds_a_merged_model_only_when_told_to(tmp_path, write):
    merged = adapted(quantize_(base(), "int8-exact")).merge_and_unload()
    write(merged, tmp_path / "merged")
    refused = run_command("convert", tmp_path / "merged", tmp_path / "out")
    assert refused.returncode and "would round part of that away" in " ".join(refused.stderr.split())
    assert not (tmp_path / "out").exists()
    assert "would round part of that away" in " ".join(run_command("plan", tmp_path / "merged").stderr.split())
    assert run_command("convert", tmp_path / "merged", tmp_path / "out", "--quant", "none").returncode == 0
    assert_same_state(load(tmp_path / "out").state_dict(), merged.state_dict())

    write(adapted(base()).merge_and_unload(), tmp_path / "of floats")
    assert run_command("convert", tmp_path / "of floats", tmp_path / "int8").returncode == 0
