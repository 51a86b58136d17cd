"""Hub ids, against a folder that stands in for the hub."""

import json
import shutil
import sys
from unittest import mock

import pytest
from helpers import assert_same_state
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects
from models import tiny

import tpquant

OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own_llama"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def repository(tmp_path):
    """The folder of the revision "main". Its siblings are other revisions."""

    def download(name, revision, allow_patterns, ignore_patterns, **options):
        remote, local = (tmp_path / place / (revision or "main") for place in ("remote", "cache"))
        if not remote.exists():
            raise errors.RevisionNotFoundError("404", response=mock.MagicMock())
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / name, local / name)
        return str(local)

    with mock.patch("huggingface_hub.snapshot_download", download):
        yield tmp_path / "remote/main"


def test_the_index_says_which_files_to_fetch(repository, tmp_path):
    tiny("llama").save_pretrained(repository, max_shard_size="500KB")
    index = repository / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"layers[x]-'))
    for path in repository.glob("model-*"):
        path.rename(repository / path.name.replace("model-", "layers[x]-"))
    (repository / "consolidated.safetensors").write_text("another copy, for another library")
    assert_same_state(tpquant.load("someone/model").state_dict(), tiny("llama").state_dict())
    assert not (tmp_path / "cache/main/consolidated.safetensors").exists()


def test_a_revision(repository):
    tiny("llama").save_pretrained(repository.with_name("v2"))
    assert_same_state(tpquant.load("someone/model", revision="v2").state_dict(), tiny("llama").state_dict())
    with pytest.raises(FileNotFoundError, match="no branch, tag or commit 'v3'"):
        tpquant.load("someone/model", revision="v3")
    with pytest.raises(ValueError, match="a revision is for a hub id"):
        tpquant.load(repository.with_name("v2"), revision="v2")


def test_own_code_and_chat_templates_come_along(repository, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny("llama").save_pretrained(repository)
    (repository / "own.py").write_text(OWN_CODE)
    (repository / "additional_chat_templates").mkdir()
    (repository / "additional_chat_templates/tools.jinja").write_text("tools")
    fields = json.loads((repository / "config.json").read_text())
    fields |= {"model_type": "own_llama", "architectures": ["OwnModel"]}
    fields["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (repository / "config.json").write_text(json.dumps(fields))
    model = tpquant.load("someone/model", config="int8", trust_remote_code=True)
    tpquant.save(model, tmp_path / "saved")
    again = tpquant.load(tmp_path / "saved", trust_remote_code=True)
    assert type(again).__name__ == "OwnModel"
    assert_same_state(again.state_dict(), tpquant.quantize_(tiny("llama")).state_dict())
    assert (tmp_path / "saved/additional_chat_templates/tools.jinja").read_text() == "tools"


def test_a_gated_repository_says_how_to_log_in():
    refusal = errors.GatedRepoError("401 Client Error", response=mock.MagicMock())
    with (
        mock.patch("huggingface_hub.snapshot_download", side_effect=refusal),
        pytest.raises(PermissionError, match=r"is gated.*hf auth login"),
    ):
        tpquant.load("someone/model")
