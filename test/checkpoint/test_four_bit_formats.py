"""4-bit checkpoints that other libraries packed, and ours as other libraries open them."""

import itertools
import json
import warnings
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from support import other_writers as other
from support.helpers import INT4_IN_UNITS, assert_close, assert_equal, assert_same_state, varied
from support.models import TOKENS, tiny
from support.other_writers import edit_config, edit_tensors
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import Int4Config, QuantizedTensor, full_state_dict
from tpquant.checkpoint.io.safetensors_reader import Entry

WRITERS = {
    **{name: (other.write_compressed_tensors, name) for name in ("W4A16", "W4A16_ASYM", "MXFP4A16", "NVFP4")},
    "gptq v1": (other.write_gptq, "gptq"),
    "gptq v2": (other.write_gptq, "gptq_v2"),
    "gptq, one group": (other.write_gptq, "gptq", -1),
    "gptq v1, desc_act": (other.write_gptq, "gptq", 64, True),
    "gptq v2, desc_act": (other.write_gptq, "gptq_v2", 64, True),
    "awq": (other.write_awq,),
    "gpt-oss": (other.write_gpt_oss,),
    "modelopt": (other.write_modelopt,),
    "torchao packed": (other.write_torchao_int4, "packed"),
    "torchao unpacked": (other.write_torchao_int4, "unpacked"),
}
WARNINGS = {"NVFP4": "4-bit activations", "modelopt": "4-bit activations"}
UP = "model.layers.0.mlp.up_proj."


def with_values(folder, values):
    """The float model of a checkpoint's config, with its float weights and these."""
    model = tpquant.load(folder)
    for name, value in values.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, nn.Parameter(value.contiguous()))
    return model


@pytest.mark.parametrize("kind", WRITERS)
def test_loads_without_requantizing(kind, tmp_path):
    write, *arguments = WRITERS[kind]
    expected, _ = write(tmp_path, *arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = tpquant.load(tmp_path)
    said = {str(warning.message) for warning in caught if "tpquant" in warning.filename or __file__ == warning.filename}
    wanted = [text for key, text in WARNINGS.items() if key in kind]
    assert len(said) == len(wanted) and all(text in said.pop() for text in wanted), said

    state = model.state_dict()
    assert expected and {name for name, value in state.items() if isinstance(value, QuantizedTensor)} == expected.keys()
    for name, values in expected.items():
        assert_equal(state[name].dequantize(), values)
    with torch.no_grad():
        assert_close(model(TOKENS).logits, with_values(tmp_path, expected)(TOKENS).logits, 1e-4)
    tpquant.save(model, tmp_path / "again")
    assert_same_state(tpquant.load(tmp_path / "again").state_dict(), state)


# Each packs its codes along another dim, or in another order.
@pytest.fixture(params=quick_and_slow(["W4A16_ASYM", "gptq v1, desc_act", "awq", "gpt-oss"], WRITERS))
def written(request, tmp_path):
    write, *arguments = WRITERS[request.param]
    write(tmp_path, *arguments)
    return tmp_path


@on_ranks(3)
def test_each_rank_loads_its_shard_and_saves_it_again(mesh, written):
    whole, sharded = tpquant.load(written), tpquant.load(written, mesh)
    assert_same_state(full_state_dict(sharded), whole.state_dict())
    with torch.no_grad():
        assert_close(sharded(TOKENS).logits, whole(TOKENS).logits, 1e-4)
    tpquant.save(sharded, written / "again")
    assert_same_state(tpquant.load(written / "again").state_dict(), whole.state_dict())


@pytest.fixture(params=quick_and_slow([other.write_modelopt], [other.write_awq]))
def experts(request, tmp_path):
    torch.save(request.param(tmp_path, "mixtral")[0], tmp_path / "oracle.pt")
    return tmp_path


@on_ranks(3)
def test_experts_are_stacked_with_their_own_scales(mesh, experts):
    expected = torch.load(experts / "oracle.pt")
    for expert_parallel in (False, True):
        tpquant.save(tpquant.load(experts, mesh, expert_parallel=expert_parallel), experts / "again")
        state = tpquant.load(experts / "again").state_dict()
        for stack, parts in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
            names = [[f"model.layers.0.block_sparse_moe.experts.{e}.{part}.weight" for part in parts] for e in range(4)]
            values = torch.stack([torch.cat([expected[name] for name in expert]) for expert in names])
            assert_equal(state[f"model.layers.0.mlp.experts.{stack}"].dequantize(), values)


def test_experts_may_have_biases_of_zeros_and_no_others(tmp_path):
    """GPTQ's packers give one to every layer, and transformers renames Mixtral's."""
    other.write_gptq(tmp_path, "gptq", family="mixtral")
    assert isinstance(tpquant.load(tmp_path).model.layers[0].mlp.experts.down_proj, QuantizedTensor)
    edit_tensors(tmp_path, {"model.layers.0.block_sparse_moe.gate.bias": torch.ones(4)})
    with pytest.raises(ValueError, match="holds weights that this MixtralForCausalLM does not use"):
        tpquant.load(tmp_path)


@pytest.fixture
def gptq(tmp_path):
    other.write_gptq(tmp_path, "gptq")
    return tmp_path


@on_ranks(2)
def test_a_rank_reads_only_its_slice(mesh, gptq):
    read, sizes = Entry.read, {}

    def counted(entry, ranges=None):
        sizes[entry.name] = sizes.get(entry.name, 0) + (values := read(entry, ranges)).numel()
        return values

    with mock.patch.object(Entry, "read", counted):
        tpquant.load(gptq, mesh)
    stored = load_file(gptq / "model.safetensors")
    for layer, part in itertools.product(["gate", "up", "down"], ["qweight", "qzeros", "scales"]):
        name = f"model.layers.0.mlp.{layer}_proj.{part}"
        assert sizes[name] == stored[name].numel() // 2


def test_compressed_tensors_with_reordered_groups(tmp_path):
    other.write_compressed_tensors(tmp_path, "W4A16")
    scale, plain = load_file(tmp_path / "model.safetensors")[UP + "weight_scale"], tpquant.load(tmp_path).state_dict()
    codes = (plain[UP + "weight"].dequantize() / scale.repeat_interleave(128, 1)).round()
    groups = torch.randperm(256) // 128
    edit_tensors(tmp_path, {UP + "weight_g_idx": groups.int()})
    weight = tpquant.load(tmp_path).state_dict()[UP + "weight"]
    assert_equal(weight.dequantize(), codes * scale[:, groups])
    assert weight.scale.shape == scale.shape


@pytest.mark.parametrize(
    ("write", "file", "wrapped"),
    [
        (lambda folder: other.write_gptq(folder, "gptq"), "quantize_config.json", False),
        (other.write_modelopt, "hf_quant_config.json", True),
    ],
)
@pytest.mark.filterwarnings("ignore:this checkpoint asks for")
def test_a_scheme_in_a_file_of_its_own(write, file, wrapped, tmp_path):
    write(tmp_path)
    expected, scheme = tpquant.load(tmp_path).state_dict(), scheme_in(tmp_path)
    del scheme["quant_method"]
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / file).write_text(json.dumps({"quantization": scheme} if wrapped else scheme))
    assert_same_state(tpquant.load(tmp_path).state_dict(), expected)


def scheme_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("scheme", "changes", "error", "message"),
    [
        ({"bits": 3}, {}, NotImplementedError, "3-bit weights"),
        ({"checkpoint_format": "marlin"}, {}, NotImplementedError, "layout 'marlin'"),
        ({"quant_method": "awq", "version": "GEMV"}, {}, NotImplementedError, "layout 'gemv'"),
        ({"quant_method": "bitsandbytes"}, {}, NotImplementedError, "'bitsandbytes'"),
        ({"quant_algo": "W4A8_AWQ"}, {}, NotImplementedError, "W4A8_AWQ"),
        (
            {},
            {"qzeros": torch.zeros(4, 16).int()},
            NotImplementedError,
            r"up_proj.qweight in \S+ is not packed as eight",
        ),
        ({}, {"qzeros": torch.zeros(4, 64).int()}, NotImplementedError, "has zero points; tpquant reads symmetric 8"),
        ({}, {"qzeros": None}, ValueError, r"has no \S+up_proj.qzeros"),
        ({}, {"g_idx": torch.full((256,), 4).int()}, ValueError, "must name one of 4 groups"),
        ({}, {"scales": torch.full((4, 256), torch.nan).half()}, ValueError, r"scales in \S+ holds NaN"),
    ],
)
def test_what_cannot_be_read_is_named(gptq, scheme, changes, error, message):
    edit_config(gptq, quantization_config=scheme_in(gptq) | scheme)
    edit_tensors(gptq, {UP + name: value for name, value in changes.items()})
    with pytest.raises(error, match=message):
        tpquant.load(gptq)


@pytest.mark.parametrize("kind", ["packed", "unpacked"])
def test_torchaos_int4_in_memory(kind, tmp_path):
    model = nn.Sequential(nn.Linear(64, 10, bias=False))
    tensor, values = other.torchao_int4(varied(10, 64), kind)
    model[0].weight = nn.Parameter(tensor, requires_grad=False)
    tpquant.save(model, tmp_path)
    assert_equal(tpquant.load(tmp_path, model=nn.Sequential(nn.Linear(64, 10, False)))[0].weight.dequantize(), values)


@pytest.mark.parametrize(
    "config", ["int4", INT4_IN_UNITS, "mxfp4", "nvfp4", Int4Config("row", symmetric=True)], ids=str
)
def test_plain_transformers_opens_what_we_save(config, tmp_path):
    model = tpquant.quantize_(tiny("llama").bfloat16(), config)
    tpquant.save(model, tmp_path)
    assert scheme_in(tmp_path)["quant_method"] == "compressed-tensors"
    assert_same_state(tpquant.load(tmp_path).state_dict(), model.state_dict())
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        assert_close(opened(TOKENS).logits, model(TOKENS).logits, 0.06)
    theirs, ours = (each.get_submodule(UP[:-1]).weight for each in (opened, model))
    assert_equal(theirs.detach(), ours.dequantize())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_int4_takes_under_4_point_8_bits_and_only_it_needs_version_2(family, tmp_path):
    for preset, version in [("int8", "1"), ("int4", "2")]:
        model = tpquant.quantize_(tiny(family), preset, lambda module, name: ".mlp." in name)
        tpquant.save(model, tmp_path)
        with safe_open(tmp_path / "model.safetensors", "pt") as file:
            assert file.metadata()["tpquant_version"] == version
    weights = [value for value in model.parameters() if isinstance(value, QuantizedTensor)]
    on_disk = [value for name, value in load_file(tmp_path / "model.safetensors").items() if "weight_" in name]
    for parts in (on_disk, [part for weight in weights for part in weight.parts()]):
        assert 4 < 8 * sum(part.nbytes for part in parts) / sum(weight.numel() for weight in weights) <= 4.8
