"""transformers chooses the Hub's kernels anew whenever a model from `from_pretrained` changes its mode."""

import transformers
from support.models import tiny

import tpquant
from tpquant.nn import dispatch


def loaded(folder):
    tiny("llama", num_hidden_layers=1).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.use_kernels
    return model


def test_a_module_keeps_our_forward(tmp_path):
    model = loaded(tmp_path)
    dispatch.set_forward(model.model.norm, lambda module, x: "ours")
    assert model.train().model.norm(None) == model.eval().model.norm(None) == "ours"


def test_an_invariant_model_has_none(tmp_path):
    assert not tpquant.invariant_(loaded(tmp_path)).train().use_kernels
