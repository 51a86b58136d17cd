"""`load` against `from_pretrained` on the same folder."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.architectures import every_architecture, tiny_model
from support.helpers import assert_equal, assert_same_state
from support.models import TOKENS, real_tokenizer, tiny

import tpquant
from tpquant.checkpoint.hf import matching
from tpquant.checkpoint.hf.checkpoint import open_checkpoint
from tpquant.checkpoint.io.file_names import WEIGHTS
from tpquant.checkpoint.io.hub import HubOptions, open_repository
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.nn import modules
from tpquant.sharding.region import Region


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def ties_of(model):
    return {frozenset(slot.fqn for slot in slots) for slots in modules.slots_by_parameter(model)}


def assert_same_model(actual, expected):
    assert type(actual) is type(expected) and ties_of(actual) == ties_of(expected)
    assert {type(value) for value in tensors_of(actual).values()} <= {torch.Tensor, torch.nn.Parameter}
    assert_equal(tensors_of(actual), tensors_of(expected))  # dtypes too


def assert_loads_like_transformers(folder, model_class=transformers.AutoModelForCausalLM, dtype=None):
    expected = model_class.from_pretrained(folder, dtype=dtype)
    assert_same_model(tpquant.load(folder, dtype=dtype), expected)
    return expected


def sources_in(folder, dtype=None):
    return matching.build_model(open_checkpoint(open_repository(folder, HubOptions())), dtype).sources


def edit_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in fields.items() if value != "absent"}))


def edit_tensors(folder, change):
    tensors = {name: value.clone() for name, value in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


@every_architecture(
    "T5ForConditionalGeneration", "Mamba2ForCausalLM", "OlmoHybridForCausalLM", "Qwen3VLMoeForConditionalGeneration"
)
def test_every_architecture(class_name, model_type, tmp_path):
    model = tiny_model(class_name, model_type)
    model.save_pretrained(tmp_path)
    _, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), f"transformers does not read back its own files: {report}"
    expected = assert_loads_like_transformers(tmp_path, type(model), torch.float16)
    weights, tensors = sources_in(tmp_path, torch.float16), tensors_of(expected)
    names = [name for name in weights if name in tensors and tensors[name].ndim]
    assert names
    for name in names:
        whole = tensors[name].detach()
        box = tuple(((n // 3, n // 2), (n // 2 + 1, n)) if n > 1 else ((0, n),) for n in whole.shape)
        assert_equal(weights[name].read(box).to(whole.dtype), Region(whole.shape, box, ()).take(whole))


@pytest.mark.parametrize("family", ["mixtral", "olmo_hybrid"])
def test_fused_weights_are_still_read_a_slice_at_a_time(family, tmp_path):
    model = tiny("mixtral") if family == "mixtral" else tiny_model("OlmoHybridForCausalLM", family)
    model.save_pretrained(tmp_path)
    with mock.patch.object(Entry, "read", autospec=True, side_effect=Entry.read) as read:
        sources = sources_in(tmp_path)
        assert not read.called
        name = next(
            name for name in tensors_of(model) if name not in load_file(tmp_path / WEIGHTS) and "head" not in name
        )
        stored = sources[name]
        part = stored.read((((1, 2),), *(((0, size),) for size in stored.shape[1:])))
    assert sum(Entry.read(*call.args).numel() for call in read.call_args_list) == part.numel()


def test_a_stored_head_wins_over_a_config_that_says_tied(tmp_path):
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    expected = assert_loads_like_transformers(tmp_path)
    assert expected.lm_head.weight is not expected.model.embed_tokens.weight
    assert_same_model(tpquant.load(tmp_path, model=tiny("llama")), expected)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    expected = assert_loads_like_transformers(tmp_path)
    assert expected.lm_head.weight is expected.model.embed_tokens.weight


@pytest.mark.slow
def test_flan_t5_answers():
    loaded = tpquant.load("google/flan-t5-small")
    assert_same_model(loaded, transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small"))
    tokenizer = real_tokenizer("google/flan-t5-small")
    prompt = tokenizer("Translate to German: My name is Arthur", return_tensors="pt")
    assert "Arthur" in tokenizer.decode(tpquant.quantize_(loaded).generate(**prompt)[0])


def test_with_no_dtype_in_the_config_the_weights_decide(tmp_path):
    tiny("llama").bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, dtype="absent")
    assert assert_loads_like_transformers(tmp_path).dtype == torch.bfloat16


def test_a_model_that_was_built_beforehand_gets_the_same_conversions(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    blank = tiny("mixtral", initializer_range=0.5)
    assert_same_state(tpquant.load(tmp_path, model=blank).state_dict(), tiny("mixtral").state_dict())


def test_a_users_own_class_gets_the_same_conversions(tmp_path):
    class Encoder(transformers.MixtralPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model = transformers.MixtralModel(config)
            self.post_init()

    tiny("mixtral").save_pretrained(tmp_path)
    loaded = tpquant.load(tmp_path, model=Encoder(tiny("mixtral").config))
    assert_same_state(loaded.model.state_dict(), tiny("mixtral").model.state_dict())


def test_what_old_files_hold_beside_weights_is_passed_over(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    extras = {
        "step": torch.ones(2, 2, dtype=torch.uint32),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(8, 8),
        "model.layers.0.self_attn.bias": torch.ones(1, 1, 8, 8),
        "model.layers.0.self_attn.masked_bias": torch.tensor(-1e4),
        "v_head.summary.weight": torch.ones(1, 96),
    }
    edit_tensors(tmp_path, lambda tensors: tensors | extras)
    assert_loads_like_transformers(tmp_path)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertModel"])
def test_another_tasks_head_is_passed_over(name, tmp_path):
    config = transformers.BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=[name])
    assert_loads_like_transformers(tmp_path, getattr(transformers, name))


def test_layers_for_multi_token_prediction_are_passed_over(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=1, num_nextn_predict_layers=1)
    assert_loads_like_transformers(tmp_path)


@pytest.mark.parametrize(
    ("stored", "changes", "unused"),
    [
        ({}, {"num_hidden_layers": 1}, r"model\.layers\.1\..* and 6 more"),
        ({}, {"num_hidden_layers": 1, "architectures": ["LlamaModel"]}, r"\S*layers\.1\."),
        ({"attention_bias": True}, {"attention_bias": False}, r"\S+k_proj\.bias"),
    ],
)
def test_a_config_that_leaves_weights_out_is_refused(stored, changes, unused, tmp_path):
    tiny("llama", **stored).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"does not use: {unused}"):
        tpquant.load(tmp_path)


def test_a_module_of_the_users_own_must_use_every_weight(tmp_path):
    save_file({"weight": torch.ones(2, 2), "lora.weight": torch.ones(2, 2)}, tmp_path / "own.safetensors")
    with pytest.raises(ValueError, match=r"Linear does not use: lora\.weight\."):
        tpquant.load(tmp_path / "own.safetensors", model=torch.nn.Linear(2, 2, bias=False))


def test_generation_settings_in_an_old_config(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, repetition_penalty=1.5)
    expected = assert_loads_like_transformers(tmp_path).generation_config
    assert tpquant.load(tmp_path).generation_config == expected and expected.repetition_penalty == 1.5


def test_a_config_for_this_version_of_transformers(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "config.4.0.0.json").write_bytes((tmp_path / "config.json").read_bytes())
    edit_config(tmp_path, configuration_files=["config.4.0.0.json"], rms_norm_eps=0.5)
    assert tpquant.load(tmp_path).config.rms_norm_eps == assert_loads_like_transformers(tmp_path).config.rms_norm_eps


@pytest.mark.parametrize("config", [None, "int8", "fp8-block"])
def test_layers_that_share_a_weight_share_it_again(config, tmp_path):
    model = tiny("llama", tie_word_embeddings=False)
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    tpquant.save(tpquant.quantize_(model, config) if config else model, tmp_path)
    loaded = tpquant.load(tmp_path)
    assert ties_of(loaded) == ties_of(model) and not loaded.config.tie_word_embeddings
    assert_equal(loaded(TOKENS).logits, model(TOKENS).logits)
