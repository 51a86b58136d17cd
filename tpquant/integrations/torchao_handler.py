"""Lets `torchao.quantization.quantize_` take our configs."""

import typing

from torch import nn

from tpquant._support import patches
from tpquant.formats.configs import Config
from tpquant.nn import modules
from tpquant.nn.keep_in_float import is_router_class
from tpquant.nn.weights import quantize_weights_


def _quantize(module: nn.Module, config: Config, *, parameter_name: str = "weight") -> nn.Module:
    if parameter_name not in modules.weight_names(module):
        raise TypeError(
            f"tpquant quantizes linear layers, embeddings and experts, not {type(module).__name__}.{parameter_name}"
        )
    if not is_router_class(module):  # torchao shows us one module at a time, and by default every linear one
        quantize_weights_(module, [[modules.Slot(module, parameter_name, parameter_name)]], config)
    return module


for _class in typing.get_args(Config):
    patches.register_with_torchao(_class, _quantize)
