"""Chooses the files of a repository that `from_pretrained` would read.

transformers' own function for the weights is no use here. It downloads a pickle or has the hub convert it, and it needs
a listing for weights in several files.
"""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tpquant.checkpoint.hf import auxiliary_files, model_config
from tpquant.checkpoint.io.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CHAT_TEMPLATES,
    CONFIG,
    INDEX,
    INDEX_SUFFIX,
    TOKENIZER_CONFIG,
    WEIGHTS,
)
from tpquant.checkpoint.io.hub import Repository, open_repository
from tpquant.checkpoint.io.json_files import read_json
from tpquant.checkpoint.io.paths import check_inside
from tpquant.checkpoint.io.safetensors_reader import read_index

_NO_PICKLE = "tpquant loads no pickle (.bin, .pt); load that with its own library, and call save_pretrained"
_DISTRIBUTED_SHARDS = "shard-?????-model-?????-of-?????.safetensors"


def base_of(repository: Repository) -> Repository:
    """Returns the repository with the model's config and weights: the same one, or the one that its adapter names."""
    adapter_config = repository.file(ADAPTER_CONFIG)
    base = repository
    # On the hub, an adapter leads to the base that it names even if there are weights beside it.
    if adapter_config and (repository.hub_id or not repository.top.file(CONFIG)):
        name = read_json(adapter_config).get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise ValueError(f"{repository} holds a peft adapter and no model; name one as base_model_name_or_path")
        try:
            base = open_repository(name, repository.options)
        except OSError as error:
            raise type(error)(f"{repository} is a peft adapter, whose base is not to be had: {error}") from error
    if (revision := repository.options.revision) not in (None, "main") and not (repository.hub_id or base.hub_id):
        raise ValueError(f"{repository} is a folder, which has no revision {revision!r}; a revision is for a hub id")
    return base


def config_fields(repository: Repository, *, is_needed: bool = True) -> dict[str, Any]:
    """Returns the contents of the model's config file."""
    if not (file := repository.file(CONFIG)):
        if is_needed:
            raise repository.missing(CONFIG, f"{repository} has no {CONFIG}; to fill a module of your own, pass model=")
        return {}
    fields = read_json(file)
    if "configuration_files" in fields:  # one for each range of transformers' versions
        from transformers.configuration_utils import get_configuration_file

        fields = read_json(_required(repository, get_configuration_file(fields["configuration_files"])))
    return fields


def weights_file(repository: Repository, fields: Mapping[str, Any]) -> Path:
    """Returns the safetensors file, or the index of several. They are all on disk then."""
    if repository.folder.is_file():
        return repository.folder
    if not repository.hub_id and any(repository.folder.glob(_DISTRIBUTED_SHARDS)):
        raise NotImplementedError(
            f"{repository} holds a distributed checkpoint; load it with from_pretrained, and call save_pretrained"
        )
    if (named := fields.get("transformers_weights")) is not None:
        if not str(named).endswith((".safetensors", INDEX_SUFFIX)):
            raise ValueError(f"{repository} has {named!r} as transformers_weights in its config. {_NO_PICKLE}")
        check_inside(repository.folder, named, repository.folder / CONFIG)
        file = _required(repository, named)
    elif found := repository.file(WEIGHTS) or repository.file(INDEX):
        file = found
    else:
        raise repository.missing(
            WEIGHTS,
            f"{repository} has neither {WEIGHTS} nor {INDEX}. {_NO_PICKLE}. To read a safetensors file of "
            f"another name, give it as transformers_weights in {CONFIG}",
        )
    if repository.hub_id and file.name.endswith(INDEX_SUFFIX):
        for name in sorted(set(read_index(file.parent, file.name).values())):
            check_inside(repository.folder, name, file)
            _required(repository, name)
    return file


def adapter_files(repository: Repository) -> list[Path]:
    """Returns the config and the weights of the repository's peft adapter, or nothing if it has none."""
    if not (config := repository.file(ADAPTER_CONFIG)):
        return []
    if not (weights := repository.file(ADAPTER_WEIGHTS)):
        raise repository.missing(
            ADAPTER_WEIGHTS, f"{repository} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. {_NO_PICKLE}"
        )
    return [config, weights]


def _required(repository: Repository, name: str) -> Path:
    if file := repository.file(name):
        return file
    raise repository.missing(name, f"{repository} has no file {name}")


def fetch_auxiliary_files(repositories: Iterable[Repository]) -> bool:
    """Downloads the files of the tokenizer, the processor, the code and the quantization scheme, where there are any.

    `from_pretrained` does without them, so nothing here raises. Returns False if a download broke off.
    """
    try:
        for repository in (each for each in repositories if each.is_hub_reachable):
            for name in [*model_config.SCHEME_FILES, *_chat_templates(repository)]:
                repository.file(name)
            auxiliary_files.names(functools.partial(_auxiliary_file, repository))
    except OSError:
        return False
    return True


def _auxiliary_file(repository: Repository, name: str) -> Path | None:
    return (repository.top if name.endswith(".py") else repository).file(name)  # no subfolder applies to code


def _chat_templates(repository: Repository) -> list[str]:
    """Returns the paths of the additional chat templates, which only a listing tells."""
    from transformers.utils.hub import list_repo_templates

    try:
        names = list_repo_templates(repository.hub_id, revision=repository.commit, **repository.options.access)
    except Exception:  # mirrors refuse a listing in many ways
        return []
    return [f"{CHAT_TEMPLATES}/{name.removesuffix('.jinja')}.jinja" for name in names]


def tokenizer_repository(repository: Repository, base: Repository) -> Repository:
    """Returns where the tokenizer is: with the adapter if that has one, or else with the base."""
    return repository if (repository.folder / TOKENIZER_CONFIG).exists() else base
