"""Puts a model back as it was when a change to it fails."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from tpquant._support import torch_private


@contextlib.contextmanager
def restoring_on_error(model: nn.Module) -> Iterator[None]:
    """Restores submodules, parameters, dtypes, hooks and attributes. The body must not write into a tensor."""
    classes = [(module, type(module)) for module in model.modules()]
    # Tables are refilled and not replaced, since a hook's handle refers to its table.
    tables: list[Any] = [vars(module) for module, _ in classes]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict | set)]
    contents = [copy.copy(table) for table in tables]
    parameters = [(parameter, parameter.detach(), parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for module, cls in classes:
            module.__class__ = cls
        for table, content in zip(tables, contents):
            table.clear()
            table.update(content)
        for parameter, data, requires_grad in parameters:
            if parameter.dtype != data.dtype:
                parameter.data = data
            parameter.requires_grad_(requires_grad)
        torch_private.refresh_fsdp(model)
        raise
