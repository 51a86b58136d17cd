"""Declares the `torch.ops.tpquant` operators, which is how kernels and collectives enter a compiled graph."""

from collections.abc import Callable
from typing import Any

import torch

from tpquant._support import op_mode, torch_private

_LIBRARY = torch.library.Library("tpquant", "FRAGMENT")
# The Python function behind each op.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
SCHEMAS: list[str] = []


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, collective: bool = False) -> Any:
    """Registers an op. `run` computes it on any device, and `fake` gives its result's shape.

    Autograd is up to the caller.
    """
    # torch.library.custom_op would cost three times as much a call.
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tpquant::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.tpquant, name).default
    IMPLEMENTATIONS[op] = run
    SCHEMAS.append(schema)
    if collective:
        torch_private.keep_in_order(op, _LIBRARY)
    return op


def needs_dispatcher(x: torch.Tensor) -> bool:
    """Returns whether anything traces or watches ops, so that a call must go through torch's dispatcher.

    That costs a small model's decode step 3%.
    """
    return torch.compiler.is_compiling() or torch_private.is_observed() or not torch_private.address(x)


@op_mode.outside
def call(op: Any, x: torch.Tensor, *others: Any) -> Any:
    return op(x, *others) if needs_dispatcher(x) else IMPLEMENTATIONS[op](x, *others)
