"""With example inputs, a wrong plan is refused and named. Also what is said of weights that are left alone."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers
from support import zoo
from support.helpers import MLP, assert_close, assert_equal, varied
from support.models import TOKENS, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.distributed.tensor import Shard

import tpquant
from tpquant import QuantizedTensor, parallelize, quantize_, styles
from tpquant.parallel import checks

PAIR = {"1.0": "colwise", "1.2": "rowwise"}


class Stubborn(nn.Module):
    def forward(self, x):
        return x.reshape(*x.shape[:-1], 16)


class OwnStyle(styles.Style):
    """It splits nothing, and keeps tpquant from fitting the pair around it."""


class FailsOnOneRank(styles.Style):
    def forward(self, site, x):
        return x[..., : 3 if site.mesh.get_local_rank() else None]


def around(middle):
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 8)))


WRONG = {
    "a norm": (nn.LayerNorm(16), PAIR, r"1\.1 \(aten\.native_layer_norm.* mixes .*colwise_rep"),
    "a softmax": (nn.Softmax(-1), PAIR, r"1\.1 \(aten\._softmax.* mixes"),
    "no rowwise layer": (nn.ReLU(), {"1.0": "colwise"}, r"1\.2 fails.*outputs of 1\.0 reach 1\.2"),
    "a split output": (nn.ReLU(), {"1.2": "colwise"}, r"the model gives the shape .*colwise_rep"),
    "no sum": (nn.ReLU(), {"1.0": "local_colwise", "1.2": "local_rowwise"}, r"the model differs.*not added up"),
    "a sum too many": (nn.ReLU(), {**PAIR, "1": "gather"}, r"1 differs.*was summed"),
    "a fixed width": (Stubborn(), {**PAIR, "1.1": OwnStyle()}, r"1\.1 fails.*whole width"),
    "one rank fails": (nn.ReLU(), {**PAIR, "1.1": FailsOnOneRank()}, r"1\.2 fails once it is sharded"),
    "a partial gradient": (nn.PReLU(), {**PAIR, "1.1": OwnStyle()}, r"1\.1\.weight gets a gradient that is off"),
}


@on_ranks(2)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_plan_is_named_and_changes_nothing(mesh, name):
    middle, plan, message = WRONG[name]
    model, x = around(middle), varied(3, 8)
    before, expected = list(model.parameters()), model(x)
    with pytest.raises(ValueError, match=message):
        parallelize(model, mesh, plan, example_inputs=(x,))
    assert all(old is new and new.grad is None for old, new in zip(before, model.parameters()))
    assert_equal(model(x), expected)
    assert_close(parallelize(model, mesh, "auto", example_inputs=x)(x), expected, 1e-4)


@on_ranks(3)
@pytest.mark.parametrize(
    ("family", "preset", "dtype"),
    quick_and_slow(
        [("mixtral", "int8-exact", torch.bfloat16)],
        [
            ("llama", None, torch.bfloat16),
            ("qwen3", "fp8-dynamic", torch.float32),
            ("mixtral", "int8-exact", torch.bfloat16),
            ("gpt_oss", None, torch.float32),
        ],
    ),
)
def test_a_right_plan_passes(mesh, family, preset, dtype):
    whole = tiny(family).to(dtype)
    whole = quantize_(whole, preset) if preset else whole
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = parallelize(copy.deepcopy(whole), mesh, example_inputs={"input_ids": TOKENS})
    assert_close(model(TOKENS).logits.detach(), whole(TOKENS).logits, 0.1)


@on_ranks(2)
def test_sequence_parallel_plans_are_checked(mesh):
    model = nn.Sequential(nn.LayerNorm(8), MLP(8, 16), nn.LayerNorm(8))
    plan = {"0": "sequence_parallel", "1.up": styles.Colwise(input_layouts=Shard(1)), "1.down": "rowwise_scatter"}
    with pytest.raises(ValueError, match=r"2\.(bias|weight) gets a gradient"):
        parallelize(model, mesh, plan, example_inputs=(torch.randn(2, 5, 8),))
    parallelize(model, mesh, plan | {"2": "sequence_parallel"}, example_inputs=(torch.randn(2, 5, 8),))


@on_ranks(2)
def test_each_kind_of_block_is_checked_once(mesh):
    blocks = []
    check = checks._Comparison.check
    with mock.patch.object(checks._Comparison, "check", lambda self: blocks.append(self._block) or check(self)):
        parallelize(tiny("llama", num_hidden_layers=6), mesh, example_inputs=(TOKENS,))
    assert sorted(blocks) == ["lm_head", "model.embed_tokens", "model.layers.0.mlp", "model.layers.0.self_attn"]


@on_ranks(2)
def test_bad_examples(mesh):
    plan = {"up": "colwise", "down": "rowwise"}
    with pytest.raises(ValueError, match="fails on example_inputs even before"):
        parallelize(MLP(8, 16), mesh, plan, example_inputs=(varied(2, 5),))
    with pytest.raises(ValueError, match="takes 8 features"):
        parallelize(MLP(8, 16), mesh, "auto", example_inputs=(varied(2, 5),))
    with pytest.raises(TypeError, match="a tuple of arguments"):
        parallelize(MLP(8, 16), mesh, plan, example_inputs="text")
    with pytest.raises(ValueError, match="ranks disagree"):
        parallelize(MLP(8, 16), mesh, plan, example_inputs=[None, varied(2, 8)][mesh.get_local_rank()])


@on_ranks(2)
def test_much_that_is_left_is_named_once(mesh):
    model = nn.Sequential(*(nn.Conv1d(8, 8, 4) for _ in range(3)), MLP(8, 16))
    for change, state in [(quantize_, "in float"), (lambda model: parallelize(model, mesh, "auto"), "whole")]:
        with pytest.warns(UserWarning, match=rf"75% of this Sequential's weights stay {state}.* \* \(75%\)") as said:
            change(model)
        assert len(said) == 1


def floats_in(model):
    layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return {name.rpartition(".")[2] for name, layer in layers if not isinstance(layer.weight, QuantizedTensor)}


@pytest.mark.parametrize("route", ["quantize_", "load", "from_pretrained", "training"])
def test_routers_and_float32_modules_are_left_alone(route, tmp_path):
    llama4 = tiny("llama4_text", num_attention_heads=4, num_key_value_heads=2, intermediate_size_mlp=32)
    for model, kept in [(llama4, {"router"}), (zoo.made("t5")[0], {"wo"})]:
        model.save_pretrained(tmp_path / model.config.model_type)
        folder = tmp_path / model.config.model_type
        if route == "training":
            tpquant.quantize_for_training_(model, "rowwise")
            layers = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
            assert {name.rpartition(".")[2] for name, layer in layers if "forward" not in vars(layer)} == kept
            continue
        if route == "from_pretrained":
            model = type(model).from_pretrained(folder, quantization_config=tpquant.TransformersConfig("int8"))
        else:
            model = quantize_(model) if route == "quantize_" else tpquant.load(folder, config="int8")
        assert floats_in(model) == kept
        stacks = [weight for weight in model.parameters() if weight.ndim == 3]
        assert all(isinstance(weight, QuantizedTensor) for weight in stacks)
        assert bool(stacks) == isinstance(model, transformers.Llama4ForCausalLM)
