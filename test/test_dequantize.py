"""`dequantize_`, against a float model that is given the values which the codes stand for."""

import copy

import peft
import pytest
import torch
import transformers
from support import other_writers
from support.helpers import CONFIGS, MLP, assert_close, assert_close_gradients, assert_equal, assert_same_state
from support.models import TOKENS, as_floats, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.fsdp import fully_shard
from torchao import quantization as ao

import tpquant
from tpquant import dequantize_, full_state_dict, parallelize, quantize_, quantize_for_training_

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def small(family="llama"):
    return tiny(family, num_hidden_layers=1)


def assert_trains_like(model, reference):
    assert_same_state(full_state_dict(model), reference.state_dict())
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_close_gradients(model, reference)


def assert_saves_as(model, reference, folder, mesh=None):
    model.save_pretrained(folder)
    if mesh:
        torch.distributed.barrier(mesh.get_group())
    assert "quantization_config" not in (folder / "config.json").read_text()
    assert_same_state(from_pretrained(folder).state_dict(), reference.state_dict())


def test_every_format():
    for config in CONFIGS:
        expected = as_floats(model := quantize_(MLP(64, 200), config), MLP(64, 200))
        assert_same_state(dequantize_(model).state_dict(), expected.state_dict())


@on_ranks(slow=[3])
def test_every_format_in_shards(mesh):
    for config in CONFIGS:
        expected = as_floats(quantize_(MLP(64, 200), config), MLP(64, 200)).state_dict()
        sharded = parallelize(quantize_(MLP(64, 200), config), mesh, {"up": "colwise", "down": "rowwise"})
        assert_same_state(full_state_dict(dequantize_(sharded)), expected)


CASES = [(family, preset) for family in ("llama", "phi3", "gpt2", "mixtral") for preset in ("int4-exact", "fp8-block")]


@on_ranks(3, slow=[1, 4])
@pytest.mark.parametrize(
    ("family", "preset"), quick_and_slow([("llama", "int4-exact"), ("mixtral", "fp8-block")], CASES)
)
def test_a_sharded_model_trains_and_saves_as_a_float_one(mesh, family, preset, tmp_path):
    reference = as_floats(quantize_(small(family), preset), small(family))
    model = dequantize_(parallelize(quantize_(small(family), preset), mesh))
    assert len(list(model.parameters())) == len(list(reference.parameters()))  # tied weights still are
    assert_trains_like(model, reference)
    assert_saves_as(model, reference, tmp_path, mesh)


@on_ranks(slow=[(2, 2)])
def test_under_fsdp(mesh):
    reference = as_floats(quantize_(small(), "int4-exact"), small())
    model = fully_shard(parallelize(quantize_(small(), "int4-exact"), mesh["tp"]), mesh=mesh["dp"])
    with torch.no_grad():
        model(TOKENS)
    assert_trains_like(dequantize_(model), reference)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_recipe_goes_and_the_float_weights_stay(family):
    model = quantize_for_training_(small(family), "int4-exact")
    parameters = list(model.parameters())
    assert all(new is old for new, old in zip(dequantize_(model).parameters(), parameters, strict=True))
    assert_equal(model(TOKENS).logits, small(family)(TOKENS).logits)
    assert not any("forward" in vars(module) for module in model.modules())
    served = quantize_(quantize_for_training_(small(family), "int8-dynamic"), "int8-dynamic")
    expected = as_floats(served, small(family))(TOKENS).logits
    assert_equal(dequantize_(served)(TOKENS).logits, expected)


def test_an_invariant_model_stays_so():
    model = dequantize_(tpquant.invariant_(quantize_for_training_(small("mixtral"), "int8-exact")))
    assert_equal(model(TOKENS).logits, tpquant.invariant_(small("mixtral"))(TOKENS).logits)


def test_the_base_of_an_adapter_stays_frozen():
    model = dequantize_(peft.get_peft_model(quantize_(small()), peft.LoraConfig(target_modules=["q_proj"])))
    assert {name.split(".")[-3] for name, x in model.named_parameters() if x.requires_grad} == {"lora_A", "lora_B"}


@pytest.mark.parametrize("route", ["from_pretrained", "a saved model", "load", "quantize_"])
def test_transformers_dequantize(route, tmp_path):
    small().save_pretrained(tmp_path / "float")
    quantize_(small(), "int4").save_pretrained(tmp_path / "int4")
    model = {
        "from_pretrained": lambda: from_pretrained(
            tmp_path / "float", quantization_config=tpquant.TransformersConfig("int4")
        ),
        "a saved model": lambda: from_pretrained(tmp_path / "int4"),
        "load": lambda: tpquant.load(tmp_path / "int4"),
        "quantize_": lambda: quantize_(small(), "int4"),
    }[route]()
    reference = as_floats(model, small())
    assert copy.deepcopy(model).dequantize(torch.bfloat16)(TOKENS).logits.dtype == torch.bfloat16
    assert model.dequantize() is model and not getattr(model, "is_quantized", False)
    assert_trains_like(model, reference)
    assert_saves_as(model, reference, tmp_path / "again")
    with pytest.raises(ValueError, match="first quantize your model"):
        model.dequantize()


@pytest.fixture
def gptq(tmp_path):
    expected, _ = other_writers.write_gptq(tmp_path / "gptq", "gptq_v2", desc_act=True)
    torch.save(expected, tmp_path / "expected.pt")
    return tmp_path / "gptq"


@on_ranks(slow=[2])
def test_another_librarys_checkpoint_with_reordered_groups(mesh, gptq, tmp_path):
    expected = torch.load(tmp_path / "expected.pt")
    state = full_state_dict(model := dequantize_(tpquant.load(gptq, mesh)))
    assert expected
    for name, values in expected.items():
        assert_close(state[name], values, 1e-3)
    tpquant.save(model, tmp_path / "floats")
    torch.distributed.barrier(mesh.get_group())
    assert_same_state(from_pretrained(tmp_path / "floats").state_dict(), state)


def test_torchaos_tensors():
    ao.quantize_(model := MLP(32, 64), ao.Int8WeightOnlyConfig(set_inductor_config=False))
    expected = model.up.weight.dequantize()
    assert_close(dequantize_(model).up.weight.detach(), expected)
    with pytest.raises(TypeError, match=r"takes an nn\.Module"):
        dequantize_(expected)
