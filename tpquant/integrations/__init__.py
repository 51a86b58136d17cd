"""What depends on transformers, torchao, peft or TRL. tpquant itself imports none of them."""

import functools
import importlib
from types import ModuleType

from tpquant._support import patches
from tpquant.integrations.failed_registration import refuse_uses

_INTEGRATIONS = {
    "ddp_support": "torch.distributed.utils",
    "hf_quantizer": "transformers.quantizers.auto",
    "hf_attention": "transformers.modeling_utils",
    "hf_kernels": "transformers.modeling_utils",
    "hf_saving": "transformers.modeling_utils",
    "hf_dequantizing": "transformers.modeling_utils",
    "hf_trainer": "transformers.trainer",
    "torchao_handler": "torchao.quantization",
    "peft_support": "peft",
    "peft_merging": "peft",
    "trl_support": "trl.trainer.utils",
}


def register_when_imported() -> None:
    """Makes tpquant known to each library as soon as the program imports that, before or after tpquant."""
    for ours, theirs in _INTEGRATIONS.items():
        patches.when_imported(theirs, functools.partial(_import, ours))


def _import(name: str, imported: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{name}")
    except Exception as error:  # a release that we do not fit must still import
        refuse_uses(name, imported.__name__.partition(".")[0], error)
