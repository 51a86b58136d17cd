"""The stages of reference.py for a stack of weights, and tokens that are sorted by expert."""

import functools
import itertools
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tpquant.kernels import cpu, reference
from tpquant.kernels.cuda.problem import Experts
from tpquant.kernels.spec import LinearSpec


def backend(matrices: ModuleType, ends: Tensor, block: int, offset: int) -> Any:
    """`ends` has the end of each expert's run of tokens. `block` and `offset` are the stack dim's."""
    if matrices in (cpu, reference):
        return _OneByOne(matrices, ends, block, offset)
    # The GPU's kernels read `ends` themselves, so that the host does not wait for it.
    experts = Experts(ends, block, offset)
    return SimpleNamespace(
        activation_scales=matrices.activation_scales,
        accumulate=functools.partial(matrices.accumulate, experts=experts),
        finish=functools.partial(matrices.finish, experts=experts),
        linear=functools.partial(matrices.linear, experts=experts),
    )


class _OneByOne:
    """Calls a backend for matrices once for each expert in use."""

    def __init__(self, backend: Any, ends: Tensor, block: int, offset: int) -> None:
        self._backend = backend
        self.activation_scales = backend.activation_scales
        runs = enumerate(itertools.pairwise([0, *ends.tolist()]))
        # For each expert in use: its tokens, its codes and its scales.
        self._runs = [
            (slice(*run), expert, (expert + offset) // block if block else 0) for expert, run in runs if run[1] > run[0]
        ]

    def accumulate(self, x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, x_scales: Any) -> Tensor:
        sums = x.new_zeros((len(x), codes.shape[1]), dtype=torch.int64 if spec.exact else torch.float32)
        for run, expert, scales in self._runs:
            sums[run] = self._backend.accumulate(x[run], codes[expert], scale[scales], spec, _of(x_scales, run))
        return sums

    def finish(
        self,
        sums: Tensor,
        codes: Tensor,
        scale: Tensor,
        bias: None,
        spec: LinearSpec,
        x_scales: Any,
        dtype: torch.dtype,
    ) -> Tensor:
        out = torch.zeros_like(sums, dtype=dtype)
        for run, expert, scales in self._runs:
            out[run] = self._backend.finish(
                sums[run], codes[expert], scale[scales], bias, spec, _of(x_scales, run), dtype
            )
        return out

    def linear(self, x: Tensor, codes: Tensor, scale: Tensor, bias: None, spec: LinearSpec) -> Tensor:
        x_scales = self.activation_scales(x, spec) if spec.activations else None
        sums = self.accumulate(x, codes, scale, spec, x_scales)
        return self.finish(sums, codes, scale, bias, spec, x_scales, x.dtype)


def _of(x_scales: Tensor | None, run: slice) -> Tensor | None:
    return None if x_scales is None else x_scales[run]
