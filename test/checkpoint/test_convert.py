"""`tpquant convert` never harms or drops a part of its source."""

from pathlib import Path

import peft
import pytest
import tokenizers
import torch
from support.helpers import assert_close, assert_equal, assert_same_state
from support.models import TOKENS, tiny
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import tpquant
from tpquant.cli.convert import convert


def small():
    return tiny("llama", num_hidden_layers=1)


def with_adapter(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_alpha=64))


def test_the_source_is_not_a_destination_by_any_name(tmp_path, monkeypatch):
    tpquant.save(small(), floats := tmp_path / "floats")
    before = (floats / "model.safetensors").read_bytes()
    (tmp_path / "link").symlink_to("floats")
    (tmp_path / "links").mkdir()
    for file in floats.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    adapted = with_adapter(small())
    adapted.peft_config["default"].base_model_name_or_path = str(floats)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in ("floats", "link", "links", "adapter"):
        for destination in (floats, tmp_path / "link", tmp_path / "new/../floats", Path("~/floats")):
            with pytest.raises(ValueError, match="would replace its own source"):
                convert(source, destination, "int4")
    convert("floats", floats / "int4", "int4")
    (tmp_path / "outer").mkdir()
    floats = floats.rename(tmp_path / "outer/floats")
    for _ in range(2):  # the second replaces a checkpoint that has its source inside
        convert("outer/floats", Path("outer"), "int8")
    assert (floats / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("apart", [False, True])
@torch.no_grad()
def test_an_adapter_comes_along(apart, tmp_path):
    small().save_pretrained(base := tmp_path / "base")
    adapted = with_adapter(AutoModelForCausalLM.from_pretrained(base))
    adapted.save_pretrained(source := tmp_path / "adapter" if apart else base)
    convert(str(source), tmp_path / "out", "int8")
    expected = with_adapter(tpquant.quantize_(small()))(TOKENS).logits
    assert_equal(tpquant.load(tmp_path / "out")(TOKENS).logits, expected)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits, expected, 1e-4)
    tpquant.save(small(), tmp_path / "out")
    assert_equal(tpquant.load(tmp_path / "out")(TOKENS).logits, small()(TOKENS).logits)


def test_calibration_runs_the_adapter(tmp_path):
    small().save_pretrained(source := tmp_path / "source")
    with_adapter(AutoModelForCausalLM.from_pretrained(source)).save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(32))))
    convert(str(source), tmp_path / "out", "int4", calibration=tmp_path / "text.txt")
    converted = tpquant.load(tmp_path / "out")
    adapted, bare = (
        tpquant.quantize_(model, "int4", calibration=[torch.arange(32)[None]])
        for model in (tpquant.load(source), small())
    )
    assert_same_state(converted.state_dict(), adapted.state_dict())
    ours, without = (model.model.layers[0].self_attn.o_proj.weight.dequantize() for model in (converted, bare))
    assert not torch.equal(ours, without)
