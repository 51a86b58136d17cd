"""What depends on transformers, torchao or peft. tpquant itself imports none of them."""

import functools
import importlib
import warnings
from types import ModuleType

from tpquant._support import patches

_INTEGRATIONS = {
    "transformers.quantizers.auto": "hf_quantizer",
    "transformers.modeling_utils": "hf_attention",
    "torchao.quantization": "torchao_handler",
    "peft": "peft_support",
}


def register_when_imported() -> None:
    """Makes tpquant known to each library as soon as the program imports that, before or after tpquant."""
    for theirs, ours in _INTEGRATIONS.items():
        patches.when_imported(theirs, functools.partial(_import, ours))


def _import(name: str, imported: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{name}")
    except Exception as error:  # a release that we do not fit must still import
        warnings.warn(f"tpquant could not register with {imported.__name__}: {error!r}", stacklevel=2)
