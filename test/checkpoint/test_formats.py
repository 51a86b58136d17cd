"""Checkpoints that other libraries quantized. They write the files, and their dequantizers are the oracle."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import assert_close, assert_equal, assert_same_state
from support.models import TOKENS
from support.other_writers import source, write_compressed_tensors, write_fine_grained, write_gptq, write_torchao
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import QuantizedTensor, full_state_dict

WRITERS = {
    **{
        name: (write_compressed_tensors, name) for name in ("W8A8", "W8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8")
    },
    "fine-grained": (write_fine_grained,),
    "gptq v1": (write_gptq, "gptq", 64, False, "llama", 8),
    "gptq v2": (write_gptq, "gptq_v2", -1, False, "llama", 8),
    "torchao int8": (write_torchao, "Int8WeightOnlyConfig"),
    "torchao int8 dynamic": (write_torchao, "Int8DynamicActivationInt8WeightConfig"),
    "torchao fp8": (write_torchao, "Float8WeightOnlyConfig"),
}
WEIGHT_ONLY = ("W8A16", "gptq v1", "gptq v2", "torchao int8", "torchao fp8")


@pytest.mark.parametrize("kind", WRITERS)
def test_loads_without_requantizing(kind, tmp_path):
    write, *arguments = WRITERS[kind]
    expected, logits = write(tmp_path, *arguments)
    model = tpquant.load(tmp_path)
    state = model.state_dict()
    assert expected and {name for name, value in state.items() if isinstance(value, QuantizedTensor)} == expected.keys()
    for name, values in expected.items():
        assert_equal(state[name].dequantize(), values)
        assert (state[name].format.activations is None) == (kind in WEIGHT_ONLY)
    if logits is not None:  # the same activation rules, except that int8 is divided by 127 and not 127.5
        assert_close(model(TOKENS).logits, logits, 0.08 if kind == "W8A8" else 1e-4)
    tpquant.save(model, tmp_path / "again")
    assert_same_state(tpquant.load(tmp_path / "again").state_dict(), state)


@pytest.fixture(params=quick_and_slow(["W8A16", "FP8", "fine-grained", "torchao int8"], WRITERS))
def written(request, tmp_path):
    write, *arguments = WRITERS[request.param]
    write(tmp_path, *arguments)
    return tmp_path


@on_ranks(3)
def test_each_rank_loads_its_shard_and_saves_it_again(mesh, written):
    whole, sharded = tpquant.load(written), tpquant.load(written, mesh)
    assert_same_state(full_state_dict(sharded), whole.state_dict())
    assert_close(sharded(TOKENS).logits, whole(TOKENS).logits, 0.05)
    tpquant.save(sharded, written / "again")
    assert_same_state(tpquant.load(written / "again").state_dict(), whole.state_dict())


@pytest.fixture
def experts(tmp_path):
    torch.save(write_fine_grained(tmp_path, "mixtral")[0], tmp_path / "oracle.pt")
    return tmp_path


@on_ranks(2)
def test_quantized_experts_are_stacked(mesh, experts):
    expected, state = torch.load(experts / "oracle.pt"), full_state_dict(tpquant.load(experts, mesh))
    for stack, parts in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
        names = [[f"model.layers.0.block_sparse_moe.experts.{e}.{part}.weight" for part in parts] for e in range(4)]
        values = torch.stack([torch.cat([expected[name] for name in expert]) for expert in names])
        assert_equal(state[f"model.layers.0.mlp.experts.{stack}"].dequantize(), values)


def ragged(folder, **changes):
    """192 rows with two scales are 128 and 64, which no library's dequantizer gets right."""
    tensors = {
        "0.weight": torch.ones(192, 130).to(torch.float8_e4m3fn),
        "0.weight_scale_inv": torch.tensor([[1.0, 2], [3, 4]]).bfloat16(),
    }
    folder.mkdir(exist_ok=True)
    save_file(
        {name: value for name, value in (tensors | changes).items() if value is not None}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    return {"path_or_hub_id": folder, "model": nn.Sequential(nn.Linear(130, 192, False, "meta"))}


@on_ranks(2)
def test_ragged_blocks(mesh, tmp_path):
    loaded = tpquant.load(**ragged(tmp_path / str(mesh.get_local_rank())), mesh=mesh, plan={"0": "colwise"})
    expected = torch.tensor([[1.0] * 128 + [2] * 2] * 128 + [[3.0] * 128 + [4] * 2] * 64)
    assert_equal(full_state_dict(loaded)["0.weight"].dequantize(), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight_scale_inv": None}, r"0\.weight in \S+ is quantized, but the checkpoint has no 0\.weight_scale_inv"),
        ({"0.weight_scale_inv": torch.ones(2, 1)}, r"weight_scale_inv in \S+ has shape \[2, 1\]"),
        ({"0.weight_scale_inv": torch.full((2, 2), torch.inf)}, "holds NaN or infinity"),
        ({"0.weight": torch.full((192, 130), torch.nan).to(torch.float8_e4m3fn)}, "holds NaN or infinity"),
    ],
)
def test_damaged_scales_and_codes_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        tpquant.load(**ragged(tmp_path, **changes))


def test_a_quantized_checkpoint_is_never_rounded_again(tmp_path):
    assert tpquant.load(**ragged(tmp_path), config="fp8-block")[0].weight.block_size == (128, 128)
    with pytest.raises(ValueError, match="already quantized"):
        tpquant.load(**ragged(tmp_path), config="int8")


@pytest.mark.parametrize(
    ("scheme", "weights", "message"),
    [
        ("W4A16", {"num_bits": 2, "strategy": "channel"}, "2-bit weights"),
        ("W8A8", {"num_bits": 8, "strategy": "channel", "symmetric": False}, "zero points"),
    ],
)
def test_unsupported_schemes_are_refused_by_name(tmp_path, scheme, weights, message):
    write_compressed_tensors(tmp_path, scheme, weights)
    with pytest.raises(NotImplementedError, match=message):
        tpquant.load(tmp_path)


def test_reordered_groups_are_refused(tmp_path):
    write_compressed_tensors(tmp_path, "W8A16")
    tensors = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        tensors | {"model.layers.0.mlp.up_proj.weight_g_idx": torch.zeros(256).int()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(NotImplementedError, match="reordered groups"):
        tpquant.load(tmp_path)


def test_reordered_groups_of_8_bit_gptq_are_refused(tmp_path):
    write_gptq(tmp_path, "gptq", desc_act=True, bits=8)
    with pytest.raises(NotImplementedError, match="reordered groups"):
        tpquant.load(tmp_path)


@pytest.mark.parametrize("place", ["frozen", "compression_config", "text_config"])
def test_compressed_tensors_wherever_its_config_stands(place, tmp_path):
    write_compressed_tensors(tmp_path, "FP8_DYNAMIC")
    expected, fields = tpquant.load(tmp_path).state_dict(), json.loads((tmp_path / "config.json").read_text())
    scheme = fields.pop("quantization_config")
    fields |= {
        "frozen": {"quantization_config": scheme | {"quantization_status": "frozen"}},
        "compression_config": {"compression_config": scheme},
        "text_config": {"text_config": {"quantization_config": scheme}},
    }[place]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert_same_state(tpquant.load(tmp_path, model=source()).state_dict(), expected)
    if place != "text_config":  # which a Llama does not have
        assert_same_state(tpquant.load(tmp_path).state_dict(), expected)


@on_ranks(2)
def test_static_experts_share_the_largest_input_scale(mesh, tmp_path):
    folder = tmp_path / str(mesh.get_local_rank())
    with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 would write
        source("mixtral").save_pretrained(folder)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for number, name in enumerate(sorted(name for name in tensors if ".experts." in name), 1):
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale": scale, name.replace("weight", "input_scale"): torch.tensor(number / 64)}
        expected[name.partition(".experts.")[2]] = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
    (folder / "config.json").write_text(json.dumps(fields))
    model = tpquant.load(folder, mesh)
    gate_up = full_state_dict(model)["model.layers.0.mlp.experts.gate_up_proj"]
    assert gate_up.format.static_scale == 12 / 64
    assert_equal(gate_up.dequantize()[2], torch.cat([expected["2.w1.weight"], expected["2.w3.weight"]]))
    assert_close(model(TOKENS).logits, tpquant.load(folder)(TOKENS).logits, 0.05)
