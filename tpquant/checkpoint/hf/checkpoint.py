"""Opens a checkpoint: fetches its files, and reads its config and its tensors' headers."""

from pathlib import Path
from typing import Any, NamedTuple

from tpquant._support.log import logger
from tpquant.checkpoint.hf import file_choice
from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.io.safetensors_reader import Entry, read_headers
from tpquant.checkpoint.readers import native


class Checkpoint(NamedTuple):
    """A checkpoint's files, all on disk. No weight has been read."""

    base: Repository  # where the config and the weights are
    config: dict[str, Any]  # the fields of config.json
    entries: dict[str, Entry]  # each stored tensor, by its name on disk
    metadata: dict[str, str]  # of the safetensors files
    adapter_files: list[Path]  # a peft adapter's config and weights, or nothing
    tokenizer_repository: Repository | None  # None if the tokenizer's download broke off

    @property
    def folder(self) -> Path:
        return self.base.folder

    @property
    def is_native(self) -> bool:
        return native.is_native(self.metadata)


def open_checkpoint(repository: Repository, base: Repository | None = None, *, needs_config: bool = True) -> Checkpoint:
    """Returns the checkpoint that `from_pretrained` would read.

    Args:
        base: `file_choice.base_of(repository)`, if ranks have already agreed on its commit.
        needs_config: False if weights alone will do.
    """
    base = base or file_choice.base_of(repository)
    adapter_files = file_choice.adapter_files(repository)
    config = file_choice.config_fields(base, is_needed=needs_config)
    entries, metadata = read_headers(file_choice.weights_file(base, config), base.folder)
    is_fetched = file_choice.fetch_auxiliary_files({repository, base})
    tokenizer_repository = file_choice.tokenizer_repository(repository, base) if is_fetched else None
    files = [*sorted({entry.file for entry in entries.values()}), *adapter_files]
    logger.info("reading %s", ", ".join(map(str, files)))
    return Checkpoint(base, config, entries, metadata, adapter_files, tokenizer_repository)
