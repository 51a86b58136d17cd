"""A fresh pickle holds only names that are promised to last, so that moving code breaks no stored file."""

import io
import pickle

import peft
import pytest
import torch
import transformers
from support.helpers import assert_equal
from support.models import TOKENS, tiny
from support.pickles import STABLE_NAMES, names_in, pickled
from support.ranks import on_ranks
from torch import nn

import tpquant
from tpquant import pickling
from tpquant.parallel.styles.base import Style
from tpquant.parallel.styles.layers import LayerStyle


def check(model, expected, inputs=TOKENS):
    saved = pickled(model)
    assert not (unstable := names_in(saved) - STABLE_NAMES), unstable
    assert not (missing := {f"tpquant.pickling {name}" for name in expected.split()} - names_in(saved)), missing
    outputs = [each(inputs) for each in (torch.load(io.BytesIO(saved), weights_only=False), model)]
    assert_equal(*(getattr(output, "logits", output) for output in outputs))


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def test_every_stable_name_opens_and_is_written_again():
    assert tpquant.TransformersConfig
    for name in STABLE_NAMES:
        value = pickle.loads(f"c{name.replace(' ', chr(10))}\n.".encode())
        assert names_in(pickled(value)) == {name}
    assert len(pickling.NAMES) == len(STABLE_NAMES) - 1


def test_every_style_has_a_stable_name():
    def subclasses(cls):
        return [cls, *(inner for subclass in cls.__subclasses__() for inner in subclasses(subclass))]

    styles = [cls for cls in subclasses(Style) if cls.__module__.startswith("tpquant") and cls is not LayerStyle]
    assert len(styles) >= 20 and names_in(pickled(styles)) <= STABLE_NAMES


@pytest.mark.parametrize(
    "family, recipe, expected",
    [
        ("llama", "tensorwise", "Float8Linear check_logits"),
        ("mixtral", "int4-exact", "StraightThrough experts_forward Invariant"),
        ("gemma2", "int8-exact", "embedding_forward fixed_rotary with_positions with_boundaries"),
    ],
)
def test_a_model_that_trains(family, recipe, expected):
    model = tpquant.quantize_for_training_(tiny(family), recipe)
    check(model if recipe == "tensorwise" else tpquant.invariant_(model), expected)


def test_models_that_were_loaded(tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    tiny("llama").save_pretrained(tmp_path / "float")
    assert names_in(pickled(load(tmp_path / "float"))) == set()
    model = load(tmp_path / "float", quantization_config=tpquant.TransformersConfig("int4-exact"))
    check(model, "Quantizer")
    model.save_pretrained(tmp_path / "quantized")
    check(load(tmp_path / "quantized"), "Quantizer")
    check(tpquant.load(tmp_path / "quantized"), "")


@on_ranks(2)
def test_sharded_models(mesh):
    model = tpquant.invariant_(tpquant.parallelize(tpquant.quantize_(tiny("phi3"), "int8-exact"), mesh, "auto"))
    check(model, "restore_site Watch begin_call generate GatherAttentions Invariant")
    check(tpquant.parallelize(tiny("mixtral"), mesh, expert_parallel=True), "WholeExperts")
    check(tpquant.parallelize(with_lora(tiny("llama")), mesh), "SplitDropout")
    check(with_lora(tpquant.parallelize(tiny("llama"), mesh)), "follow_now")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    check(tpquant.parallelize(encoder, mesh, "auto"), "MultiheadAttention do_nothing zero_padding", torch.ones(1, 3, 8))

    state = pickled(model.state_dict())
    assert names_in(state) == {"tpquant.tensor.quantized restore", "tpquant.pickling restore_shard"}
    model.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
