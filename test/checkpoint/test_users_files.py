"""`save` takes away only what an earlier checkpoint of ours put there."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
from helpers import assert_same_state
from models import tiny

import tpquant


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def with_tokenizer(folder, files):
    tiny("llama", num_hidden_layers=1).save_pretrained(folder)
    for name, text in files.items():
        (folder / name).write_text(text)
    return tpquant.load(folder, config="int8")


@pytest.mark.parametrize("over_a_checkpoint", [False, True])
def test_the_users_files_stay(over_a_checkpoint, tmp_path):
    model = with_tokenizer(tmp_path / "source", {"tokenizer.json": "theirs", "tokenizer_config.json": "{}"})
    target = tmp_path / "target"
    if over_a_checkpoint:
        with mock.patch("tpquant.checkpoint.save.MAX_FILE_BYTES", 50_000):
            tpquant.save(model, target)
    own = ["model-best-of-3.safetensors", "model-00007-of-00009.safetensors", "tokenizer.json", "runs/1/log.txt"]
    own += ["generation_config.json"]
    for name in own:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_text("mine")
    for _ in range(2):
        tpquant.save(model, target)
        assert listing(target) == {*own, "model.safetensors", "config.json", "tokenizer_config.json"}
        assert {(target / name).read_text() for name in own} == {"mine"}


def test_an_earlier_checkpoints_tokenizer_goes_with_it(tmp_path):
    tpquant.save(with_tokenizer(tmp_path / "first", {"tokenizer.json": "1", "merges.txt": "1"}), tmp_path / "target")
    tpquant.save(with_tokenizer(tmp_path / "second", {"tokenizer.json": "2"}), tmp_path / "target")
    assert (tmp_path / "target/tokenizer.json").read_text() == "2" and not (tmp_path / "target/merges.txt").exists()


def test_two_tokenizers_are_not_mixed(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/tokenizer_config.json").write_text("mine")
    tpquant.save(with_tokenizer(tmp_path / "source", {"special_tokens_map.json": "theirs"}), tmp_path / "target")
    assert not (tmp_path / "target/special_tokens_map.json").exists()


@pytest.mark.parametrize("shard_size", ["1GB", "500KB"])
def test_another_librarys_checkpoint_is_set_aside_whole(shard_size, tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size=shard_size)
    model = tpquant.load(tmp_path, config="int8")
    with pytest.warns(UserWarning, match="did not write config.json, model.*; moved to .*before-tpquant"):
        tpquant.save(model, tmp_path)
    assert_same_state(tpquant.load(tmp_path).state_dict(), model.state_dict())
    assert_same_state(tpquant.load(tmp_path / "before-tpquant").state_dict(), tiny("llama").state_dict())


def test_a_version_1_checkpoint_is_ours_to_replace(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/v1/llama", tmp_path / "model")
    tpquant.save(tiny("gpt2"), tmp_path / "model")
    assert not (tmp_path / "model/before-tpquant").exists()
    assert_same_state(tpquant.load(tmp_path / "model").state_dict(), tiny("gpt2").state_dict())
