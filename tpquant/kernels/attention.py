"""The op for attention of one new token over a static cache."""

from torch import Tensor

from tpquant._support import oplib
from tpquant.kernels.cpu import attention as cpu
from tpquant.kernels.reference import attention as reference


def _run(
    query: Tensor, key: Tensor, value: Tensor, position: Tensor, keys: Tensor, values: Tensor, scale: float, window: int
) -> Tensor:
    tensors = query, key, value, position, keys, values
    run = cpu.attend if cpu.supports(*tensors) else reference.attend
    return run(*tensors, scale, window).contiguous()


attend = oplib.define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor position, Tensor(a!) keys, Tensor(b!) values, "
    "float scale, int window) -> Tensor",
    _run,
    lambda query, *others: query.new_empty(query.shape),
)
