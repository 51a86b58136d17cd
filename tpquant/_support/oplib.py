"""Declares the `torch.ops.tpquant` operators, which is how kernels and collectives enter a compiled graph."""

from collections.abc import Callable
from typing import Any

import torch

from tpquant._support import torch_private

_LIBRARY = torch.library.Library("tpquant", "FRAGMENT")
# The Python function behind each op.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, collective: bool = False) -> Any:
    """`run` computes the op on any device; `fake` gives its result's shape. Autograd is up to the caller."""
    # torch.library.custom_op would cost three times as much a call.
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tpquant::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.tpquant, name).default
    IMPLEMENTATIONS[op] = run
    if collective:
        torch_private.keep_in_order(op, _LIBRARY)
    return op
