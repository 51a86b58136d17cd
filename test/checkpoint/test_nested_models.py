"""Models under int4-exact: which weights are nested, and how they are stored."""

import json

import pytest
import safetensors
import torch
import transformers
from support.helpers import MLP, assert_equal, assert_same_state, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import QuantizedTensor, quantize_

NESTED = "int4-exact"


def opened(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def version_of(folder):
    with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
        return file.metadata()["tpquant_version"]


@pytest.mark.parametrize("tied", quick_and_slow([False], [False, True]))
@torch.no_grad()
def test_the_head_is_int8_however_the_model_is_quantized(tied, tmp_path):
    def floats():
        return tiny("llama", num_hidden_layers=1, tie_word_embeddings=tied)

    floats().save_pretrained(tmp_path / "floats")
    model = quantize_(floats(), NESTED)
    assert_equal(model.lm_head.weight.qdata, QuantizedTensor.from_float(floats().lm_head.weight, "int8").qdata)
    assert model.model.layers[0].mlp.up_proj.weight.format.is_nested

    tpquant.save(model, tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["quant_method"] == "tpquant"
    assert version_of(tmp_path / "saved") == "3"
    for other in (
        tpquant.load(tmp_path / "floats", config=NESTED),
        tpquant.load(tmp_path / "saved", config=NESTED),
        opened(tmp_path / "floats", quantization_config=tpquant.TransformersConfig(NESTED)),
        opened(tmp_path / "saved"),
    ):
        assert_same_state(other.state_dict(), model.state_dict())
    assert_equal(tpquant.quantize_for_training_(floats(), NESTED)(TOKENS).logits, model(TOKENS).logits)

    tpquant.save(quantize_(floats(), "int8-exact"), tmp_path / "wide")
    with pytest.raises(ValueError, match="not as 'int4-exact'"):
        tpquant.load(tmp_path / "wide", config=NESTED)


def test_a_layer_that_is_tied_to_an_embedding_is_a_head():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 50))
    model[2].weight = model[0].weight
    quantize_(model, NESTED)
    assert [layer.weight.format.is_nested for layer in model] == [False, True, False]


@on_ranks(3)
@torch.no_grad()
def test_a_rank_with_no_inputs_finishes_the_same_sums(mesh, tmp_path):
    """It holds no group, and so none of the row scales."""
    plan, x = {"up": "colwise", "down": "rowwise"}, varied(5, 70)
    expected = quantize_(MLP(70, 2), NESTED)
    tpquant.save(tpquant.parallelize(quantize_(MLP(70, 2), NESTED), mesh, plan), tmp_path)
    loaded = tpquant.load(tmp_path, mesh, model=MLP(70, 2), plan=plan)
    trainer = tpquant.quantize_for_training_(tpquant.parallelize(MLP(70, 2), mesh, plan), NESTED)
    assert_same_state(tpquant.full_state_dict(loaded), expected.state_dict())
    for model in (loaded, trainer):
        assert_equal(model(x), expected(x))
