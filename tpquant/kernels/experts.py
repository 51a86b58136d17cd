"""Runs a stack of weights on a backend that only knows matrices."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tpquant.kernels.interface import Backend, LinearSpec, Weight


class OneByOne:
    """A `Backend` that calls another once for each expert in use. A token with no expert gets zeros."""

    def __init__(self, matrices: Backend) -> None:
        self._matrices = matrices

    def activation_scales(self, x: Tensor, spec: LinearSpec) -> Tensor:
        return self._matrices.activation_scales(x, spec)

    def accumulate(self, x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
        sums = x.new_zeros((len(x), weight.outputs), dtype=weight.spec.sums_dtype)
        for run, expert in _runs(weight):
            sums[run] = self._matrices.accumulate(x[run], expert, _part(x_scales, run))
        return sums

    def finish(
        self, sums: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        out = torch.zeros_like(sums, dtype=dtype)
        for run, expert in _runs(weight):
            out[run] = self._matrices.finish(sums[run], expert, bias, _part(x_scales, run), dtype)
        return out

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        out = x.new_zeros((len(x), weight.outputs))
        for run, expert in _runs(weight):
            out[run] = self._matrices.linear(x[run], expert, bias)
        return out

    def prepare(self, weight: Weight, dtype: torch.dtype) -> None:
        return None


def _runs(stack: Weight) -> Iterator[tuple[slice, Weight]]:
    """Yields the run of tokens and the weight of each expert in use."""
    assert stack.ends is not None
    for index, (start, stop) in enumerate(itertools.pairwise([0, *stack.ends.tolist()])):
        if stop > start:
            yield slice(start, stop), stack.expert(index)


def _part(x_scales: Tensor | None, run: slice) -> Tensor | None:
    return None if x_scales is None else x_scales[run]
