"""An adapter's folder loads on the base that it was trained on. The oracle is the model that saved it."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import other_writers
from support.helpers import CONFIGS, assert_equal, assert_same_state
from support.models import SMOLLM_135M, TOKENS, tiny
from support.ranks import on_ranks, run_command
from support.selection import quick_and_slow

import tpquant
from tpquant import load, quantize_, quantize_for_training_
from tpquant.cli import common
from tpquant.cli.convert import convert
from tpquant.formats.configs import block_of, config_of, format_of, resolve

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


@pytest.mark.parametrize(("then", "now"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_codes_are_the_same_in_another_dtype(then, now, tmp_path):
    trained = write_adapter(load(saved_base(tmp_path), None, "int8", then), tmp_path / "adapter")
    assert_same_state(load(tmp_path / "adapter", dtype=now).lm_head.state_dict(), trained.lm_head.to(now).state_dict())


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
    transformers.AutoTokenizer.from_pretrained(SMOLLM_135M).save_pretrained(base)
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
    assert report("verify")["runs"][0]["broken"] is None
