"""What depends on transformers or torchao. tpquant itself imports neither."""

import contextlib
import functools
import importlib

import wrapt


def register_when_imported() -> None:
    """Makes tpquant known to each library as soon as the program imports that, before or after tpquant."""
    for theirs, ours in [("transformers.quantizers.auto", "hf_quantizer"), ("torchao.quantization", "torchao_handler")]:
        wrapt.register_post_import_hook(functools.partial(_import, ours), theirs)


def _import(name: str, imported: object) -> None:
    with contextlib.suppress(ImportError):  # a release that we do not fit must still import
        importlib.import_module(f"{__name__}.{name}")
