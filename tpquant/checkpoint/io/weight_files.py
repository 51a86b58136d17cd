"""Lists the weight files in a folder."""

from pathlib import Path

from tpquant.checkpoint.io.file_names import INDEX, WEIGHTS
from tpquant.checkpoint.io.json_files import fields_or_empty, strings_in


def weight_files(folder: Path) -> set[str]:
    """Returns the safetensors files that a reader of this folder could take for its weights, whoever wrote them."""
    return with_shards(folder, WEIGHTS, INDEX)


def with_shards(folder: Path, *names: str) -> set[str]:
    """Returns those of these files that the folder has, with the files that any index among them lists."""
    present = {path.name for path in folder.glob("*")}
    found = present.intersection(names)
    for name in [name for name in found if name.endswith(".index.json") and (folder / name).is_file()]:
        found |= present.intersection(strings_in(fields_or_empty(folder / name).get("weight_map")))
    return found
