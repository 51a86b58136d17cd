"""Float checkpoints, as transformers and safetensors write them."""

import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import MLP, assert_close, assert_equal, assert_same_state, assert_same_weight, varied
from support.models import FAMILIES, TOKENS, prefill_and_decode, tiny
from support.ranks import on_ranks
from support.selection import quick_and_slow
from torch import nn

import tpquant
from tpquant import full_state_dict, parallelize, quantize_
from tpquant._support.torch_private import local_tensor
from tpquant.checkpoint.io.safetensors_reader import Entry


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("float")
    for family in FAMILIES:
        tiny(family).save_pretrained(root / family, max_shard_size="500KB")
    return root


@pytest.fixture
def folder(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model", max_shard_size="500KB")
    return tmp_path / "model"


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def file_of(folder, name):
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]


@on_ranks(3)
@pytest.mark.parametrize("family", quick_and_slow(["phi3", "mixtral"], FAMILIES))
def test_equals_quantizing_and_then_sharding(mesh, saved, family):
    for preset, dtype in [("int8-exact", torch.bfloat16), ("fp8-block", None)]:
        loaded = tpquant.load(saved / family, mesh, preset, dtype)
        expected = tiny(family)
        for parameter in expected.parameters():  # as from_pretrained does, which keeps buffers in float32
            parameter.data = parameter.data.to(dtype)
        parallelize(quantize_(expected, preset), mesh)
        for ours, theirs in zip(loaded.parameters(), expected.parameters(), strict=True):
            assert_same_weight(local_tensor(ours.detach()), local_tensor(theirs.detach()))
        assert_equal(prefill_and_decode(loaded), prefill_and_decode(expected))


def test_with_no_arguments_it_is_the_float_model(saved):
    loaded = tpquant.load(str(saved / "llama"))
    assert not loaded.training and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_equal(loaded(TOKENS).logits, tiny("llama")(TOKENS).logits)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_whatever_mode_torch_is_in(saved, mode):
    with mode():
        loaded = tpquant.load(saved / "mixtral")
    with torch.no_grad():
        assert_equal(loaded(TOKENS).logits, tiny("mixtral")(TOKENS).logits)


def users_module():
    return nn.Sequential(MLP(8, 40), nn.BatchNorm1d(8)).eval()


@on_ranks(2)
def test_fills_a_users_own_module(mesh, tmp_path):
    source, path = users_module(), tmp_path / f"weights{mesh.get_local_rank()}.safetensors"
    source[1].running_mean += 1
    save_file(source.state_dict(), path)
    plan = {"0.up": "colwise", "0.down": "rowwise"}
    loaded = tpquant.load(path, mesh, "int8-exact", model=users_module().to("meta"), plan=plan)
    assert_same_state(full_state_dict(loaded), quantize_(source, "int8-exact").state_dict())
    assert_equal(loaded(varied(3, 8)), source(varied(3, 8)))


@on_ranks(2)
def test_a_module_is_as_it_was_if_reading_fails(mesh, tmp_path):
    model, x, path = users_module(), varied(3, 8), tmp_path / f"weights{mesh.get_local_rank()}.safetensors"
    parameters, expected, plan = list(model.parameters()), model(x), {"0.up": "colwise", "0.down": "rowwise"}
    save_file(model.state_dict() | {"0.down.weight": torch.full((8, 40), torch.nan)}, path)
    with pytest.raises(ValueError, match="holds NaN"):
        tpquant.load(path, mesh, "int8-exact", torch.bfloat16, model=model, plan=plan)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert_equal(model(x), expected)
    save_file(model.state_dict(), path)
    assert_close(tpquant.load(path, mesh, model=model, plan=plan)(x), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": 2}, "DeviceMesh"),
        ({"config": torch.bfloat16}, "pass dtype=torch.bfloat16"),
        ({"dtype": torch.int8}, "To quantize, pass config="),
        ({"model": "llama"}, "takes an nn.Module"),
        ({"filter_fn": lambda module, name: True}, "needs a config"),
        ({"compress": True}, "needs a mesh"),
        ({"plan": "auto"}, "needs a mesh"),
        ({"subfolder": "absent"}, "has no subfolder 'absent'"),
    ],
)
def test_bad_arguments(saved, arguments, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        tpquant.load(saved / "llama", **arguments)


def test_a_filter_must_agree_with_a_quantized_checkpoint(saved, tmp_path):
    def is_mlp(module, name):
        return ".mlp." in name

    tpquant.save(model := tpquant.load(saved / "llama", config="int8", filter_fn=is_mlp), tmp_path)
    assert_same_state(tpquant.load(tmp_path, config="int8", filter_fn=is_mlp).state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="not as filter_fn has it"):
        tpquant.load(tmp_path, config="int8", filter_fn=lambda module, name: "proj" in name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_windows_saves_them(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same_state(tpquant.load(folder).state_dict(), tiny("llama").state_dict())


NAME = "model.layers.1.mlp.down_proj.weight"


def rewrite(folder, change):
    tensors = load_file(file_of(folder, NAME))
    tensors = {name: value.clone() for name, value in tensors.items()}
    change(tensors)
    save_file(tensors, file_of(folder, NAME))


def index(folder, target):
    edit_json(folder / "model.safetensors.index.json", lambda value: value["weight_map"].update({NAME: str(target)}))


def link_outside(folder):
    outside = file_of(folder, NAME).rename(folder.parent / "outside.safetensors")
    file_of(folder, NAME).symlink_to(outside)


def only_a_pickle(folder):
    for path in folder.glob("model*"):
        path.unlink()
    torch.save({}, folder / "pytorch_model.bin")


def repeat_bytes(folder):
    content = file_of(folder, NAME).read_bytes()
    file_of(folder, NAME).write_bytes(content[:20_000] + content[20_000 - 4096 :])


def overlap_two_tensors(folder):
    content = file_of(folder, NAME).read_bytes()
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    header["alias"] = header[NAME]
    text = json.dumps(header).encode()
    file_of(folder, NAME).write_bytes(len(text).to_bytes(8, "little") + text + content[8 + size :])


def dangle(path):
    path.unlink()
    path.symlink_to("gone")


DAMAGE = {
    "truncated": (lambda f: os.truncate(file_of(f, NAME), 5000), r"safetensors is cut short: model\.\S+ ends past"),
    "no header": (lambda f: os.truncate(file_of(f, NAME), 20), "cut short within its header"),
    "missing file": (lambda f: file_of(f, NAME).unlink(), r"safetensors is missing; it holds model\."),
    "missing tensor": (lambda f: rewrite(f, lambda t: t.pop(NAME)), rf"safetensors does not hold {NAME}"),
    "more layers": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(num_hidden_layers=3)),
        r"no tensor model\.layers\.2",
    ),
    "wrong shape": (
        lambda f: rewrite(f, lambda t: t.update({NAME: torch.ones(3, 3)})),
        rf"{NAME} in \S+ has shape \[3, 3\]",
    ),
    "bare codes": (lambda f: rewrite(f, lambda t: t.update({NAME: t[NAME].to(torch.int8)})), "no scale or scheme"),
    "NaN on one rank": (lambda f: rewrite(f, lambda t: t[NAME][0, -1:].fill_(torch.nan)), rf"{NAME} in \S+ holds NaN"),
    "parent folder": (lambda f: index(f, "../x.safetensors"), "outside its folder"),
    "absolute path": (lambda f: index(f, file_of(f, NAME)), "outside its folder"),
    "link": (link_outside, "outside its folder"),
    "pickle": (only_a_pickle, "loads no pickle"),
    "bad JSON": (lambda f: (f / "config.json").write_text("{"), r"config\.json is not valid JSON"),
    "remote code": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(model_type="x", auto_map={})),
        "trust_remote_code",
    ),
    "repeated bytes": (repeat_bytes, r"safetensors is damaged: .*not fully covered"),
    "overlap": (overlap_two_tensors, r"safetensors is damaged: .*offset"),
    "dangling link": (lambda f: dangle(file_of(f, NAME)), r"safetensors is a link to gone, which does not exist"),
    "dangling config": (lambda f: dangle(f / "config.json"), r"config\.json is a link to gone"),
    "deep JSON": (lambda f: (f / "config.json").write_text("[" * 100_000), r"config\.json is nested more than 64"),
    "huge JSON": (lambda f: os.truncate(f / "config.json", 1 << 30), r"config\.json is larger than 128 MiB"),
    "list of files": (
        lambda f: edit_json(f / "model.safetensors.index.json", lambda index: index.update(weight_map=["a"])),
        r"index\.json needs a weight_map",
    ),
    "endless layers": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(num_hidden_layers=10**9)),
        "num_hidden_layers of 1,000,000,000, but tpquant takes at most 2,048",
    ),
    "vast layers": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(intermediate_size=10**12)),
        r"gate_proj\.weight in \S+ has shape \[384, 96\]",
    ),
    "wrong type": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(hidden_size="wide")),
        r"(?s)cannot read \S+config\.json.*hidden_size",
    ),
    "unknown activation": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(hidden_act="SILU")),
        r"cannot build a LlamaForCausalLM from \S+config\.json: KeyError\('SILU'\)",
    ),
    "another method": (
        lambda f: edit_json(f / "config.json", lambda c: c.update(quantization_config={"quant_method": "hqq"})),
        "'hqq'",
    ),
}


@pytest.fixture(params=DAMAGE)
def damaged(request, folder):
    damage, message = DAMAGE[request.param]
    damage(folder)
    return folder, message


@on_ranks(2)
def test_damage_is_named_on_every_rank(mesh, damaged):
    with pytest.raises((ValueError, OSError, NotImplementedError), match=damaged[1]):
        tpquant.load(damaged[0], mesh, "int8")


@on_ranks(2)
def test_a_folder_that_one_rank_lacks_raises_on_both(mesh, saved):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        tpquant.load(saved / ["llama", "absent"][mesh.get_local_rank()], mesh)


@on_ranks(2)
def test_a_whole_tensor_that_one_rank_cannot_read_raises_on_both(mesh, saved):
    def read(entry, ranges=None, real=Entry.read):
        if mesh.get_local_rank() and entry.name == "model.norm.weight":
            raise OSError("the disk has failed")
        return real(entry, ranges)

    with mock.patch.object(Entry, "read", read), pytest.raises(OSError, match="the disk has failed"):
        tpquant.load(saved / "llama", mesh)


def test_the_hub_caches_links_are_followed(folder, tmp_path):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/1234", tmp_path / "models--a--b/blobs"
    snapshot.mkdir(parents=True), blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert_same_state(tpquant.load(snapshot).state_dict(), tiny("llama").state_dict())
