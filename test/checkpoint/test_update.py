import peft
import pytest
import torch
from safetensors.torch import load_file
from support.helpers import MLP, assert_equal, assert_same_state, varied
from support.models import prefill_and_decode, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers.core_model_loading import revert_weight_conversion

from tpquant import Int8Config, full_state_dict, parallelize, quantize_, update_weights_
from tpquant._support.torch_private import local_tensor

PLAN = {"up": "colwise", "down": "rowwise"}


def addresses(model):
    shards = [local_tensor(parameter.detach()) for parameter in model.parameters()]
    return [part.data_ptr() for x in shards for part in ((x.qdata, x.scale) if hasattr(x, "qdata") else (x,))]


def zeroed(model):
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["phi3"], ["llama", "phi3", "gpt2", "mixtral"]))
def test_equals_a_cold_start_in_the_same_memory(mesh, family):
    for preset in ("int8-exact", "fp8-block", "nvfp4" if family in ("phi3", "mixtral") else "int4-exact"):
        model, cold = (parallelize(quantize_(m, preset), mesh) for m in (zeroed(tiny(family)), tiny(family)))
        before = addresses(model)
        update_weights_(model, tiny(family).named_parameters())
        assert addresses(model) == before
        assert_same_state(full_state_dict(model), full_state_dict(cold))
        assert_equal(prefill_and_decode(model), prefill_and_decode(cold))


@on_ranks(2)
def test_nothing_recompiles(mesh):
    model = parallelize(quantize_(zeroed(MLP(8, 40)), "int8-exact"), mesh, PLAN)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert not compiled(varied(3, 8)).any()
        update_weights_(model, MLP(8, 40).state_dict())
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_equal(compiled(varied(3, 8)), quantize_(MLP(8, 40), "int8-exact")(varied(3, 8)))


@on_ranks(2)
def test_a_bad_update_changes_nothing(mesh):
    model, good = parallelize(quantize_(MLP(8, 40)), mesh, PLAN), {"up.weight": torch.ones(40, 8)}
    last_column = torch.ones(8, 40).index_fill(1, torch.tensor(39), torch.nan)
    for bad, message in [
        ({"nope": torch.ones(1)}, "no parameter or buffer named nope"),
        ({"down.weight": torch.ones(8, 20)}, r"down\.weight has shape \[8, 40\] unsharded"),
        ({"down.weight": last_column}, r"down\.weight holds NaN"),
        ({"down.bias": torch.ones(8)} if mesh.get_local_rank() else {}, "different names"),
    ]:
        with pytest.raises(ValueError, match=message):
            update_weights_(model, good | bad)
        assert_same_state(full_state_dict(model), quantize_(MLP(8, 40)).state_dict())


def on_disk(model):
    return revert_weight_conversion(model, {name: weight.detach() for name, weight in model.named_parameters()})


def through_one_buffer(tensors):
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


@on_ranks(3)
@pytest.mark.parametrize(
    "config",
    quick_and_slow(["int8-exact"], ["int8-exact", Int8Config("tensor"), "int4", None]),
    ids=str,
)
def test_takes_the_names_on_disk_an_expert_at_a_time(mesh, config):
    model, cold = (
        parallelize(quantize_(m, config) if config else m, mesh) for m in (zeroed(tiny("mixtral")), tiny("mixtral"))
    )
    tensors = on_disk(tiny("mixtral"))
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in tensors
    update_weights_(model, through_one_buffer(tensors))
    assert_same_state(full_state_dict(model), full_state_dict(cold))


@pytest.mark.parametrize("preset", ["int8", "fp8"])
def test_half_of_a_fused_weight_leaves_the_rest_as_it_was(preset):
    model, changed = quantize_(tiny("mixtral"), preset), tiny("mixtral")
    changed.model.layers[1].mlp.experts.gate_up_proj.data[2, :384] = varied(384, 96)
    update_weights_(model, {"model.layers.1.block_sparse_moe.experts.2.w1.weight": varied(384, 96)})
    assert_same_state(model.state_dict(), quantize_(changed, preset).state_dict())
    with pytest.raises(ValueError, match=r"no parameter or buffer named .*experts\.4\.w1"):
        update_weights_(model, {"model.layers.1.block_sparse_moe.experts.4.w1.weight": varied(384, 96)})


@on_ranks((2, 2))
@pytest.mark.parametrize("trainer", quick_and_slow(["fsdp", "tensor parallel"], ["ddp", "fsdp", "tensor parallel"]))
def test_takes_a_trainers_state_dict(mesh, trainer):
    everyone, trained = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu"), tiny("phi3")
    if trainer == "ddp":
        trained = torch.compile(torch.nn.parallel.DistributedDataParallel(trained))
    else:
        trained = fully_shard(trained, mesh=everyone) if trainer == "fsdp" else parallelize(trained, everyone)
    for sampler_mesh in (mesh["tp"], None):
        model = quantize_(zeroed(tiny("phi3")), "int8-exact")
        update_weights_(parallelize(model, sampler_mesh) if sampler_mesh else model, trained.state_dict())
        assert_same_state(full_state_dict(model), quantize_(tiny("phi3"), "int8-exact").state_dict())


def test_tied_weights_cannot_be_given_two_values():
    with pytest.raises(ValueError, match="tied in the model, but were given different values"):
        update_weights_(tiny("llama"), tiny("llama", tie_word_embeddings=False).state_dict())


def test_wrong_arguments_are_explained():
    model = torch.nn.Linear(4, 4)
    for given in (model, torch.nn.Sequential(model), model.parameters(), None):
        with pytest.raises(TypeError, match=r"pass the trained model's state_dict\(\)"):
            update_weights_(model, given)
    with pytest.raises(TypeError, match="the model to write into, not a OrderedDict"):
        update_weights_(model.state_dict(), model)


def test_a_peft_model_takes_its_bases_names_and_its_adapters():
    def adapted(seed):
        base = tiny("llama", num_hidden_layers=1, initializer_range=0.1 * seed)
        plain = {name: value.clone() for name, value in base.state_dict().items()}
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        torch.manual_seed(seed)
        return peft.get_peft_model(base, config), plain

    (sampler, _), (trained, plain) = adapted(1), adapted(2)
    trained.base_model.model.model.norm.modules_to_save["default"].weight.data *= 2
    update_weights_(sampler, plain)
    update_weights_(sampler, peft.get_peft_model_state_dict(trained))
    torch.testing.assert_close(sampler.state_dict(), trained.state_dict(), rtol=0, atol=0)


def with_adapter(wrap, seed, **options):
    """Returns an adapted model whose base is the same for every seed."""
    base = quantize_(tiny("qwen2", num_hidden_layers=1), "int4")
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["norm"]} | options)
    model = peft.get_peft_model(base, config) if wrap else (base.add_adapter(config), base)[1]
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return model


def from_the_file(trained, folder):
    trained.save_pretrained(folder)
    return load_file(folder / "adapter_model.safetensors")


PEFTS_FORMS = {
    "state_dict": lambda trained, folder: trained.state_dict(),
    "the base model's": lambda trained, folder: trained.get_base_model().state_dict(),
    "trainable": lambda trained, folder: (pair for pair in trained.named_parameters() if pair[1].requires_grad),
    "the adapter's": lambda trained, folder: peft.get_peft_model_state_dict(trained),
    "transformers' adapter's": lambda trained, folder: peft.get_peft_model_state_dict(trained.get_base_model()),
    "the file": from_the_file,
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("form", PEFTS_FORMS)
def test_each_form_that_peft_hands_out(form, tmp_path):
    for is_a_peft_model in (True, False):
        trained, sampler = with_adapter(True, 1), with_adapter(is_a_peft_model, 2)
        update_weights_(sampler, PEFTS_FORMS[form](trained, tmp_path))
        inner = sampler.get_base_model() if is_a_peft_model else sampler
        assert_same_state(inner.state_dict(), trained.get_base_model().state_dict())


@on_ranks(slow=[3])
def test_a_sharded_peft_trainers_quantized_state(mesh):
    trained, sampler = (parallelize(with_adapter(True, seed), mesh) for seed in (1, 2))
    for state in (trained.state_dict(), full_state_dict(trained)):
        update_weights_(sampler, state)
        assert_same_state(full_state_dict(sampler), with_adapter(True, 1).state_dict())


def test_doras_magnitudes_and_an_embeddings_adapter():
    def adapted(seed):
        model = peft.get_peft_model(
            tiny("qwen2"), peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], use_dora=True)
        )
        torch.manual_seed(seed)
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data.normal_()
        return model

    update_weights_(sampler := adapted(2), peft.get_peft_model_state_dict(adapted(1)))
    assert_same_state(sampler.state_dict(), adapted(1).state_dict())


def test_a_sampler_with_no_adapter_takes_merged_weights_and_drops_none():
    trained = peft.get_peft_model(tiny("llama"), peft.LoraConfig(init_lora_weights=False))
    sampler = quantize_(tiny("llama"))
    with pytest.raises(ValueError, match=r"lora_A.* add that adapter to the model"):
        update_weights_(sampler, trained.state_dict())
    with pytest.raises(ValueError, match=r"is already quantized, as .*; pass floats"):
        update_weights_(sampler, quantize_(tiny("llama"), "int4").state_dict())
    trained.merge_adapter()
    update_weights_(sampler, {name: x for name, x in trained.state_dict().items() if "lora_" not in name})
    assert_same_state(sampler.state_dict(), quantize_(trained.unload()).state_dict())
