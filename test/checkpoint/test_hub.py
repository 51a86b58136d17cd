"""Hub ids, against a hub on loopback, with `from_pretrained` as the oracle."""

import json
import logging
import sys
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from support.helpers import assert_same_state
from support.mock_hub import mock_hub
from support.models import tiny
from support.ranks import on_ranks

import tpquant
from tpquant.cli import common

ID = "someone/model"
OWN_CODE = """
import transformers
from .shared import NAME

class OwnConfig(transformers.LlamaConfig):
    model_type = NAME

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        yield hub


def version(number):
    return tiny("llama", initializer_range=number / 10)


def write(folder, number, *, sharded=False):
    """A model and a tokenizer, which both tell their version."""
    version(number).save_pretrained(folder, max_shard_size="900KB" if sharded else "1GB")
    words = tokenizers.models.WordLevel({"?": 0, "word": 1, f"v{number}": 2}, unk_token="?")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)
    return folder


def assert_is_version(model, number):
    assert_same_state(tpquant.full_state_dict(model), version(number).state_dict())


def assert_both_load(number, **options):
    assert_is_version(tpquant.load(ID, **options), number)
    assert_is_version(transformers.AutoModelForCausalLM.from_pretrained(ID, **options), number)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_only_the_models_own_files_are_fetched_and_nothing_is_said(hub, tmp_path, caplog, capfd, recwarn):
    folder = write(tmp_path / "one", 1, sharded=True)
    wanted = {path.name for path in folder.iterdir()}
    for name in ["consolidated.safetensors", "pytorch_model.bin", "training_log.json"]:
        (folder / name).write_text("for another library")
    hub.publish(ID, folder)
    capfd.readouterr()
    with mock.patch.object(logging.getLogger("huggingface_hub"), "propagate", True):
        assert_is_version(tpquant.load(ID), 1)
    assert hub.downloads() == wanted
    assert not caplog.records and not recwarn.list and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("sharded", "knows_commits"), [(True, True), (False, False)])
def test_a_mirror_with_no_listing(hub, tmp_path, sharded, knows_commits):
    hub.listing, hub.knows_commits = False, knows_commits
    hub.publish(ID, write(tmp_path / "one", 1, sharded=sharded))
    assert_both_load(1)
    hub.publish(ID, write(tmp_path / "two", 2, sharded=not sharded))
    assert_both_load(2)  # although the cache is warm
    assert "v2" in common.load_tokenizer(common.fetch(ID, None)).get_vocab()


@pytest.mark.parametrize("how", ["local_files_only", "HF_HUB_OFFLINE", "the hub is down"])
def test_offline_with_what_from_pretrained_has_cached(hub, tmp_path, how):
    hub.publish(ID, write(tmp_path / "one", 1, sharded=True))
    transformers.AutoModelForCausalLM.from_pretrained(ID)
    hub.requests.clear()
    if how == "the hub is down":
        hub.stop()
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE"),
        mock.patch("time.sleep") as wait_to_retry,
    ):
        assert_is_version(tpquant.load(ID, local_files_only=how == "local_files_only"), 1)
        assert not hub.requests and not wait_to_retry.called
        with pytest.raises(OSError, match=r"'someone/other' is not a folder.* the cache lacks its config\.json"):
            tpquant.load("someone/other", local_files_only=how == "local_files_only")


def test_a_failing_hub_does_not_hold_up_a_cached_model(hub, tmp_path):
    hub.publish(ID, write(tmp_path / "one", 1))
    transformers.AutoModelForCausalLM.from_pretrained(ID)
    hub.is_failing = True
    with mock.patch("time.sleep") as wait_to_retry:
        assert_is_version(tpquant.load(ID), 1)
    assert not wait_to_retry.called


@pytest.mark.parametrize("listing", [True, False])
def test_a_branch_that_moves_while_loading(hub, tmp_path, listing):
    hub.listing, newer = listing, write(tmp_path / "two", 2, sharded=True)
    hub.publish(ID, write(tmp_path / "one", 1))
    hub.before_request = lambda path: path.endswith("safetensors") and hub.publish(ID, newer)
    assert_is_version(model := tpquant.load(ID), 1)
    hub.requests.clear()
    tpquant.save(model, tmp_path / "saved")
    assert "v1" in transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").get_vocab() and not hub.requests


@pytest.fixture
def commits(tmp_path):
    return [write(tmp_path / f"commit{number}", number) for number in (1, 2)]


@on_ranks(2)
def test_ranks_that_see_different_commits_read_the_first_ranks(mesh, commits, tmp_path):
    rank = mesh.get_local_rank()
    with mock_hub(tmp_path / f"cache{rank}") as hub:
        for folder in commits[: rank + 1]:
            hub.publish(ID, folder)
        for hub.listing in (False, True):
            assert_is_version(tpquant.load(ID, mesh), 1)


def test_revision_subfolder_cache_dir_and_token(hub, tmp_path):
    hub.publish(ID, write(tmp_path / "one", 1))
    write(tmp_path / "two/inner/most", 3, sharded=True)
    commit = hub.publish(ID, write(tmp_path / "two", 2), branch="next")
    hub.tokens[ID] = "secret"
    with pytest.raises(PermissionError, match=r"is gated.*hf auth login"):
        tpquant.load(ID, cache_dir=tmp_path / "own")
    options = {"token": "secret", "cache_dir": tmp_path / "own"}
    assert_is_version(tpquant.load(ID, **options), 1)
    assert not (tmp_path / "cache").exists()
    assert_both_load(2, revision=commit, **options)
    assert_both_load(3, revision="next", subfolder="inner/most", **options)
    assert_is_version(tpquant.load(tmp_path / "two", subfolder="inner/most"), 3)
    with pytest.raises(FileNotFoundError, match="no branch, tag or commit 'v3'"):
        tpquant.load(ID, revision="v3", **options)
    with pytest.raises(FileNotFoundError, match=r"no outer/config\.json"):
        tpquant.load(ID, subfolder="outer", **options)
    with pytest.raises(ValueError, match="a revision is for a hub id"):
        tpquant.load(tmp_path / "two", revision="next")


@pytest.mark.parametrize("name", ["someone/modle", "not an id", "modle"])
def test_a_mistyped_id(hub, name):
    with pytest.raises(FileNotFoundError, match=rf"'{name}' is neither a folder nor a model.*Check the spelling"):
        tpquant.load(name)


def test_which_weights_are_chosen(hub, tmp_path):
    folder = write(tmp_path / "one", 1)
    (write(tmp_path / "two", 2) / "model.safetensors").rename(folder / "model.ema.safetensors")
    torch.save(version(3).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.publish(ID, folder)
    for where in (folder, ID):
        with pytest.raises(FileNotFoundError, match="loads no pickle"):
            tpquant.load(where)
    assert "pytorch_model.bin" not in hub.downloads()
    folder = write(tmp_path / "both", 1)
    (tmp_path / "one/model.ema.safetensors").rename(folder / "model.ema.safetensors")
    edit_config(folder, transformers_weights="model.ema.safetensors")
    hub.publish(ID, folder)
    assert_both_load(2)
    tpquant.save(tpquant.load(folder), tmp_path / "saved")
    assert_is_version(tpquant.load(tmp_path / "saved"), 2)
    edit_config(folder, transformers_weights="../saved/model.safetensors")
    with pytest.raises(ValueError, match="outside its folder"):
        tpquant.load(folder)


def test_own_code_and_chat_templates_come_along(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = write(tmp_path / "one", 1)
    (folder / "own.py").write_text(OWN_CODE)
    (folder / "shared.py").write_text("NAME = 'own_llama'")
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text("def generate(model): return type(model).__name__")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("tools")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own_llama", architectures=["OwnModel"], auto_map=auto_map)
    hub.publish(ID, folder)
    model = tpquant.load(ID, config="int8", trust_remote_code=True)
    assert model.generate() == "OwnModel"
    tpquant.save(model, tmp_path / "saved")
    again = tpquant.load(tmp_path / "saved", trust_remote_code=True)
    assert type(again).__name__ == "OwnModel"
    assert_same_state(again.state_dict(), tpquant.quantize_(version(1)).state_dict())
    assert (tmp_path / "saved/additional_chat_templates/tools.jinja").read_text() == "tools"
