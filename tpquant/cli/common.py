"""The arguments that commands share, and how a command gets its model."""

import enum
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from tpquant.checkpoint.files import read_json
from tpquant.checkpoint.hub import model_folder
from tpquant.checkpoint.model_config import import_transformers, quantization_scheme
from tpquant.formats.configs import PRESETS, resolve
from tpquant.kernels.cpu import native
from tpquant.launch.devices import Device


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    @property
    def torch(self) -> torch.dtype:
        return getattr(torch, self.value)


Model = Annotated[str, typer.Argument(help="A model folder or a Hugging Face hub id.", show_default=False)]
PRESET_NAMES = f"{', '.join(PRESETS)}, or none."
Quant = Annotated[
    str | None, typer.Option(metavar="PRESET", help=PRESET_NAMES, show_default="the checkpoint's, or int8")
]
DtypeOption = Annotated[Dtype, typer.Option(help="The dtype of activations and unquantized weights.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads per rank.", show_default="its share of the cores")]
DeviceOption = Annotated[Device, typer.Option(help="auto takes GPUs if every rank can have one.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub id.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]


def check_preset(name: str | None) -> None:
    if name not in (None, "none"):
        resolve(name)


def preset_for(folder: Path, name: str | None, default: str = "int8") -> str | None:
    """None leaves the checkpoint as it is."""
    if name is None and not is_quantized(folder):
        return default
    return None if name == "none" else name


def is_quantized(folder: Path) -> bool:
    return (folder / "config.json").exists() and bool(quantization_scheme(folder, read_json(folder / "config.json")))


def console(*, stderr: bool = False) -> Console:
    # Into a pipe or a file, nothing is wrapped.
    return Console(
        stderr=stderr, highlight=False, width=None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    )


def quiet_transformers() -> Any:
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def fetch(model: str, revision: str | None, *, weights: bool = True) -> Path:
    """The model's folder, downloaded once before any rank starts. They inherit transformers too."""
    folder = model_folder(model, weights=weights, revision=revision)
    quiet_transformers()
    native.library()  # if it is missing, says so here and not on every rank
    return folder


def load_tokenizer(folder: Path) -> Any:
    lacking = f"{folder} has no tokenizer that works; save one there with save_pretrained"
    try:
        tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"{lacking} ({str(error).strip().splitlines()[0]})") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # given no files, transformers makes an empty one
        raise ValueError(lacking)
    return tokenizer


def as_typed(text: str) -> str:
    """Under an ASCII locale, an argument's other bytes arrive undecoded."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def check_logits(logits: torch.Tensor, dtype: Dtype) -> None:
    if not logits.max().isfinite():
        remedy = "float16 may overflow; try --dtype bfloat16" if dtype is Dtype.float16 else "check its weights"
        raise ValueError(f"the model's logits hold NaN or infinity: {remedy}")


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
