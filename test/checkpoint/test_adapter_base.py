"""An adapter's folder loads on the base that it was trained on. The oracle is the model that saved it."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import other_writers
from support.helpers import CONFIGS, assert_close, assert_equal, assert_same_state
from support.models import TOKENS, real_tokenizer, tiny
from support.ranks import on_ranks, run_command
from support.selection import quick_and_slow

import tpquant
from tpquant import load, quantize_, quantize_for_training_
from tpquant.cli import common
from tpquant.cli.convert import convert
from tpquant.cli.plan import plan
from tpquant.formats.configs import block_of, config_of, format_of, resolve
from tpquant.tensor.queries import stored_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS = "adapter_model.safetensors"


def saved_base(folder, family="llama", **overrides):
    tiny(family, num_hidden_layers=1, **overrides).save_pretrained(folder / "base")
    return folder / "base"


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)


def write_adapter(base, folder, **options):
    """Returns the transformers model with the adapter in it."""
    model = peft.get_peft_model(base, lora(**options))
    model.save_pretrained(folder)
    return model.get_base_model().eval()


def assert_same_model(actual, expected):
    assert_same_state(tpquant.full_state_dict(actual), expected.state_dict())
    assert_equal(actual(TOKENS).logits, expected(TOKENS).logits)


def test_every_config_is_known_by_its_format():
    for config in map(resolve, CONFIGS):
        assert config_of(format_of(config), block_of(config)) == config


def only_mlps(module, name):
    return name.endswith(("up_proj", "down_proj"))


CASES = {
    "a wider head": ("llama", {"config": "int4-exact"}, {}),
    "conv1d": ("gpt2", {"config": tpquant.Int8Config((16, 32))}, {"fan_in_fan_out": True}),
    "experts": ("mixtral", {"config": "nvfp4"}, {"target_modules": ["q_proj"]}),
    "a filter": ("llama", {"config": "mxfp8", "filter_fn": only_mlps}, {}),
    "an adapted head": ("llama", {"config": "int4"}, {"target_modules": ["q_proj", "lm_head"]}),
    "a trained head": ("qwen2", {"config": "int4"}, {"modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_base_is_quantized_as_it_was(case, tmp_path):
    family, loading, adapter = CASES[case]
    trained = write_adapter(load(saved_base(tmp_path, family), **loading), tmp_path / "adapter", **adapter)
    assert_same_model(load(tmp_path / "adapter"), trained)


@pytest.mark.parametrize("case", quick_and_slow(["a trained head"], CASES))
@pytest.mark.parametrize("quant", quick_and_slow([None], ["int8", "none"]))
def test_plan_counts_the_adapter_and_reads_no_base_weights(case, quant, tmp_path, capsys):
    family, loading, adapter = CASES[case]
    write_adapter(load(saved_base(tmp_path, family), **loading), tmp_path / "adapter", **adapter)
    loaded = load(tmp_path / "adapter", config=quant)
    (tmp_path / "base/model.safetensors").unlink()
    plan(str(tmp_path / "adapter"), quant, tp=1, as_json=True)
    assert json.loads(capsys.readouterr().out)["bytes_per_rank"] == [sum(map(stored_bytes, loaded.parameters()))]


@pytest.mark.parametrize(("then", "now"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_codes_are_the_same_in_another_dtype(then, now, tmp_path):
    trained = write_adapter(load(saved_base(tmp_path), None, "int8", then), tmp_path / "adapter")
    assert_same_state(load(tmp_path / "adapter", dtype=now).lm_head.state_dict(), trained.lm_head.to(now).state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_base_and_the_adapter_have_the_dtypes_of_training(dtype, tmp_path):
    tiny("llama", num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "base")
    base = load(tmp_path / "base", None, "int8-exact", dtype)
    trained = write_adapter(base, tmp_path / "adapter", modules_to_save=["norm"])
    convert(str(tmp_path / "adapter"), tmp_path / "converted")
    for folder, config in (("adapter", None), ("adapter", "int8-exact"), ("converted", None)):
        assert_same_model(loaded := load(tmp_path / folder, config=config), trained)
        assert {x.dtype for name, x in loaded.named_parameters() if "lora_" in name} == {torch.float32}


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("quantize", [quantize_, quantize_for_training_])
def test_peft_does_not_round_an_adapted_head_again(family, quantize, tmp_path):
    def base(quantize):
        return quantize(load(tmp_path / "base"), "int4")

    saved_base(tmp_path, family)
    trained = write_adapter(base(quantize_), tmp_path / "adapter", target_modules=["lm_head", "embed_tokens"])
    loaded = peft.PeftModel.from_pretrained(base(quantize), tmp_path / "adapter")
    assert_equal(loaded(TOKENS).logits, trained(TOKENS).logits)
    (stock := base(quantize_)).load_adapter(tmp_path / "adapter")
    assert_same_model(stock, trained)
    state = load_file(tmp_path / "adapter" / WEIGHTS)  # other values are still taken
    peft.set_peft_model_state_dict(loaded, {name: x * 0 for name, x in state.items()})
    assert not loaded(TOKENS).logits.any()


STRAIGHT_THROUGH = {
    "a trained head": ("llama", {"modules_to_save": ["lm_head"]}),
    "all stacks": ("mixtral", {}),
    "one stack": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}),
}


@pytest.mark.parametrize("case", STRAIGHT_THROUGH)
def test_a_straight_through_base_trains_an_adapter_as_a_quantized_one_does(case, tmp_path):
    family, options = STRAIGHT_THROUGH[case]
    base = saved_base(tmp_path, family)
    trained = peft.get_peft_model(quantize_for_training_(load(base), "int4"), lora(**options))
    trained(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad.any() for x in trained.parameters() if x.requires_grad)
    torch.optim.SGD(trained.parameters(), lr=0.1).step()
    trained.save_pretrained(tmp_path / "adapter")
    for loaded in (
        peft.PeftModel.from_pretrained(load(base, config="int4"), tmp_path / "adapter"),
        load(tmp_path / "adapter"),
    ):
        assert_close(loaded(TOKENS).logits, trained(TOKENS).logits)


READING_THE_WEIGHT = {
    "DoRA": lambda: lora(use_dora=True),
    "trainable_token_indices": lambda: lora(trainable_token_indices=[5]),
    "hra": lambda: peft.HRAConfig(target_modules=["q_proj"]),
}


@pytest.mark.parametrize(
    ("method", "quantize"),
    [(method, quantize_for_training_) for method in READING_THE_WEIGHT]
    + [("DoRA", quantize_), ("trainable_token_indices", quantize_)],
)
def test_adapters_that_read_a_rounded_weight_are_refused(method, quantize):
    def base():
        return tiny("llama", num_hidden_layers=1, tie_word_embeddings=True)

    def adapt(model):
        return peft.get_peft_model(model, READING_THE_WEIGHT[method]())

    for first, second in ((quantize_as := lambda model: quantize(model, "int4"), adapt), (adapt, quantize_as)):
        model = first(base())
        before = {name: x.requires_grad for name, x in model.named_parameters()}, model(TOKENS).logits
        with pytest.raises(NotImplementedError, match=rf"{method} .* Use (plain )?LoRA"):
            second(model)
        assert {name: x.requires_grad for name, x in model.named_parameters()} == before[0]
        assert_equal(model(TOKENS).logits, before[1])


def test_dora_is_not_loaded_on_quantized_weights(tmp_path):
    write_adapter(load(saved_base(tmp_path)), tmp_path / "adapter", use_dora=True)
    tpquant.save(load(tmp_path / "base", config="int8"), tmp_path / "int8")
    for base, config in (("base", "int8"), ("int8", None)):
        name_as_base(tmp_path / "adapter", tmp_path / base)
        with pytest.raises(NotImplementedError, match=r"computes with .*q_proj"):
            load(tmp_path / "adapter", config=config)


@pytest.mark.parametrize(("config", "in_place"), [("int8", False), (None, False), (None, True)])
def test_a_merged_model_is_not_the_base_that_it_came_from(config, in_place, tmp_path):
    model = peft.get_peft_model(load(saved_base(tmp_path), config=config), lora())
    merged = (model.merge_adapter(), model.unload())[1] if in_place else model.merge_and_unload()
    tpquant.save(merged, tmp_path / "merged")
    trained = write_adapter(quantize_(merged), tmp_path / "second")
    with pytest.raises(ValueError, match="name one as base_model_name_or_path"):
        load(tmp_path / "second")
    name_as_base(tmp_path / "second", tmp_path / "merged")
    assert_same_model(load(tmp_path / "second"), trained)


@pytest.fixture
def experts(tmp_path):
    write_adapter(load(saved_base(tmp_path, "mixtral"), config="int8-exact"), tmp_path / "adapter")
    return tmp_path


@on_ranks(slow=[1])
def test_an_adapter_on_experts_runs_on_a_mesh_of_one(mesh, experts):
    for config in (None, "none"):
        assert_close(
            load(experts / "adapter", mesh, config)(TOKENS).logits,
            load(experts / "adapter", None, config)(TOKENS).logits,
            1e-4,
        )


@on_ranks(3)
def test_an_adapter_on_experts_that_are_split_is_refused(mesh, experts):
    sharded = load(experts / "base", mesh, "int8-exact")
    before = sharded(TOKENS).logits
    for make in (
        lambda: load(experts / "adapter", mesh),
        lambda: load(experts / "adapter", mesh, expert_parallel=True),
        lambda: peft.PeftModel.from_pretrained(sharded, experts / "adapter"),
    ):
        with pytest.raises(NotImplementedError, match="experts is split, and has an adapter on its parameter"):
            make()
    assert_equal(sharded(TOKENS).logits, before)


def test_the_adapters_of_two_stacks_are_told_apart(experts):
    trained = peft.get_peft_model(load(experts / "base", config="int8-exact"), lora())
    for state in (trained.state_dict(), peft.get_peft_model_state_dict(trained)):
        tpquant.update_weights_(sampler := load(experts / "adapter"), state)
        assert_same_model(sampler, trained.get_base_model())


def test_a_straight_through_base_loads_quantized(tmp_path):
    trained = write_adapter(quantize_for_training_(load(saved_base(tmp_path)), "int4-exact"), tmp_path / "adapter")
    assert_equal(load(tmp_path / "adapter")(TOKENS).logits, trained(TOKENS).logits)


def test_quantizing_after_peft_leaves_what_it_trains(tmp_path):
    model = quantize_(peft.get_peft_model(load(saved_base(tmp_path, "qwen2")), lora(modules_to_save=["lm_head"])))
    assert model.get_base_model().lm_head.weight.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    assert_same_model(load(tmp_path / "adapter"), model.get_base_model())


def test_transformers_saves_the_record_too(tmp_path):
    trained = write_adapter(load(saved_base(tmp_path), config="int4"), tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same_model(load(tmp_path / "second"), trained)


@pytest.fixture
def folder(tmp_path):
    write_adapter(load(saved_base(tmp_path, "phi3"), config="int4-exact"), tmp_path / "whole")
    return tmp_path


@on_ranks(3)
def test_saved_on_ranks_and_loaded_on_others(mesh, folder):
    whole = peft.PeftModel.from_pretrained(load(folder / "base", None, "int4-exact"), folder / "whole").get_base_model()
    sharded = peft.PeftModel.from_pretrained(load(folder / "base", mesh, "int4-exact"), folder / "whole")
    sharded.save_pretrained(folder / "sharded", is_main_process=mesh.get_local_rank() == 0)
    torch.distributed.barrier(mesh.get_group())
    assert_same_model(load(folder / "sharded"), whole)
    assert_same_state(tpquant.full_state_dict(load(folder / "sharded", mesh, exact=True)), whole.state_dict())


def test_a_named_config_comes_first(tmp_path):
    base = saved_base(tmp_path)
    write_adapter(load(base, config="int4"), tmp_path / "adapter")
    floats = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_same_model(load(tmp_path / "adapter", config="none"), floats)
    assert_same_model(load(tmp_path / "adapter", config="fp8"), quantize_(floats, "fp8"))
    with pytest.raises(ValueError, match=r"trained on a base in Int4Config.*cannot be exact"):
        load(tmp_path / "adapter", exact=True)


@pytest.mark.parametrize("exact", quick_and_slow([True], [False, True]))
def test_a_quantized_checkpoint_gets_the_activations_that_it_had(exact, tmp_path):
    tpquant.save(quantize_(tiny("llama", num_hidden_layers=1), "int4"), tmp_path / "base")
    trained = write_adapter(load(tmp_path / "base", exact=exact), tmp_path / "adapter")
    assert_same_state(load(tmp_path / "adapter").state_dict(), trained.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_another_librarys_checkpoint(exact, tmp_path):
    other_writers.write_gptq(tmp_path / "base", "gptq_v2", desc_act=True)
    trained = write_adapter(load(tmp_path / "base", exact=exact), tmp_path / "adapter")
    assert_same_model(load(tmp_path / "adapter", exact=exact), trained)
    assert_same_state(load(tmp_path / "adapter").state_dict(), trained.state_dict())


def name_as_base(adapter, base):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(base)}))


def test_a_base_that_cannot_be_had_again_is_refused(tmp_path):
    base, adapter = quantize_(load(saved_base(tmp_path)), "int4", calibration=[TOKENS]), tmp_path / "adapter"
    tpquant.save(base, tmp_path / "calibrated")
    trained = write_adapter(base, adapter)
    with pytest.raises(ValueError, match=r"trained on calibrated codes.*base_model_name_or_path"):
        load(adapter)
    name_as_base(adapter, tmp_path / "calibrated")
    assert_same_model(load(adapter), trained)
    tpquant.save(load(tmp_path / "base", config="int8"), tmp_path / "int8")
    name_as_base(adapter, tmp_path / "int8")
    with pytest.raises(ValueError, match=r"trained on \S+ in uint4 with float activations, but .* is in int8"):
        load(adapter)
    for record in ('[{"element": "int8", "from_the_future": 1}]', "[3]", "{"):
        save_file(
            {k: v.clone() for k, v in load_file(adapter / WEIGHTS).items()}, adapter / WEIGHTS, {"tpquant_base": record}
        )
        with pytest.raises(ValueError, match="the metadata tpquant_base of"):
            load(adapter)


def test_the_commands_default_preset_gives_way(tmp_path):
    trained = write_adapter(load(saved_base(tmp_path), config="int4-exact"), tmp_path / "adapter")
    repository = common.fetch(str(tmp_path / "adapter"), None)
    assert_same_model(load(repository, None, common.preset_for(repository, None)), trained)
    assert type(load(repository, None, common.preset_for(repository, "none")).lm_head.weight) is torch.nn.Parameter
    convert(str(repository), tmp_path / "as trained")
    assert_same_model(load(tmp_path / "as trained"), trained)
    for preset in ("fp8", "none"):
        convert(str(repository), tmp_path / preset, preset)
        assert_same_model(load(tmp_path / preset), load(repository, config=preset))


@pytest.mark.slow
def test_generate_verify_and_plan(tmp_path):
    base = saved_base(tmp_path, vocab_size=49152, max_position_embeddings=128)
    real_tokenizer().save_pretrained(base)
    write_adapter(load(base, config="int4-exact"), tmp_path / "adapter")

    def report(command, *options):
        result = run_command(command, tmp_path / "adapter", "--tp", 2, "--json", *options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    default, named, other = (
        report("generate", "--max-new-tokens", 8, *quant) for quant in ([], ["--quant=int4-exact"], ["--quant=int8"])
    )
    assert default["token_ids"] == named["token_ids"] != other["token_ids"]
    assert default["bytes_per_rank"] == named["bytes_per_rank"]
    assert report("plan")["bytes_per_rank"] == report("plan", "--quant=int4-exact")["bytes_per_rank"]
    assert report("plan")["bytes_per_rank"] == default["bytes_per_rank"]
    assert report("verify")["runs"][0]["broken"] is None
