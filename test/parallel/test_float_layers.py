"""Layers that stay in float beside exact ones, which must not add floats across the ranks."""

import copy
import io

import peft
import pytest
import torch
from support.helpers import MLP, assert_close, assert_close_gradients, assert_equal, varied
from support.models import TOKENS, tiny
from support.pickles import STABLE_NAMES, names_in, pickled
from support.plans import plan_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn
from torch.distributed.tensor import Shard

import tpquant
from tpquant import parallelize, quantize_
from tpquant.parallel.styles import Rowwise

PLAN = {"up": "colwise", "down": "rowwise"}


def partly_float(preset="int8-exact"):
    return quantize_(MLP(16, 50), preset, lambda module, name: name == "up")


@pytest.mark.parametrize(("preset", "dim"), [("int8-exact", 0), ("int8", 1), (None, 1)])
def test_only_an_exact_model_splits_them_by_outputs(preset, dim):
    model = partly_float(preset) if preset else MLP(16, 50)
    assert plan_of(model, PLAN).resolved.layouts["down.weight"].dim == dim


@on_ranks(3, slow=[2])
@pytest.mark.parametrize("down", ["rowwise", "rowwise_scatter", Rowwise(use_local_output=False)], ids=str)
def test_they_take_and_give_what_a_rowwise_layer_does(mesh, down):
    whole, x = partly_float(), varied(2, 6, 16)
    model = parallelize(copy.deepcopy(whole), mesh, PLAN | {"down": down})
    assert model.down.weight.placements == (Shard(0),)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    out, expected = model(inputs[0]), whole(inputs[1])
    out = tpquant.comm.all_gather(out, mesh, 1) if down == "rowwise_scatter" else out
    out = out.full_tensor() if isinstance(down, Rowwise) else out
    assert_close(out, expected)
    for each in (out, expected):
        each.square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad, 1e-4)
    assert_close_gradients(model, whole)
    saved = pickled(model)
    assert names_in(saved) <= STABLE_NAMES
    assert torch.load(io.BytesIO(saved), weights_only=False).down.weight.placements == (Shard(0),)


@on_ranks(3)
@pytest.mark.parametrize("is_down_exact", [False, True])
def test_an_adapter_follows_them(mesh, is_down_exact):
    base = quantize_(MLP(16, 50), "int8-exact") if is_down_exact else partly_float()
    whole = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["down"], init_lora_weights=False))
    torch.manual_seed(0)
    for parameter in whole.base_model.model.down.lora_A.parameters(), whole.base_model.model.down.lora_B.parameters():
        nn.init.normal_(next(parameter))
    model, x = parallelize(copy.deepcopy(whole), mesh, PLAN), varied(5, 16)
    seen = []
    for each in (model, whole):
        each.base_model.model.down.lora_A["default"].register_forward_hook(lambda *call: seen.append(call[-1]))
        each(x).square().sum().backward()
    assert_equal(*seen)
    assert_close_gradients(model, whole)


@on_ranks(2)
def test_one_that_is_tied_to_an_embedding_stays_whole(mesh):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Embedding(11, 16), nn.Linear(16, 16), nn.Linear(16, 11))
    whole[2].weight = whole[0].weight
    quantize_(whole, "int8-exact", lambda module, name: name == "1")
    model = parallelize(copy.deepcopy(whole), mesh, {"0": "embedding_colwise", "1": "colwise", "2": "rowwise"})
    assert model[2].weight is model[0].weight
    outputs = [each(torch.arange(11)) for each in (model, whole)]
    assert_equal(*outputs)
    for out in outputs:
        out.square().sum().backward()
    assert_close_gradients(model, whole)


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "num_attention_heads": 6}
_EXPERTS |= {"shared_expert_intermediate_size": 72, "num_key_value_heads": 2}
MODELS = {"qwen2_moe": _EXPERTS, "gemma": {}}  # the second has fewer heads than ranks


@on_ranks(3, slow=[2])
@pytest.mark.parametrize(
    ("family", "dtype"), quick_and_slow([("qwen2_moe", torch.float32)], [("gemma", torch.bfloat16)])
)
def test_a_model_with_them_has_the_unsharded_bits(mesh, family, dtype):
    def made():
        model = tiny(family, **MODELS[family]).to(dtype)
        return quantize_(model, "int8-exact", lambda module, name: name.endswith(("q_proj", "gate_proj")))

    whole, model = tpquant.invariant_(made()), tpquant.invariant_(parallelize(made(), mesh))
    outputs = [each(TOKENS, labels=TOKENS) for each in (model, whole)]
    assert_equal(outputs[0].logits, outputs[1].logits)
    _, generated = tpquant.Generator(model)._forced_logits(TOKENS.tolist(), 4)
    assert_equal(generated, outputs[1].logits.detach()[1, -len(generated) :].to(generated.dtype))
    if dtype == torch.float32:
        for out in outputs:
            out.loss.backward()
        assert_close_gradients(model, whole)
