"""Lists the files that belong with a model: its tokenizer's, its processor's, its code and its pooling layers.

Each file is named by transformers or by another of the model's files. No pattern is matched, and no code is run.
"""

import ast
import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tpquant.checkpoint.io.file_names import CHAT_TEMPLATES, CONFIG, TOKENIZER_CONFIG
from tpquant.checkpoint.io.json_files import fields_or_empty, strings_in

Find = Callable[[str], Path | None]  # from a path within the model's folder to the file, if there is one

# transformers looks for these whatever the tokenizer's class.
_OF_ANY_TOKENIZER = (
    TOKENIZER_CONFIG,
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def names(find: Find) -> set[str]:
    """Returns the path, within the model's folder, of each auxiliary file that exists."""
    code = _code(find, fields_or_empty(find(CONFIG))) | _with_imports(find, {"custom_generate/generate"})
    return tokenizer_names(find) | _processor_names(find) | code | _pooling_names(find)


def tokenizer_names(find: Find) -> set[str]:
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    config_file = find(TOKENIZER_CONFIG)
    tokenizer, model = fields_or_empty(config_file), fields_or_empty(find(CONFIG))
    code = _code(find, tokenizer)
    listed = {*_OF_ANY_TOKENIZER, *code, *strings_in(tokenizer.get("fast_tokenizer_files"))}
    for_model_type = TOKENIZER_MAPPING_NAMES.get(str(model.get("model_type")))
    for class_name in strings_in([tokenizer.get("tokenizer_class"), model.get("tokenizer_class"), for_model_type]):
        listed.update(_vocabulary_of_class(class_name))
    for name in code:
        listed.update(_vocabulary_in_source(find(name)))
    if config_file:
        listed.update(f"{CHAT_TEMPLATES}/{file.name}" for file in config_file.parent.glob(f"{CHAT_TEMPLATES}/*.jinja"))
    return _existing(find, listed)


def _processor_names(find: Find) -> set[str]:
    import transformers

    found = _existing(find, _PROCESSOR_CONFIGS)
    configs = [fields_or_empty(find(name)) for name in found]
    for config in configs:
        found |= _code(find, config)
    for class_name in {str(config.get("processor_class")) for config in configs}:
        with contextlib.suppress(AttributeError, ImportError):  # not one of transformers' classes, or not usable here
            for part in getattr(transformers, class_name).get_attributes():
                if part.endswith("_tokenizer"):  # a second tokenizer has a folder of its own
                    found |= {f"{part}/{name}" for name in tokenizer_names(_within(find, part))}
    return found


def _pooling_names(find: Find) -> set[str]:
    """Returns the files of sentence-transformers' layers, without which it silently gives other embeddings."""
    layers = _parsed(find("modules.json"), json.loads)
    if not isinstance(layers, list):
        return set()
    found = _existing(find, ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"])
    for folder in strings_in([layer.get("path") for layer in layers if isinstance(layer, dict)]):
        if PurePosixPath(folder).parts:
            found |= _existing(find, [f"{folder}/{CONFIG}"])
            found |= _existing(find, [f"{folder}/model.safetensors"]) or _existing(
                find, [f"{folder}/pytorch_model.bin"]
            )
    return found


def _code(find: Find, config: dict[str, Any]) -> set[str]:
    """Returns the modules in `auto_map`, and those that they import. "repository--module.Class" lives elsewhere."""
    references = [reference for reference in strings_in(config.get("auto_map")) if "--" not in reference]
    return _with_imports(find, {reference.rpartition(".")[0] for reference in references})


def _with_imports(find: Find, pending: set[str]) -> set[str]:
    found: set[str] = set()
    while new := _existing(find, (f"{module.replace('.', '/')}.py" for module in pending)) - found:
        found |= new
        pending = {module for name in new for module in _relative_imports(find(name), name)}
    return found


def _relative_imports(file: Path | None, name: str) -> Iterator[str]:
    for node in _nodes(file):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            for module in [node.module] if node.module else [alias.name for alias in node.names]:
                yield str(PurePosixPath(name).parent / module)


def _vocabulary_of_class(class_name: str) -> Iterable[str]:
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    tokenizer_class = tokenizer_class_from_name(class_name)
    try:
        return getattr(tokenizer_class, "vocab_files_names", {}).values()
    except ImportError:  # a placeholder for a class that needs a missing package, such as sentencepiece
        spec = importlib.util.find_spec(tokenizer_class.__module__)
        return _vocabulary_in_source(Path(spec.origin) if spec and spec.origin else None)


def _vocabulary_in_source(file: Path | None) -> Iterator[str]:
    """Yields the file names that a tokenizer's source assigns to `vocab_files_names`."""
    for node in _nodes(file):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id.lower() == "vocab_files_names":
                yield from strings_in([value.value for value in node.value.values if isinstance(value, ast.Constant)])


def _within(find: Find, folder: str) -> Find:
    return lambda name: find(f"{folder}/{name}")


def _existing(find: Find, listed: Iterable[str]) -> set[str]:
    paths = map(PurePosixPath, listed)
    inside = {str(path) for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts}
    return {name for name in sorted(inside) if find(name)}


def _nodes(file: Path | None) -> Iterable[ast.AST]:
    tree = _parsed(file, ast.parse)
    return ast.walk(tree) if tree else ()


def _parsed(file: Path | None, parse: Callable[[bytes], Any]) -> Any:
    try:
        return parse(file.read_bytes()) if file else None
    except (ValueError, SyntaxError, RecursionError):
        return None
