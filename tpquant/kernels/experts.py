"""The stages of reference.py for a stack of weights, and tokens that are sorted by expert."""

import itertools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tpquant.kernels import casts, cuda
from tpquant.kernels.spec import LinearSpec


def backend(matrices: ModuleType, ends: Tensor, block: int, offset: int) -> Any:
    """`ends` has the end of each expert's run of tokens. `block` and `offset` are the stack dim's."""
    return _OneLaunch(ends, block, offset) if matrices is cuda else _OneByOne(matrices, ends, block, offset)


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


def _of(x_scales: Tensor | None, run: slice) -> Tensor | None:
    return None if x_scales is None else x_scales[run]


class _OneLaunch:
    """Leaves `ends` on the GPU, so that the host does not wait for it."""

    activation_scales = staticmethod(cuda.activation_scales)

    def __init__(self, ends: Tensor, block: int, offset: int) -> None:
        self._experts = ends, block, offset

    def accumulate(self, x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, x_scales: Tensor | None) -> Tensor:
        return cuda.accumulate(x, codes, scale, spec, x_scales, self._experts)

    def finish(
        self,
        sums: Tensor,
        codes: Tensor,
        scale: Tensor,
        bias: None,
        spec: LinearSpec,
        x_scales: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        if not spec.exact:
            return sums.to(dtype)
        ends, block, offset = self._experts
        by_expert = casts.spread(scale[..., 0], codes.shape[:2], [(block, offset), (spec.row_block, spec.row_offset)])
        tokens = torch.arange(len(sums), device=sums.device, dtype=ends.dtype)
        experts = torch.searchsorted(ends, tokens, right=True).clamp(max=len(by_expert) - 1)
        return (sums.float() * x_scales * by_expert.index_select(0, experts)).to(dtype)
