"""Saving loses no file of the user's, leaks none, and leaves one model in the folder."""

import json
import os
import shutil
import socket
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers
from support.helpers import MLP, assert_equal, assert_same_state
from support.models import TOKENS, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import tpquant
from tpquant.checkpoint.io import staging

COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40
CHECKPOINT = {"config.json", "generation_config.json", "model.safetensors"}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def small(**options):
    return tiny("llama", num_hidden_layers=1, **options)


def save_tokenizer(folder, word):
    """Its token 1 is `word`, by which `word_in` knows it again."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, word: 1}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def word_in(folder):
    return AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(1)


def published(folder, word="source", **options):
    small(**options).save_pretrained(folder)
    save_tokenizer(folder, word)
    return folder


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def no_request_and_no_other_message():
    with mock.patch.object(socket, "getaddrinfo", side_effect=OSError) as lookup, warnings.catch_warnings():
        warnings.filterwarnings("error", "saving no|not copying|this save did not")
        yield
    assert not lookup.called


# What is copied


def test_only_the_models_own_files_are_copied(tmp_path):
    source = published(tmp_path / "source")
    private = ["hf_token.json", ".env", "notes.txt", "train.py", "vocab.private", "churn.model", "chat_template.bak"]
    needed = {
        "modeling.py": "from .layers import Layer",
        "layers.py": "from . import modeling",
        "words.py": 'VOCAB_FILES_NAMES = {"vocab_file": "words.tiktoken"}',
        "words.tiktoken": "",
        "chat_template.jinja": "",
        "additional_chat_templates/tools.jinja": "",
        "preprocessor_config.json": "{}",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "../elsewhere"}]',
        "1_Pooling/config.json": "{}",
    }
    write(source, needed | dict.fromkeys([*private, "1_Pooling/notes.txt", "../elsewhere/config.json"], "secret"))
    edit(
        source / "config.json", auto_map={"AutoModel": "modeling.Model", "AutoConfig": "some/repository--train.Config"}
    )
    edit(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Tokenizer", None]})
    tpquant.save(tpquant.load(source), tmp_path / "target")
    assert listing(tmp_path / "target") == CHECKPOINT | TOKENIZER | needed.keys()


def test_a_link_is_followed_only_to_another_models_tokenizer(tmp_path):
    save_tokenizer(tmp_path / "base", "shared")
    small().save_pretrained(source := tmp_path / "source")
    write(tmp_path, {"key": "secret"})
    for name in TOKENIZER:
        (source / name).symlink_to(f"../base/{name}")
    (source / "tokenizer.model").symlink_to("../key")
    with pytest.warns(UserWarning, match=r"not copying tokenizer\.model"):
        tpquant.save(opened(source), tmp_path / "target")
    assert listing(tmp_path / "target") == CHECKPOINT | TOKENIZER and word_in(tmp_path / "target") == "shared"


def test_a_relative_folder_is_the_one_that_was_meant_at_the_time(tmp_path, monkeypatch):
    monkeypatch.chdir(published(tmp_path / "first/acme/run", "first").parent.parent)
    models = [opened("acme/run"), tpquant.load("acme/run")]
    monkeypatch.chdir(published(tmp_path / "second/acme/run", "second").parent.parent)
    for index, model in enumerate(models):
        tpquant.save(model, str(index))
        assert word_in(str(index)) == "first"


@pytest.fixture
def cache(tmp_path):
    repository = tmp_path / "cache/models--acme--run"
    write(repository, {"refs/main": COMMIT, "refs/old": OTHER_COMMIT})
    published(repository / "snapshots" / COMMIT, "main")
    published(repository / "snapshots" / COMMIT / "inner", "inner")
    small().save_pretrained(repository / "snapshots" / OTHER_COMMIT)
    return tmp_path / "cache"


def cached(cache, **options):
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return AutoModelForCausalLM.from_pretrained("acme/run", cache_dir=cache, **options)


def test_a_revision_and_a_subfolder_have_their_own_tokenizer(cache, tmp_path):
    tpquant.save(cached(cache, subfolder="inner"), tmp_path / "inner")
    assert word_in(tmp_path / "inner") == "inner"
    model = cached(cache, revision="old")
    with pytest.warns(UserWarning, match="saving no tokenizer, since none has been downloaded"):
        tpquant.save(model, tmp_path / "old")
    assert listing(tmp_path / "old") == CHECKPOINT
    snapshot = cache / "models--acme--run/snapshots" / OTHER_COMMIT
    save_tokenizer(snapshot, "old")  # as AutoTokenizer would download it, after the model
    tpquant.save(model, tmp_path / "old")
    assert word_in(tmp_path / "old") == "old"
    with pytest.raises(ValueError, match="in the hub's cache"):
        tpquant.save(model, snapshot)


@pytest.mark.parametrize("change", [shutil.rmtree, lambda folder: published(folder, "another")], ids=["gone", "new"])
def test_a_source_that_has_changed_is_not_copied(change, tmp_path):
    model = opened(published(tmp_path / "source"))
    tpquant.save(model, tmp_path / "before")
    change(tmp_path / "source")
    with pytest.warns(UserWarning, match="saving no tokenizer.* is not as it was"):
        tpquant.save(model, tmp_path / "after")
    assert listing(tmp_path / "after") == CHECKPOINT
    tpquant.save(model, tmp_path / "before")
    assert word_in(tmp_path / "before") == "source"


def test_the_log_names_the_files_that_are_read_and_the_folder_that_is_written(tmp_path, caplog):
    source = published(tmp_path / "source")
    with caplog.at_level("INFO", "tpquant"):
        tpquant.save(tpquant.load(source), tmp_path / "target")
    assert f"reading {source / 'model.safetensors'}" in caplog.text and f"to {tmp_path / 'target'}" in caplog.text


def test_a_name_alone_is_no_origin(tmp_path):
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(published(tmp_path / "source")))
    with pytest.warns(UserWarning, match="saving no tokenizer, since tpquant did not see"):
        tpquant.save(model, tmp_path / "target")
    assert listing(tmp_path / "target") == CHECKPOINT


# What stays


@pytest.mark.parametrize("over_a_checkpoint", [False, True])
def test_the_users_files_stay(over_a_checkpoint, tmp_path):
    model, target = tpquant.quantize_(opened(published(tmp_path / "source"))), tmp_path / "target"
    if over_a_checkpoint:
        with mock.patch("tpquant.checkpoint.save.MAX_FILE_BYTES", 50_000):
            tpquant.save(model, target)
    users_files = ["model-best-of-3.safetensors", "model-00007-of-00009.safetensors", "runs/1/log.txt"]
    write(target, dict.fromkeys([*users_files, "generation_config.json"], "mine"))
    save_tokenizer(target, "mine")
    for _ in range(2):
        tpquant.save(model, target)
        assert listing(target) == {*users_files, *CHECKPOINT, *TOKENIZER} and word_in(target) == "mine"
        assert {(target / name).read_text() for name in [*users_files, "generation_config.json"]} == {"mine"}


def test_an_edited_tokenizer_stays_whole(tmp_path):
    model, target = opened(published(tmp_path / "source")), tmp_path / "target"
    tpquant.save(model, target)
    edit(target / "tokenizer_config.json", model_max_length=7)
    for each in (model, model, opened(target), model):
        tpquant.save(each, target)
        assert word_in(target) == "source" and AutoTokenizer.from_pretrained(target).model_max_length == 7
    with pytest.warns(UserWarning, match=r"did not write .*tokenizer_config"):
        tpquant.save(opened(published(tmp_path / "other", "other")), target)
    assert word_in(target) == "other" and word_in(target / "before-tpquant") == "source"


def test_two_tokenizers_are_not_mixed(tmp_path):
    write(tmp_path / "target", {"tokenizer.json": "mine"})
    tpquant.save(opened(published(tmp_path / "source")), tmp_path / "target")
    assert listing(tmp_path / "target") == CHECKPOINT | {"tokenizer.json"}


def test_a_model_with_no_source_keeps_the_tokenizer_that_was_saved_with_it(tmp_path):
    tpquant.save(small(), tmp_path)
    save_tokenizer(tmp_path, "mine")
    tpquant.save(small(), tmp_path)
    assert word_in(tmp_path) == "mine"


def test_a_file_that_is_made_during_the_swap_stays(tmp_path):
    tpquant.save(MLP(8, 8), tmp_path / "model")
    exchange = staging._exchange

    def with_a_logger(folder, target):
        write(target, {"logs/late.txt": "mine"})
        exchange(folder, target)

    with mock.patch.object(staging, "_exchange", with_a_logger):
        tpquant.save(MLP(8, 8), tmp_path / "model")
    assert listing(tmp_path) == {"model/model.safetensors", "model/logs/late.txt"}


# What makes way


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize("writer", ["transformers", "tpquant"])
def test_a_folder_is_one_model_afterwards(writer, has_tokenizer, tmp_path):
    target = earlier = published(tmp_path / "earlier", "earlier", eos_token_id=5)
    write(earlier, {"chat_template.jinja": "earlier", "preprocessor_config.json": "{}"})
    if writer == "tpquant":
        tpquant.save(opened(earlier), target := tmp_path / "target")
    peft.get_peft_model(small(), peft.LoraConfig(init_lora_weights=False)).save_pretrained(target)
    write(target, {"quantize_config.json": '{"bits": 4}'})
    model = opened(published(tmp_path / "later", "later", eos_token_id=9)) if has_tokenizer else small(eos_token_id=9)
    with pytest.warns(UserWarning, match="did not write .*adapter_config.json"):
        tpquant.save(model, target)
    now = {name for name in listing(target) if "/" not in name}
    assert now == CHECKPOINT | {"README.md"} | (TOKENIZER if has_tokenizer else set())
    assert opened(target).generation_config.eos_token_id == 9
    assert_equal(opened(target)(TOKENS).logits, model(TOKENS).logits)
    assert not has_tokenizer or word_in(target) == "later"
    assert writer == "tpquant" or word_in(target / "before-tpquant") == "earlier"


@pytest.mark.parametrize("writer", ["transformers", "transformers, in shards", "tpquant"])
def test_floats_outlive_their_quantized_model(writer, tmp_path):
    if writer == "tpquant":
        tpquant.save(opened(published(tmp_path / "source")), tmp_path / "floats")
    else:
        small().save_pretrained(tmp_path / "floats", max_shard_size="200KB" if "shards" in writer else "1GB")
        save_tokenizer(tmp_path / "floats", "source")
    (folder := tmp_path / "link").symlink_to("floats")
    model = tpquant.load(tmp_path / "floats", config="int8")
    with pytest.warns(UserWarning, match="did not write config.json, model.*; moved to .*before-tpquant"):
        tpquant.save(model, folder)
    tpquant.save(model, folder)
    tpquant.save(model, tmp_path / "elsewhere")
    assert_same_state(tpquant.load(folder).state_dict(), model.state_dict())
    assert_same_state(opened(folder / "before-tpquant").state_dict(), small().state_dict())
    assert {word_in(each) for each in (folder, folder / "before-tpquant", tmp_path / "elsewhere")} == {"source"}


def test_pickled_weights_keep_their_config(tmp_path):
    small().config.save_pretrained(tmp_path)
    torch.save(small().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="did not write config.json, pytorch_model.bin"):
        tpquant.save(tiny("gpt2"), tmp_path)
    assert set(os.listdir(tmp_path)) == CHECKPOINT | {"before-tpquant"}
    assert_same_state(opened(tmp_path / "before-tpquant").state_dict(), small().state_dict())


def test_a_version_1_checkpoint_is_ours_to_replace(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/v1/llama", tmp_path / "model")
    tpquant.save(tiny("gpt2"), tmp_path / "model")
    assert not (tmp_path / "model/before-tpquant").exists()
    assert_same_state(tpquant.load(tmp_path / "model").state_dict(), tiny("gpt2").state_dict())


def test_a_model_that_would_not_open_again_is_refused(tmp_path):
    tpquant.save(tpquant.quantize_(small(), "fp8-dynamic"), tmp_path)
    prompted = peft.get_peft_model(small(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for model, cause in [(prompted, "peft layers"), (opened(tmp_path), "layers of compressed-tensors")]:
        with pytest.raises(ValueError, match=cause):
            tpquant.save(model, tmp_path)
