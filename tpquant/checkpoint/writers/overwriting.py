"""Decides what becomes of each file in a folder that a model is saved to, so that it holds one model afterwards."""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tpquant.checkpoint.hf import auxiliary_files, model_config, origin
from tpquant.checkpoint.io.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG
from tpquant.checkpoint.io.json_files import fields_or_empty
from tpquant.checkpoint.io.weight_files import weight_files, with_shards
from tpquant.checkpoint.writers import ownership

_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
_IDENTIFYING = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "bos_token_id", "eos_token_id")


class Changes(NamedTuple):
    written: dict[str, bytes]  # the new files beside the weights
    removed: set[str]  # the files that leave their place
    set_aside: set[str]  # the files that are preserved in a folder inside, whether or not they also stay
    record: dict[str, str]  # for the new weights' metadata


def changes_for(model: Any, folder: Path, config_files: dict[str, bytes], *, is_quantized: bool) -> Changes:
    """Returns the changes that saving makes, apart from writing the weights.

    Args:
        config_files: The files that describe the new weights, such as config.json. A plain module has none.
    """
    owned, record = ownership.owned_files(folder)
    if is_quantized and origin.came_from(model, folder) and ownership.holds_floats(folder):
        owned = set()  # floats cannot be had back from their rounded copy
    if config_files:
        return _ExistingFiles(folder, owned, record).changes_for(model, config_files)
    others = weight_files(folder) - owned
    others |= with_shards(folder, CONFIG) if others else set()
    return Changes({}, owned | others, others, {})


class _ExistingFiles:
    """What a folder holds before a transformers model is saved to it."""

    def __init__(self, folder: Path, owned: set[str], record: dict[str, str]) -> None:
        self._folder, self._owned, self._record = folder, owned, record
        self._config = fields_or_empty(self._find(CONFIG))
        self._weights = weight_files(folder)
        if CONFIG not in owned:
            self._weights |= self._present(*_PICKLED_WEIGHTS, str(self._config.get("transformers_weights")))
        self._tokenizer = auxiliary_files.tokenizer_names(self._find)
        self._auxiliary = auxiliary_files.names(self._find)
        # A reader would apply these to whatever weights it finds beside them.
        self._modifiers = self._present(*_ADAPTER, *model_config.SCHEME_FILES)
        self._has_model = bool(self._weights or self._config or self._modifiers)

    def changes_for(self, model: Any, config_files: dict[str, bytes]) -> Changes:
        source = origin.read_source_files(model)
        incoming = source.contents | config_files
        record = ownership.digests(incoming)
        kept: set[str] = set()
        is_source = origin.still_holds(model, self._folder)
        if is_source or self._is_same_model(source, record, config_files):
            if is_source or source.why_lost:  # the folder's own files are the best that there are
                kept, incoming = self._auxiliary - config_files.keys(), config_files
                record = {name: self._record[name] for name in kept & self._record.keys()}
                record |= ownership.digests(config_files)
            else:
                kept = self._auxiliary - self._owned - config_files.keys()
                if any("chat_template" not in name for name in kept & self._tokenizer):
                    # A tokenizer's files only work together, so the user's is kept whole and is not added to.
                    kept |= self._tokenizer
                    incoming = {name: incoming[name] for name in incoming.keys() - source.tokenizer}
            # The user's version of a file stands unless the model has changed that file too.
            edited = self._present(*config_files) - self._owned - self._modifiers - {CONFIG}
            kept |= {name for name in edited if not self._has_model or self._record.get(name) == record[name]}
        if source.why_lost and not kept & self._tokenizer:
            message = f"saving no tokenizer, since {source.why_lost}. Add one with tokenizer.save_pretrained"
            warnings.warn(message, stacklevel=2)
        return self._changes({name: incoming[name] for name in incoming.keys() - kept}, kept, record)

    def _is_same_model(
        self, source: origin.SourceFiles, record: dict[str, str], config_files: dict[str, bytes]
    ) -> bool:
        """Whether the folder's tokenizer can be taken for this model's."""
        if not self._has_model:
            return True
        if source.contents:
            return all(self._record.get(name) == record[name] for name in source.contents)
        if not source.why_lost and self._tokenizer & self._record.keys():
            return False  # that model came with a tokenizer, and this one did not
        end_token = fields_or_empty(self._find(GENERATION_CONFIG)).get("eos_token_id")
        ends_alike = end_token == json.loads(config_files.get(GENERATION_CONFIG, "{}")).get("eos_token_id")
        was_edited = GENERATION_CONFIG in record and self._record.get(GENERATION_CONFIG) == record[GENERATION_CONFIG]
        return _identity(self._config) == _identity(json.loads(config_files[CONFIG])) and (ends_alike or was_edited)

    def _changes(self, contents: dict[str, bytes], kept: set[str], record: dict[str, str]) -> Changes:
        # A file that is already right is left as it is, so that other models that came from here still know it.
        same = {name for name in contents if (file := self._find(name)) and file.read_bytes() == contents[name]}
        # If the user had edited it, it is still theirs.
        record = record | {name: self._record[name] for name in same & self._auxiliary & self._record.keys()}
        model = self._weights | self._auxiliary | self._modifiers | self._present(CONFIG, GENERATION_CONFIG)
        removed = (self._owned | model) - kept - same
        set_aside = removed - self._owned
        for group, essential in ((model, self._weights), (self._tokenizer, self._tokenizer)):
            set_aside |= group if set_aside & essential else set()  # what is set aside must still open
        return Changes({name: contents[name] for name in contents.keys() - same}, removed, set_aside, record)

    def _present(self, *names: str) -> set[str]:
        return with_shards(self._folder, *names)

    def _find(self, name: str) -> Path | None:
        return self._folder / name if (self._folder / name).is_file() else None


def _identity(config: dict[str, Any]) -> list[Any]:
    return [holder.get(key) for holder in (config, config.get("text_config") or {}) for key in _IDENTIFYING]
