"""What `save` labels as another library's format, opened by that library."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.architectures import NO_TEXT_FORWARD, every_architecture, tiny_model
from support.helpers import assert_close, assert_equal, assert_same_state
from support.models import tiny
from support.selection import quick_and_slow

import tpquant
from tpquant import QuantizedTensor

TOKENS = torch.tensor([[5, 100, 17, 4, 64]])


@torch.no_grad()
def logits_of(model):
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
    torch.manual_seed(0)
    return model(**inputs, use_cache=False).logits


@pytest.mark.parametrize("config", quick_and_slow([None, "int8"], [None, "int8", "fp8"]))
@every_architecture("T5ForConditionalGeneration", "Llama4ForCausalLM", "FalconForCausalLM")
def test_every_architecture(class_name, model_type, config, tmp_path):
    model = tiny_model(class_name, model_type)
    tpquant.save(tpquant.quantize_(model, config) if config else model, tmp_path)
    loaded = tpquant.load(tmp_path)
    assert_same_state(loaded.state_dict(), model.state_dict())
    expected = None if class_name in NO_TEXT_FORWARD else logits_of(model)
    if expected is not None:
        assert_equal(logits_of(loaded), expected)
    scheme = json.loads((tmp_path / "config.json").read_text()).get("quantization_config", {})
    if scheme.get("quant_method") == "tpquant":
        return
    opened, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    if expected is not None:
        assert_close(logits_of(opened), expected, 1e-3)
    floats = {name: value for name, value in model.state_dict().items() if not isinstance(value, QuantizedTensor)}
    assert_equal({name: opened.state_dict()[name] for name in floats}, floats)


@pytest.mark.parametrize("preset", ["int8", "int8-exact", "fp8-dynamic"])
def test_a_tied_model_keeps_to_what_vllm_accepts(preset, tmp_path):
    """vLLM has no FP8 embedding, takes int8 weights with float inputs only if packed, and must find each layer."""
    model = tpquant.quantize_(tiny("llama"), preset, lambda module, name: name.endswith(("lm_head", "up_proj")))
    tpquant.save(model, tmp_path)
    scheme = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (group,) = scheme["config_groups"].values()
    assert group["format"] == ("pack-quantized" if "int8" in preset else "float-quantized")
    layers = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    names = {target for target in group["targets"] if not target.startswith("re:")}
    assert names | {*scheme["ignore"]} == layers and "lm_head" in names
    assert_equal(
        load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"], model.lm_head.weight.dequantize()
    )
    loaded = tpquant.load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and loaded.config.tie_word_embeddings
    assert_same_state(loaded.state_dict(), model.state_dict())
    assert transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings is False


@pytest.mark.parametrize(
    ("preset", "embeddings"),
    [
        ("int8", False),
        ("int8", True),
        *(pytest.param(preset, False, marks=pytest.mark.slow) for preset in ("fp8-dynamic", "mxfp8", "int4-exact")),
    ],
)
@torch.no_grad()
def test_an_encoder_opens_without_being_called_and_under_a_head(preset, embeddings, tmp_path):
    """sentence-transformers calls `forward` itself, past any hook."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=128, **sizes)).eval()
    kinds = (torch.nn.Linear, torch.nn.Embedding) if embeddings else torch.nn.Linear
    tpquant.save(tpquant.quantize_(model, preset, lambda module, name: isinstance(module, kinds)), tmp_path)
    for auto in (transformers.AutoModel, transformers.AutoModelForMaskedLM):
        opened = auto.from_pretrained(tmp_path).base_model
        assert_close(opened.forward(TOKENS)[0], model(TOKENS)[0], 1e-5 if preset == "int8" else 1e-2)


@pytest.mark.parametrize("preset", ["fp8-dynamic", "fp8-block", pytest.param("int8", marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_language_model_opens_without_its_head(preset, tmp_path):
    model = tpquant.quantize_(tiny("llama", num_hidden_layers=1), preset)
    tpquant.save(model, tmp_path)
    assert_close(transformers.AutoModel.from_pretrained(tmp_path)(TOKENS)[0], model.model(TOKENS)[0], 1e-4)
