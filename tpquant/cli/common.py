"""The arguments that commands share, and how a command gets its model."""

import enum
import logging
import sys
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from tpquant.checkpoint import adapter_base
from tpquant.checkpoint.exact import check_config
from tpquant.checkpoint.hf import file_choice, model_config
from tpquant.checkpoint.hf.model_config import import_transformers
from tpquant.checkpoint.io.hub import HubOptions, Repository, open_repository
from tpquant.formats.configs import PRESETS, resolve
from tpquant.invariant.kv_dtype import why_not_rounded
from tpquant.kernels.cpu import native
from tpquant.launch.devices import Device


class Dtype(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    @property
    def torch(self) -> torch.dtype:
        return getattr(torch, self.value)


class KVDtype(str, enum.Enum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    int8 = "int8"
    none = "none"


Model = Annotated[str, typer.Argument(help="A model folder or a Hugging Face hub id.", show_default=False)]
PRESET_NAMES = f"{', '.join(PRESETS)}, or none."
Quant = Annotated[
    str | None,
    typer.Option(metavar="PRESET", help=PRESET_NAMES, show_default="the checkpoint's or the adapter's, or int8"),
]
Exact = Annotated[
    bool,
    typer.Option(
        "--exact",
        help="The same bits at any world size and in any batch. An int8 or int4 checkpoint keeps its codes, and a "
        "float one gets int8-exact.",
    ),
]
_DTYPE_HELP = "The dtype of activations and unquantized weights."
DtypeOption = Annotated[Dtype, typer.Option(help=_DTYPE_HELP)]
DtypeByDevice = Annotated[Dtype | None, typer.Option(help=_DTYPE_HELP, show_default="float32, or bfloat16 on a GPU")]
KVDtypeOption = Annotated[
    KVDtype | None,
    typer.Option(help="The KV cache's type. none keeps --dtype.", show_default="float16 in place of float32"),
]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads per rank.", show_default="its share of the cores")]
DeviceOption = Annotated[Device, typer.Option(help="auto takes GPUs if every rank can have one.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub id.", show_default=False)]
Subfolder = Annotated[str, typer.Option(help="The folder within the model's that holds it.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]


def dtype_on(device_type: str, wanted: Dtype | None) -> Dtype:
    """Returns the dtype to run in. A GPU's tensor cores are for half precision."""
    return wanted or (Dtype.bfloat16 if device_type == "cuda" else Dtype.float32)


def kv_dtype_for(model: torch.nn.Module, dtype: Dtype, wanted: KVDtype | None) -> torch.dtype | None:
    """Returns the cache's type. The default is only for a model that it can apply to, and that it saves memory."""
    # int8 is too coarse for a default: some models' keys have a few very large features.
    if wanted is None:
        return torch.float16 if dtype is Dtype.float32 and not why_not_rounded(model) else None
    if wanted is not KVDtype.none and (reason := why_not_rounded(model)):
        raise ValueError(f"--kv-dtype cannot apply to this {type(model).__name__}, since {reason}. Leave it out")
    return None if wanted is KVDtype.none else getattr(torch, wanted.value)


def check_preset(name: str | None, exact: bool = False) -> None:
    if name not in (None, "none"):
        resolve(name)
        if exact:
            check_config(name)


def preset_for(repository: Repository, name: str | None, exact: bool = False) -> str | None:
    """Returns the preset to load with. None leaves the checkpoint as it is, or an adapter's base as it was trained."""
    if name is not None:
        return None if name == "none" and not adapter_record(repository) else name
    if has_own_quantization(repository):
        return None
    if adapter_base.has_merged_floats(repository):
        raise ValueError(
            f"{repository} has an adapter merged into a quantized base, and quantizing it again would round part of "
            "that away. Give the adapter's own folder, or --quant none to keep the floats, or name a preset"
        )
    return "int8-exact" if exact else "int8"


def has_own_quantization(repository: Repository) -> bool:
    return bool(adapter_record(repository)) or is_quantized(repository)


def adapter_record(repository: Repository) -> adapter_base.Record:
    """Returns how the base was quantized when the repository's adapter was trained, if it has one that says."""
    return adapter_base.read(file_choice.adapter_files(repository))


def is_quantized(repository: Repository) -> bool:
    base = file_choice.base_of(repository)
    return bool(model_config.quantization_scheme(base.folder, file_choice.config_fields(base)))


def console(*, stderr: bool = False) -> Console:
    # Into a pipe or a file, nothing is wrapped.
    return Console(
        stderr=stderr, highlight=False, width=None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    )


def quiet_transformers() -> Any:
    transformers = _without_warnings()
    transformers.logging.disable_progress_bar()
    return transformers


def _without_warnings() -> Any:
    """Imports transformers. It and the hub's client then log only errors, and still show a long download."""
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return transformers


def fetch(model: str, revision: str | None, subfolder: str = "") -> Repository:
    """Downloads a model once, before any rank starts. The ranks inherit transformers too."""
    _without_warnings()
    repository = open_repository(model, HubOptions(revision, subfolder))
    base = file_choice.base_of(repository)
    file_choice.adapter_files(repository)
    file_choice.weights_file(base, file_choice.config_fields(base))
    file_choice.fetch_auxiliary_files({repository, base})
    quiet_transformers()
    native.library()  # if it is missing, says so here and not on every rank
    return repository


def find(model: str, revision: str | None, subfolder: str) -> Repository:
    """Opens a model's repository, and downloads no weights."""
    quiet_transformers()
    return open_repository(model, HubOptions(revision, subfolder))


def parse_config(base: Repository) -> tuple[Any, Any]:
    """Returns a model's config and its class."""
    return model_config.parse(base, file_choice.config_fields(base), trust_remote_code=False)


def load_tokenizer(repository: Repository) -> Any:
    """Reads the files that `fetch` has left in the cache, which are of the weights' commit."""
    base = file_choice.base_of(repository)
    holder, (config, _) = file_choice.tokenizer_repository(repository, base), parse_config(base)
    config.name_or_path = holder.hub_id or str(holder)  # transformers corrects the class of some by their hub id
    lacking = f"{repository} has no tokenizer that works; save one there with save_pretrained"
    try:
        auto = quiet_transformers().AutoTokenizer
        tokenizer = auto.from_pretrained(holder.folder, config=config, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"{lacking} ({str(error).strip().splitlines()[0]})") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # given no files, transformers makes an empty one
        raise ValueError(lacking)
    return tokenizer


def as_typed(text: str) -> str:
    """Decodes a command-line argument, whose non-ASCII bytes arrive undecoded under an ASCII locale."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def check_logits(logits: torch.Tensor, dtype: Dtype) -> None:
    if not logits.max().isfinite():
        remedy = "float16 may overflow; try --dtype bfloat16" if dtype is Dtype.float16 else "check its weights"
        raise ValueError(f"the model's logits hold NaN or infinity: {remedy}")


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
