"""Quantized tensor parallelism for PyTorch: any world size, the same bits at each."""

import importlib
from typing import TYPE_CHECKING, Any

from tpquant import comm, integrations, migrations, styles
from tpquant._version import __version__ as __version__
from tpquant.checkpoint.load import load
from tpquant.checkpoint.save import save
from tpquant.checkpoint.update import update_weights_
from tpquant.engine.generator import Generator
from tpquant.formats.configs import Float8Config, Int4Config, Int8Config, MXConfig
from tpquant.invariant.apply import invariant_
from tpquant.invariant.functions import logprobs
from tpquant.launch.launcher import spawn
from tpquant.parallel.api import colwise_shard, parallelize, rowwise_shard
from tpquant.parallel.shard import shard
from tpquant.parallel.state.clip import clip_grad_norm_
from tpquant.parallel.state.state_dict import full_state_dict
from tpquant.quantize import dequantize_, quantize_
from tpquant.tensor import QuantizedTensor
from tpquant.training.convert import quantize_for_training_

if TYPE_CHECKING:
    from tpquant import trl as trl
    from tpquant.integrations.hf_quantizer import TransformersConfig as TransformersConfig

__all__ = [
    "Float8Config",
    "Generator",
    "Int4Config",
    "Int8Config",
    "MXConfig",
    "QuantizedTensor",
    "clip_grad_norm_",
    "colwise_shard",
    "comm",
    "dequantize_",
    "full_state_dict",
    "invariant_",
    "load",
    "logprobs",
    "parallelize",
    "quantize_",
    "quantize_for_training_",
    "rowwise_shard",
    "save",
    "shard",
    "spawn",
    "styles",
    "update_weights_",
]

integrations.register_when_imported()
migrations.keep_old_pickles_working()


def __getattr__(name: str) -> Any:
    # These import transformers, so they are not in __all__ either.
    if name == "TransformersConfig":
        from tpquant.integrations.hf_quantizer import TransformersConfig

        return TransformersConfig
    if name == "trl":
        return importlib.import_module("tpquant.trl")
    raise AttributeError(f"module 'tpquant' has no attribute {name!r}")
