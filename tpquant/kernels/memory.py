"""Checks that a tensor's values are in the memory at its address, which is all that native and Triton kernels see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private

PLAIN = (Tensor, torch.nn.Parameter)


def is_readable(x: Tensor) -> bool:
    """Whether a kernel that is given this tensor's address and strides finds its values."""
    if x.is_neg() or (type(x) not in PLAIN and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__):
        return False
    try:
        return _fits_its_storage(x) if x.untyped_storage().data_ptr() else not x.numel()
    except RuntimeError:  # it is sparse, or a wrapper of torch.func
        return False


def readable(x: Any) -> Any:
    """Returns the tensor, or a copy that a kernel can read. None stays None. Raises if it has no values."""
    if x is None or is_readable(x):
        return x
    if x.layout != torch.strided:
        return x.to_dense()
    # A copy spells out a negative view, and the zeros without memory that forward mode makes.
    if type(x) in PLAIN and _fits_its_storage(x) and is_readable(copy := x.clone()):
        return copy
    raise RuntimeError(
        f"a {type(x).__name__} of shape {list(x.shape)} on {x.device} has no values in memory for tpquant's kernels to "
        "read: its storage was freed, or it only stands for another tensor. Pass a plain tensor that holds its values"
    )


def check_after_writes(x: Tensor, check: Callable[[Tensor], None]) -> None:
    """Calls `check(x)` if the tensor has been written in place since it last passed."""
    if not (version := torch_private.version_of(x)) or not is_readable(x):
        return
    # The storage remembers, since a compiled graph makes new views on each call.
    passed, view = vars(x.untyped_storage()).setdefault("_tpquant_passed", {}), (x.storage_offset(), x.shape)
    if passed.get(view) != version and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        check(x)
        passed[view] = version


def _fits_its_storage(x: Tensor) -> bool:
    span = x.numel()
    if not x.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return not span or (x.storage_offset() + span) * x.itemsize <= x.untyped_storage().nbytes()
