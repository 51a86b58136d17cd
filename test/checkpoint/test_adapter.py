"""A peft adapter among a checkpoint's files, with `from_pretrained` as the oracle."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.helpers import assert_close, assert_equal, assert_same_state
from support.mock_hub import mock_hub
from support.models import TOKENS, tiny
from support.ranks import on_ranks

import tpquant

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
LORA = {"target_modules": "all-linear", "r": 4}
ADAPTERS = {
    "lora": ("llama", peft.LoraConfig(**LORA)),
    "a head to train": ("qwen2", peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"], bias="all")),
    "embeddings": ("llama", peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])),
    "dora": ("llama", peft.LoraConfig(**LORA, use_dora=True)),
    "conv1d": ("gpt2", peft.LoraConfig(**LORA, fan_in_fan_out=True)),
    "experts": ("mixtral", peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])),
    "ia3": ("llama", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
}


def write_adapter(folder, kind="lora", base=None):
    """With no `base` to name, the model is written into the same folder."""
    family, config = ADAPTERS[kind]
    if base is None:
        tiny(family).save_pretrained(folder)
    model = peft.get_peft_model(tiny(family), config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    model.save_pretrained(folder)
    edit_adapter_config(folder, base_model_name_or_path=base and str(base))
    return folder


def edit_adapter_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same_model(actual, expected):
    assert_same_state(actual.state_dict(), expected.state_dict())
    assert [weight.requires_grad for weight in actual.parameters()] == [
        weight.requires_grad for weight in expected.parameters()
    ]
    assert_equal(actual(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize("kind", [kind for kind in ADAPTERS if kind != "dora"])
def test_an_adapter_in_the_folder_is_applied(tmp_path, kind):
    write_adapter(tmp_path, kind)
    assert_same_model(loaded := tpquant.load(tmp_path), from_pretrained(tmp_path))
    assert (loaded(TOKENS).logits - tiny(ADAPTERS[kind][0])(TOKENS).logits).abs().max() > 0.1
    assert_same_model(tpquant.load(tmp_path, dtype=torch.bfloat16), from_pretrained(tmp_path, dtype=torch.bfloat16))


def test_dora_is_as_peft_loads_it(tmp_path):
    expected = peft.PeftModel.from_pretrained(tiny("llama"), write_adapter(tmp_path, "dora"))
    assert_equal(tpquant.load(tmp_path)(TOKENS).logits, expected(TOKENS).logits)


def test_on_a_model_that_was_built_beforehand(tmp_path):
    write_adapter(tmp_path)
    assert_same_model(tpquant.load(tmp_path, model=tiny("llama", initializer_range=0.5)), from_pretrained(tmp_path))


def test_a_generator_runs_it(tmp_path):
    expected = from_pretrained(write_adapter(tmp_path)).generate(TOKENS[:1], max_new_tokens=4)[0, -4:]
    (completion,) = tpquant.Generator(tpquant.load(tmp_path)).generate(TOKENS[:1].tolist(), max_new_tokens=4)
    assert list(completion.token_ids) == expected.tolist()


@pytest.fixture(params=["lora", pytest.param("conv1d", marks=pytest.mark.slow)])
def adapted(request, tmp_path):
    return write_adapter(tmp_path, request.param)


@on_ranks(2, slow=[3])
def test_sharded_and_quantized(mesh, adapted):
    assert_close(tpquant.load(adapted, mesh)(TOKENS).logits, from_pretrained(adapted)(TOKENS).logits, 1e-4)
    expected = tpquant.parallelize(tpquant.quantize_(from_pretrained(adapted), "int8-exact"), mesh)
    assert_equal(tpquant.load(adapted, mesh, "int8-exact")(TOKENS).logits, expected(TOKENS).logits)


def test_an_adapter_alone_leads_to_its_base(tmp_path):
    tpquant.save(tpquant.quantize_(tiny("llama")), tmp_path / "int8")
    tiny("llama").save_pretrained(tmp_path / "float")
    expected = from_pretrained(write_adapter(tmp_path / "a", base=tmp_path / "float"))
    assert_same_model(tpquant.load(tmp_path / "a"), expected)
    with mock_hub(tmp_path / "cache") as hub:
        hub.listing = False
        hub.publish("someone/base", tmp_path / "float")
        hub.publish("someone/adapter", write_adapter(tmp_path / "b", base="someone/base"))
        tiny("llama", initializer_range=0.5).save_pretrained(tmp_path / "b")  # which transformers passes over
        assert_same_model(tpquant.load("someone/adapter"), from_pretrained("someone/adapter"))
        assert_same_model(tpquant.load("someone/adapter"), expected)
    edit_adapter_config(tmp_path / "a", base_model_name_or_path=str(tmp_path / "int8"))
    assert_same_model(tpquant.load(tmp_path / "a"), tpquant.quantize_(expected))
    edit_adapter_config(tmp_path / "a", base_model_name_or_path="/no/base")
    with pytest.raises(FileNotFoundError, match=r"is a peft adapter, whose base .* no folder /no/base"):
        tpquant.load(tmp_path / "a")


def drop_a_weight(folder):
    tensors = {name: value.clone() for name, value in load_file(folder / "adapter_model.safetensors").items()}
    save_file(dict(list(tensors.items())[1:]), folder / "adapter_model.safetensors")


REFUSED = {
    "a pickle": (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "loads no pickle"),
    "a missing weight": (drop_a_weight, r"it lacks \S+lora_A"),
    "an unused weight": (lambda f: edit_adapter_config(f, target_modules=["q_proj"]), "nothing would use"),
    "another rank": (lambda f: edit_adapter_config(f, r=5), r"has the shape \[4, 384\], not \[5, 384\]"),
    "pissa": (lambda f: edit_adapter_config(f, init_lora_weights="pissa"), "changes the base's weights"),
    "prompt tuning": (
        lambda f: peft.PromptTuningConfig(num_virtual_tokens=2).save_pretrained(f),
        "only within a PeftModel",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_applied_is_refused(tmp_path, case):
    change, message = REFUSED[case]
    change(write_adapter(tmp_path))
    model = tiny("llama")
    with pytest.raises((OSError, ValueError, NotImplementedError), match=message):
        tpquant.load(tmp_path, model=model)
    assert_same_model(model, tiny("llama"))
