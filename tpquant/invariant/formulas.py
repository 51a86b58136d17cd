"""Writes down what a function computes, so that two spellings of the same arithmetic compare equal."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private

Formula = Any  # an input's name, a constant, or a tuple of an op's name, its result's dtype and its operands
_COMMUTATIVE = ("add", "mul")


class Formulas(torch_private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, Formula]] = {}  # it holds the tensors, so that no id is used twice

    def of(self, function: Callable[..., Tensor], *args: Any) -> Formula:
        """Returns the formula of `function(self, *args)`, run on the CPU."""
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            return self._formula(torch_private.call_in_dispatch_mode(self, function, self, *args))

    def input(self, formula: Formula, tensor: Tensor) -> Tensor:
        self._known[id(tensor)] = tensor, formula
        return tensor

    def opaque(self, name: str) -> Callable[[Tensor], Tensor]:
        """Returns a stand-in for a layer."""
        return lambda x: self.input((name, self._formula(x)), x.new_ones(*x.shape[:-1], 8))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.written_arguments(op):
            raise NotImplementedError("a formula has no writes in place")
        out = op(*args, **(kwargs or {}))
        name, named = torch_private.op_name(op), torch_private.named_arguments(op, args, kwargs or {})
        operands = [self._formula(value) for value in named.values()]
        if name == "_to_copy" and out.dtype == torch.float32:  # it changes no value, and the next op's dtype shows it
            return self.input(operands[0], out)
        if name == "_to_copy":
            operands = operands[:1]
        elif name == "pow" and operands[1] == -0.5:
            name, operands = "rsqrt", operands[:1]
        elif name in _COMMUTATIVE and named.get("alpha", 1) == 1:
            operands = sorted(operands[:2], key=repr)
        for index, result in enumerate(torch_private.tensors_in(out)):
            self.input((name, index, result.dtype, *operands), result)
        return out

    def _formula(self, value: Any) -> Formula:
        if isinstance(value, Tensor):
            return self._known[id(value)][1]  # it raises for a tensor that the module holds
        if isinstance(value, list | tuple):
            return tuple(map(self._formula, value))
        return float(value) if type(value) is int else value
