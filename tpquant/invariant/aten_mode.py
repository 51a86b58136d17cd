"""The dispatch mode that runs each aten op as it is, or its replacement, or reports it as unknown.

It lies below autograd, so gradients are by torch's own formulas, and nothing is computed twice.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tpquant._support import patches, torch_private
from tpquant.invariant import known_ops, ops

_MOVES_UNLESS_IT_ADDS = {"index_put": "accumulate", "_index_put_impl": "accumulate", "scatter": "reduce"}


class ReplacingOps(torch_private.TorchDispatchMode):
    """`on_unknown(op, reason)` may raise. If it returns, the op runs as it is."""

    def __init__(self, replacements: Mapping[str, Callable[..., Any]], on_unknown: Callable[[Any, str], None]) -> None:
        super().__init__()
        self._replacements, self._on_unknown = replacements, on_unknown

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper for that would load the compiler, and double the cost of a call

    @patches.never_compiled_alone
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor or a quantized tensor first turns this into ops on plain ones
        name = _name_unless_exact(op)
        if name is None:
            return op(*args, **kwargs)
        # Under inference mode, ops that torch defines in terms of others arrive whole.
        if name not in self._replacements and (composite := torch_private.composite_kernel(op)):
            return torch_private.call_in_dispatch_mode(self, composite, *args, **kwargs)
        try:
            function = self._replacement(op, name, args, kwargs)
            return op(*args, **kwargs) if function is None else _as_op(op, function, args, kwargs)
        except ops.NotInvariant as error:
            self._on_unknown(op, str(error))
        return op(*args, **kwargs)

    def _replacement(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        """Returns the functional form of what this call should run, or None if the op is exact on these operands."""
        given = (*args, *kwargs.values())
        operands = [
            x for part in given for x in (part if isinstance(part, list | tuple) else [part]) if isinstance(x, Tensor)
        ]
        is_complex, is_elementwise = any(x.is_complex() for x in operands), torch.Tag.pointwise in op.tags
        if not operands or any(x.is_meta for x in operands) or _only_moves(op, name, args, kwargs):
            return None
        if (
            name in known_ops.ARITHMETIC
            and not is_complex
            and torch_private.named_arguments(op, args, kwargs).get("alpha", 1) == 1
        ):
            return None
        if not any(map(ops.has_fractions, operands)) and name not in ("sort", "topk"):
            return functools.partial(self._on_integers, op, name) if is_elementwise else None
        if name in self._replacements and not is_complex:
            return self._replacements[name]
        if is_elementwise or name in known_ops.IN_FLOAT64 or name in self._replacements:
            return functools.partial(ops.in_float64, _functional(op, name))
        raise ops.NotInvariant

    def _on_integers(self, op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Runs an elementwise op. Some, such as `log`, turn integers into floats."""
        out = _functional(op, name)(*args, **kwargs)
        if not isinstance(out, Tensor) or not out.is_floating_point():
            return out
        floats = [x.to(out.dtype) if isinstance(x, Tensor) else x for x in args]
        return torch_private.call_in_dispatch_mode(self, _functional(op, name), *floats, **kwargs)


@functools.cache
def _name_unless_exact(op: Any) -> str | None:
    name = torch_private.op_name(op)
    name = name if name.endswith("__") else name.removesuffix("_")
    if op.namespace != "aten":
        return None if op.namespace in known_ops.NAMESPACES else str(op)
    # Random ops are as invariant as the random state is. torch also tags attention so, for its dropout.
    is_random = torch.Tag.nondeterministic_seeded in op.tags and not any(word in name for word in _NOT_ONLY_RANDOM)
    is_exact = name in known_ops.EXACT or name in known_ops.LEFT_ALONE or torch_private.is_view_op(op)
    return None if is_exact or is_random or name.startswith("sym_") else name


_NOT_ONLY_RANDOM = ("attention", "rnn", "lstm", "gru")


def _only_moves(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    flag = _MOVES_UNLESS_IT_ADDS.get(name)
    return flag is not None and not torch_private.named_arguments(op, args, kwargs).get(flag)


def _functional(op: Any, name: str) -> Any:
    return getattr(torch.ops.aten, name) if torch_private.written_arguments(op) else op


def _as_op(op: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a functional form, and puts its result where an in-place op or an `out=` argument wants it."""
    if not torch_private.written_arguments(op):
        return function(*args, **kwargs)
    if not (names := torch_private.out_arguments(op)):
        return args[0].copy_(function(*args, **kwargs))
    results = function(*args, **{name: value for name, value in kwargs.items() if name not in names})
    results = [results] if isinstance(results, Tensor) else results
    outs = [kwargs[name].resize_(result.shape).copy_(result) for name, result in zip(names, results)]
    return outs[0] if len(outs) == 1 else tuple(outs)
