"""peft's LoRA on a frozen, quantized, sharded base."""

import copy
from collections import Counter

import peft
import pytest
import torch
from support.helpers import MLP, assert_close, assert_close_gradients, assert_same_state, varied
from support.models import TOKENS, tiny
from support.plans import costs_of
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.tensor import Shard

from tpquant import comm, full_state_dict, parallelize, quantize_, save, shard
from tpquant.comm.transport import recording
from tpquant.styles import Colwise

PLAN = {"up": "colwise", "down": "rowwise"}


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


def base(preset="int8"):
    return quantize_(MLP(16, 32), preset)


@on_ranks(3, slow=[2])
@pytest.mark.parametrize(
    "preset", quick_and_slow(["int8", "int4-exact"], ["int8", "int8-exact", "fp8-block", "int4-exact"])
)
def test_adapter_gradients_match_in_either_order(mesh, preset):
    def wrap(model):
        return adapted(model, ["up", "down"], lora_dropout=0.25)

    for model in (
        parallelize(wrap(base(preset)), mesh, PLAN),
        parallelize(wrap(parallelize(base(preset), mesh, PLAN)), mesh),
    ):
        reference, outputs = wrap(base(preset)), []
        for each in (model, reference):
            torch.manual_seed(2)
            outputs.append(each(varied(2, 5, 16)))
            outputs[-1].square().sum().backward()
        assert_close(*(out.detach() for out in outputs))
        assert_close_gradients(model, reference)
        assert_same_state(full_state_dict(model), reference.state_dict())


@on_ranks(2)
def test_with_sequence_parallelism_and_compiled(mesh):
    reference, x = adapted(base(), ["up", "down"]), varied(2, 5, 16)
    plan = {"up": Colwise(input_layouts=Shard(1)), "down": "rowwise_scatter"}
    model = parallelize(copy.deepcopy(reference), mesh, plan)
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(shard(x, mesh, [Shard(1)]).to_local())
    for out in (actual, expected := reference(x)):
        out.square().sum().backward()
    assert_close(comm.all_gather(actual.detach(), mesh, 1), expected.detach())
    assert_close_gradients(model, reference)


@on_ranks(4)
@pytest.mark.parametrize("family", quick_and_slow(["phi3", "gpt2"], ["llama", "phi3", "gpt2"]))
def test_whole_models_with_their_own_plans(mesh, family):
    reference = adapted(quantize_(tiny(family, num_hidden_layers=1)))
    model = parallelize(copy.deepcopy(reference), mesh)
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_close_gradients(model, reference)


@on_ranks((2, 2))
def test_a_trained_adapter_loads_at_another_world_size(mesh, tmp_path):
    def sharded_base(on):
        return parallelize(quantize_(tiny("llama", num_hidden_layers=1)), on)

    model = parallelize(adapted(sharded_base(mesh["tp"])), mesh["tp"])
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path, is_main_process=mesh.get_rank() == 0)
    torch.distributed.barrier()
    four = torch.distributed.DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
    for loaded in (
        parallelize(peft.PeftModel.from_pretrained(sharded_base(four), tmp_path), four),
        peft.PeftModel.from_pretrained(quantize_(tiny("llama", num_hidden_layers=1)), tmp_path),
    ):
        assert_close(loaded(TOKENS).logits.detach(), model(TOKENS).logits.detach())


@on_ranks(2)
def test_ranks_with_different_seeds_get_one_adapter(mesh):
    torch.manual_seed(mesh.get_local_rank())
    model = parallelize(peft.get_peft_model(base(), peft.LoraConfig(target_modules=["up"])), mesh, PLAN)
    first, second = comm.all_gather(model.up.lora_A["default"].weight.detach()[None], mesh)
    assert torch.equal(first, second)


@on_ranks(2)
def test_other_adapters_are_refused(mesh):
    for model in (
        adapted(MLP(16, 32), ["up"], use_dora=True),
        peft.get_peft_model(base(), peft.IA3Config(target_modules=["up"], feedforward_modules=[])),
    ):
        with pytest.raises(NotImplementedError, match="up has an adapter other than plain LoRA"):
            parallelize(model, mesh, PLAN)


def test_quantizing_leaves_adapters_trainable_and_saving_refuses_them(tmp_path):
    model = quantize_(adapted(MLP(16, 32), ["up"]))
    assert [name.split(".")[-3] for name, p in model.named_parameters() if p.requires_grad] == ["lora_A", "lora_B"]
    with pytest.raises(ValueError, match="has LoRA adapters"):
        save(model, tmp_path)


@on_ranks(2, slow=[3])
@pytest.mark.parametrize("preset", quick_and_slow(["int8", "int8-exact"], ["int4-exact", None]))
@pytest.mark.parametrize("family", quick_and_slow(["llama"], ["gpt2", "phi3"]))
def test_a_plan_counts_what_an_adapter_sends(mesh, preset, family):
    model = quantize_(tiny(family), preset) if preset else tiny(family)
    without = costs_of(model, mesh.size()).transfers[1]
    model = adapted(model, fan_in_fan_out=family == "gpt2").get_base_model()
    reported = costs_of(model, mesh.size()).transfers[1]
    parallelize(model, mesh)
    with torch.no_grad(), recording() as sent:
        model(TOKENS[:1, :1])
    assert len(sent) == len(reported) > len(without)
    assert mesh.get_local_rank() or Counter(sent) == Counter(reported)


@on_ranks(slow=[2, 3])
@pytest.mark.parametrize("preset", ["int8", "int4-exact"])
def test_batched_gradients_of_the_split_layers_input(mesh, preset):
    whole, x, grads = base(preset), varied(2, 16).requires_grad_(), varied(3, 2, 16, seed=1)
    expected = torch.stack([torch.autograd.grad(whole(x), x, grad)[0] for grad in grads])
    model = parallelize(copy.deepcopy(whole), mesh, PLAN)
    assert_close(torch.autograd.grad(model(x), x, grads, is_grads_batched=True)[0], expected)
