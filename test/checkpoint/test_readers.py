"""Each reader goes by the stored tensors, and refuses a tensor or a config key that it does not understand."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import other_writers as other
from support.helpers import assert_close, assert_equal, assert_same_state
from support.models import TOKENS
from support.other_writers import edit_config, edit_tensors
from support.selection import quick_and_slow

import tpquant

UP = "model.layers.0.mlp.up_proj."
WRITERS = {
    "compressed-tensors": lambda folder: other.write_compressed_tensors(folder, "W4A16"),
    "fp8": other.write_fine_grained,
    "gptq": lambda folder: other.write_gptq(folder, "gptq"),
    "awq": other.write_awq,
    "modelopt": other.write_modelopt,
    "gpt-oss": other.write_gpt_oss,
    "torchao": lambda folder: other.write_torchao(folder, "Int8WeightOnlyConfig"),
}


def edit_scheme(folder, **fields):
    scheme = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_config(folder, quantization_config=scheme | fields)
    return scheme | fields


def assert_loads_as(folder, expected):
    assert expected
    state = tpquant.load(folder).state_dict()
    for name, values in expected.items():
        assert_equal(state[name].dequantize(), values)


@pytest.mark.filterwarnings("ignore:this checkpoint asks for")
@pytest.mark.parametrize("kind", quick_and_slow(["compressed-tensors", "fp8", "gptq"], WRITERS))
def test_unknown_keys_and_tensors_are_refused(kind, tmp_path):
    layer = next(iter(WRITERS[kind](tmp_path)[0])).rpartition(".")[0]
    edit_scheme(tmp_path, input_shift=0.5)
    with pytest.raises(NotImplementedError, match=r"quantization_config\.input_shift = 0\.5"):
        tpquant.load(tmp_path)
    edit_scheme(tmp_path, input_shift=None)
    for name in (f"{layer}.shift", f"{layer}.smoother.weight", "model.norm.output_scale"):
        edit_tensors(tmp_path, {name: torch.ones(4)})
        with pytest.raises(NotImplementedError, match=f"does not understand {name}"):
            tpquant.load(tmp_path)
        edit_tensors(tmp_path, {name: None})


@pytest.mark.parametrize("method", ["compressed-tensors", "tpquant"])
def test_so_are_they_in_what_tpquant_wrote(method, tmp_path):
    model = tpquant.quantize_(other.source(), "int4")
    tpquant.save(model, tmp_path) if method == "compressed-tensors" else model.save_pretrained(tmp_path)
    assert edit_scheme(tmp_path, input_shift=0.5)["quant_method"] == method
    with pytest.raises(NotImplementedError, match=r"quantization_config\.input_shift = 0\.5"):
        tpquant.load(tmp_path)
    edit_scheme(tmp_path, input_shift=None)
    edit_tensors(tmp_path, {UP + "shift": torch.ones(4)})
    with pytest.raises(NotImplementedError, match=f"does not understand {UP}shift"):
        tpquant.load(tmp_path)
    edit_tensors(tmp_path, {UP + "shift": None})
    file, key = tmp_path / "model.safetensors", f"tpquant:{UP}weight"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file(tensors, file, metadata | {key: json.dumps(json.loads(metadata[key]) | {"rotation": 32})})
    with pytest.raises(NotImplementedError, match=r"up_proj\.weight\.rotation = 32"):
        tpquant.load(tmp_path)


def test_an_unknown_key_is_found_at_any_depth(tmp_path):
    other.write_compressed_tensors(tmp_path, "W8A8")
    groups = edit_scheme(tmp_path)["config_groups"]
    groups["group_0"]["input_activations"]["clip_ratio"] = 0.9
    edit_scheme(tmp_path, config_groups=groups)
    with pytest.raises(NotImplementedError, match=r"config_groups\.group_0\.input_activations\.clip_ratio"):
        tpquant.load(tmp_path)


@pytest.mark.parametrize("kind", ["gptq", pytest.param("awq", marks=pytest.mark.slow)])
def test_the_notes_that_writers_leave_are_accepted(kind, tmp_path):
    expected, _ = WRITERS[kind](tmp_path)
    config = transformers.GPTQConfig(4, group_size=64, sym=False) if kind == "gptq" else transformers.AwqConfig()
    edit_scheme(tmp_path, **config.to_dict() | {"pack_dtype": "int32", "dynamic": {"-:.*gate$": {}}, "iters": 100})
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize("other_scheme", ["W4A16_ASYM", "W8A16", pytest.param("FP8", marks=pytest.mark.slow)])
def test_overlapping_groups_go_by_the_stored_tensors(other_scheme, tmp_path):
    expected, _ = other.write_compressed_tensors(tmp_path / "both", "W4A16")
    down, _ = other.write_compressed_tensors(tmp_path / "down", other_scheme)
    folder, stored = tmp_path / "both", load_file(tmp_path / "down/model.safetensors")
    edit_tensors(folder, {name: None for name in load_file(folder / "model.safetensors") if "down_proj" in name})
    edit_tensors(folder, {name: value for name, value in stored.items() if "down_proj" in name})
    wide, narrow = (edit_scheme(tmp_path / name)["config_groups"]["group_0"] for name in ("both", "down"))
    for pattern in ("re:.*down_proj", "re:.*proj"):  # which sort before and after the other one
        groups = {"a": wide | {"targets": ["re:.*mlp.*", "Linear"]}, "b": narrow | {"targets": [pattern]}}
        edit_scheme(folder, config_groups=groups)
        assert_loads_as(folder, expected | {name: value for name, value in down.items() if "down_proj" in name})


def test_compressed_tensors_that_still_hold_floats_are_refused(tmp_path):
    expected, _ = other.write_compressed_tensors(tmp_path, "FP8_DYNAMIC")
    edit_tensors(tmp_path, {UP + "weight": expected[UP + "weight"]})
    with pytest.raises(NotImplementedError, match=r"up_proj\.weight in \S+ still holds floats"):
        tpquant.load(tmp_path)


@pytest.mark.parametrize(("method", "dims"), [("row", (1,)), ("tensor", (0, 1))])
def test_an_fp8_scale_that_divides(method, dims, tmp_path):
    def pack(weight):
        divisor = 448 / weight.abs().amax(dims, keepdim=True)
        codes = (weight * divisor).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": divisor.squeeze()}, codes.float() / divisor

    scheme = {"quant_method": "fp8", "bits": 8, "format": "float8_e4m3fn", "weight_scale_method": method}
    expected, _ = other.write_layer_by_layer(tmp_path, pack, scheme | {"weight_scale_semantics": "inverse"})
    state = tpquant.load(tmp_path).state_dict()
    for name, values in expected.items():
        assert_close(state[name].dequantize(), values, 2e-7)
    edit_scheme(tmp_path, weight_scale_semantics="logarithm")
    with pytest.raises(NotImplementedError, match="weight_scale_semantics = 'logarithm'"):
        tpquant.load(tmp_path)


def test_gptq_v1_zero_points_of_0(tmp_path):
    other.write_gptq(tmp_path / "v2", "gptq_v2")
    zeros = {name: value for name, value in load_file(tmp_path / "v2/model.safetensors").items() if "qzeros" in name}
    zeros[UP + "qzeros"][0, :3] = torch.tensor([0x12345670, 0x01000110, 0])
    edit_tensors(tmp_path / "v2", zeros)
    folder = shutil.copytree(tmp_path / "v2", tmp_path / "v1")
    edit_tensors(folder, {name: words - 0x11111111 for name, words in zeros.items()})
    edit_scheme(folder, checkpoint_format="gptq")
    with pytest.raises(ValueError, match=r"zero point of 0.*names no writer"):
        tpquant.load(folder)
    edit_scheme(folder, meta={"quantizer": ["gptqmodel:4.2.5"]})
    assert_same_state(tpquant.load(folder).state_dict(), tpquant.load(tmp_path / "v2").state_dict())


@pytest.mark.filterwarnings("ignore:this checkpoint asks for")
@pytest.mark.parametrize("kind", quick_and_slow(["gptq"], ["awq", "modelopt"]))
def test_gpt2s_layers_are_stored_with_their_outputs_first(kind, tmp_path):
    options = {"layout": "gptq"} if kind == "gptq" else {}
    expected, _ = getattr(other, f"write_{kind}")(tmp_path, family="gpt2", **options)
    reference = other.source("gpt2")
    reference.load_state_dict(expected, strict=False)
    assert any(len(set(values.shape)) == 1 for values in expected.values())  # a square one shows no wrong shape
    assert_loads_as(tmp_path, expected)
    with torch.no_grad():
        for model in (tpquant.load(tmp_path), tpquant.load(tmp_path, model=other.source("gpt2"))):
            assert_close(model(TOKENS).logits, reference(TOKENS).logits, 1e-4)
