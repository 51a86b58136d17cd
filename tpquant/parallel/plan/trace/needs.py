"""Goes back through recorded ops, to find which inputs of a layer need each element that came before.

A need is two numbers: the first such input, and minus the last. So needs combine by taking the least. An op that has
no rule here is taken to need all of its operands for every result.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tpquant.parallel.plan.trace.tape import Op, View

UNNEEDED = 2**30
_ELEMENTWISE = {"_to_copy", "copy", "clone", "masked_fill", "tril", "triu", "fill", "zero", "polar", "complex", "_conj"}
_ELEMENTWISE |= {"gelu", "softplus", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "elu", "celu", "mish"}
_ELEMENTWISE |= {"threshold", "_prelu_kernel", "native_dropout", "log_sigmoid_forward", "floor_divide"}
_ALONG_DIMS = {"sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all", "logsumexp"}
_ALONG_DIMS |= {"var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm", "cumsum", "cumprod", "topk", "sort"}
_ALONG_DIMS |= {"_softmax", "_safe_softmax", "_log_softmax", "native_layer_norm", "_fused_rms_norm"}
_MOVES = {"cat", "stack", "constant_pad_nd", "repeat", "flip", "roll", "index", "index_select", "gather", "embedding"}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm"}


class Needs:
    def __init__(self, ops: list[Op], wanted: list[View]) -> None:
        """`wanted` are the layers' inputs, and `ops` all that lead to them, in order."""
        self.width = wanted[0].shape[-1]
        self.mixer: Op | None = None  # the last op in which all inputs come to need one element
        self.is_certain = True  # that it does, since there is a rule for it
        self._by_storage: dict[int, Tensor] = {}
        self._sizes: dict[int, int] = {}
        for view in (*wanted, *(view for op in ops for view in (*op.inputs, *op.outputs))):
            self._sizes[view.storage] = max(self._sizes.get(view.storage, 0), _extent(view))
        inputs = torch.arange(self.width, dtype=torch.int32)
        for view in wanted:
            self._add(view, torch.stack([inputs, -inputs]).view(2, *[1] * (len(view.shape) - 1), -1))
        for op in reversed(ops):
            for output in op.outputs:
                if output.storage in self._by_storage and math.prod(output.shape):
                    self._go_back(op, self.of(output))

    def of(self, view: View) -> Tensor:
        """Returns the needs of a view's elements, as `[2, *view.shape]`."""
        if view.storage not in self._by_storage:
            return torch.full((), UNNEEDED, dtype=torch.int32).expand(2, *view.shape)
        table = self._by_storage[view.storage]
        if (missing := _extent(view) - table.shape[1]) > 0:
            table = torch.nn.functional.pad(table, (0, missing), value=UNNEEDED)
        parts = _parts(table, view)
        return parts.amin(1) if view.dtype.is_complex else parts[:, 0].clone()

    def _add(self, view: View, need: Tensor) -> None:
        """Adds a need to a view's elements. Either shape may be broadcast to the other."""
        if not math.prod(view.shape):
            return
        view = view._replace(shape=tuple(size if stride else 1 for size, stride in zip(view.shape, view.stride)))
        shape = (1,) * (need.ndim - 1 - len(view.shape)) + view.shape
        if wider := [dim + 1 for dim, size in enumerate(shape) if size == 1 and need.shape[dim + 1] > 1]:
            need = need.amin(wider, keepdim=True)
        if view.storage not in self._by_storage:
            self._by_storage[view.storage] = torch.full((2, self._sizes[view.storage]), UNNEEDED, dtype=torch.int32)
        table, need = self._by_storage[view.storage], need.expand(2, *shape).reshape(2, *view.shape)
        if not _may_overlap(view):  # several times faster than a scatter, which tells on a recurrent state
            for part in _parts(table, view).unbind(1):
                part.clamp_max_(need)
            return
        for places in _parts(torch.arange(_extent(view))[None], view)[0]:
            table.scatter_reduce_(1, places.reshape(1, -1).expand(2, -1), need.reshape(2, -1), "amin")

    def _go_back(self, op: Op, need: Tensor) -> None:
        by_rule = _by_rule(op, need)
        found = [(view, _everything(need, view)) for view in op.inputs] if by_rule is None else by_rule
        if self.mixer is None and may_mix(op) and any(self._spans_all(operand_need) for _, operand_need in found):
            self.mixer, self.is_certain = op, by_rule is not None
        for view, operand_need in found:
            self._add(view, operand_need)

    def _spans_all(self, need: Tensor) -> bool:
        return bool(((need[0] == 0) & (need[1] == 1 - self.width)).any())


def is_elementwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags or func.overloadpacket.__name__.rstrip("_") in _ELEMENTWISE


def is_depthwise(op: Op) -> bool:
    """Whether it is a convolution that takes each of several channels by itself."""
    if op.name != "convolution" or op.arguments["transposed"]:
        return False
    return 1 < op.arguments["groups"] == op.inputs[0].shape[1] == op.inputs[1].shape[0]


def may_mix(op: Op) -> bool:
    """Whether one result can depend on several elements of an operand."""
    return not is_elementwise(op.func) and op.name not in _MOVES


def mixes_last_dim(op: Op) -> bool:
    """Whether it may mix the last dim of its first operand."""
    given, last = op.arguments.get("dim"), len(op.inputs[0].shape) - 1
    return may_mix(op) and (
        given in (None, []) or not {-1, last}.isdisjoint([given] if isinstance(given, int) else given)
    )


def _by_rule(op: Op, need: Tensor) -> list[tuple[View, Tensor]] | None:
    if is_elementwise(op.func):
        return [(view, need) for view in op.inputs]
    if op.name in _ALONG_DIMS:
        return _along_dims(op, need)
    if op.name in _MOVES:
        return _moved(op, need)
    if op.name in _MATMULS:
        *added, left, right = op.inputs
        return [(left, need.amin(-1, True)), (right, need.amin(-2, True)), *((view, need) for view in added)]
    if op.name == "linalg_solve_triangular" and op.arguments.get("left", True):
        matrix, right = op.inputs
        return [(matrix, need.amin((-2, -1), True)), (right, need.amin(-2, True))]
    if is_depthwise(op):
        (x, weight, *bias), by_channel = op.inputs, need.flatten(3).amin(3)
        places = [1] * (need.ndim - 3)
        of_kernels = by_channel.amin(1)
        found = [(x, by_channel.view(*by_channel.shape, *places)), (weight, of_kernels.view(2, -1, 1, *places))]
        return found + [(view, of_kernels) for view in bias]
    if op.name == "_scaled_dot_product_flash_attention_for_cpu" and need.ndim == 5:
        query, key, value, *mask = op.inputs
        by_query, by_group = need.amin(-1, True), need.unflatten(2, (key.shape[1], -1)).amin(3).amin(-2, True)
        return [(key, by_group.amin(-1, True)), (value, by_group), *((view, by_query) for view in (query, *mask))]
    return None


def _along_dims(op: Op, need: Tensor) -> list[tuple[View, Tensor]]:
    x, *elementwise = op.inputs
    given, count = op.arguments.get("dim"), len(x.shape)
    if "normalized_shape" in op.arguments:
        given = list(range(-len(op.arguments["normalized_shape"]), 0))
    if given in (None, []) or not count:
        return [(view, _everything(need, view)) for view in op.inputs]
    dims = sorted(dim % count + 1 for dim in ([given] if isinstance(given, int) else given))
    for dim in dims if need.ndim <= count else ():
        need = need.unsqueeze(dim)
    return [(x, need.amin(dims, keepdim=True)), *((view, need) for view in elementwise)]


def _moved(op: Op, need: Tensor) -> list[tuple[View, Tensor]]:
    """Runs the op itself on elements that are numbered from 1."""
    moved: list[tuple[View, int]] = []
    total = 1

    def numbered(value: Any) -> Any:
        nonlocal total
        if not isinstance(value, View):
            return value
        if value in op.indices:
            return op.indices[value]
        moved.append((value, total))
        total += math.prod(value.shape)
        return torch.arange(moved[-1][1], total).view(value.shape)

    if op.name in ("embedding", "index", "index_select") and 0 in op.inputs[0].stride:
        return [(view, _everything(need, view)) for view in op.inputs]  # a table that is too large to number
    arguments = {
        key: 0 if key == "value" else [*map(numbered, value)] if isinstance(value, list) else numbered(value)
        for key, value in op.arguments.items()
    }
    numbers = op.func(**arguments).reshape(1, -1).expand(2, -1)
    needs = need.new_full((2, total), UNNEEDED).scatter_reduce_(1, numbers, need.reshape(2, -1), "amin")
    found = [(view, needs[:, first : first + math.prod(view.shape)].view(2, *view.shape)) for view, first in moved]
    if op.name == "gather":  # another input would pick other places, as ProphetNet's relative positions do
        found = [(view, part.amin(op.arguments["dim"] % len(view.shape) + 1, keepdim=True)) for view, part in found]
    return found + [(view, _everything(need, view)) for view in op.indices]


def _everything(need: Tensor, view: View) -> Tensor:
    return need.reshape(2, -1).amin(1).view(2, *[1] * len(view.shape))


def _extent(view: View) -> int:
    last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride))
    return max(0, last + 1) * (2 if view.dtype.is_complex else 1)


def _parts(table: Tensor, view: View) -> Tensor:
    """Returns a view's elements in each row of a table, as `[rows, parts, *shape]`. A complex number has two parts."""
    parts = 2 if view.dtype.is_complex else 1
    strides = (table.stride(0), 1, *(stride * parts for stride in view.stride))
    return table.as_strided((len(table), parts, *view.shape), strides, view.offset * parts)


def _may_overlap(view: View) -> bool:
    """Whether two elements may share a place, as those of `unfold` do."""
    reach = 1
    for stride, size in sorted(zip(view.stride, view.shape)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
