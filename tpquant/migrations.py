"""Lets `torch.load` open what version 0.1.0 pickled: configs, layouts and whole models, sharded ones too."""

from types import SimpleNamespace
from typing import Any

from tpquant._support import patches
from tpquant.formats.configs import Float8Config, Int8Config, MXConfig
from tpquant.parallel.styles import base, blocks, experts
from tpquant.sharding.layout import Layout


class _PlainTuple:
    """Unpickles a named tuple of that version as a plain one."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


def keep_old_pickles_working() -> None:
    patches.keep_old_names("tpquant.config", Int8Config=Int8Config, Float8Config=Float8Config, MXConfig=MXConfig)
    patches.keep_old_names("tpquant.layout", Layout=Layout, Held=_PlainTuple)
    patches.keep_old_names("tpquant.tensor.summed_linear", Split=_PlainTuple)
    # A `Share` wrapped a layout. Its holders take that out in their `__setstate__`.
    patches.keep_old_names(base.__name__, Share=SimpleNamespace)
    patches.keep_old_names(blocks.__name__, Experts=experts.Experts)
