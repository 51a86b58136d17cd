"""Prepares a layer's input for its GEMM, in one launch."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant.formats.grid import block_count
from tpquant.kernels.cuda.choice import Operand, next_power_of_2
from tpquant.kernels.cuda.launch import Launcher, allocator_for, packed, tiles_in
from tpquant.kernels.cuda.triton_quantize import quantize_tokens
from tpquant.kernels.interface import LinearSpec

_WIDEST_SPAN = 8192
_PART = 1024
_ENOUGH_PROGRAMS = 256
_TOKEN_MULTIPLE = 4  # cuBLAS wants each group's scales aligned


class Input(NamedTuple):
    """An input in the form of an `Operand`. Both tensors can have room for a few more tokens, which is left unset."""

    rows: Tensor  # contiguous, with a token's inputs in the last dim
    scales: Tensor | None  # [groups, pitch]
    tokens: int
    pitch: int  # the tokens that there is room for


class Quantizer:
    """Quantizes inputs of one width and dtype. With no `operand` it only finds scales."""

    def __init__(
        self, spec: LinearSpec, width: int, dtype: torch.dtype, operand: Operand | None, device: torch.device
    ) -> None:
        self._width, self._operand, self._empty = width, operand, allocator_for(device)
        self._groups = block_count(width, spec.group, spec.group_offset)
        group_size = spec.group if self._groups > 1 else width
        span = min(next_power_of_2(group_size), _WIDEST_SPAN)
        part = min(span, _PART)
        groups_in_tile = _PART // part
        self._tiles, self._parts = tiles_in(self._groups, groups_in_tile), tiles_in(group_size, part)
        self.has_one_scale_a_token = self._groups == 1 and spec.static_scale is None
        element = spec.activation_element
        self.constants: dict[str, Any] = {
            "RULE": spec.rule,
            "LARGEST": element.largest,
            "EPSILON": 0 if element.is_integer else 2.0**-element.mantissa_bits,
            "SMALLEST_NORMAL": 0 if element.is_integer else 2.0**element.min_exponent,
        }
        launcher = functools.partial(
            Launcher,
            quantize_tokens,
            warps=8 if span > 2 * _PART else 4,
            width=width,
            groups=self._groups,
            group_size=group_size,
            group_offset=spec.group_offset if self._groups > 1 else 0,
            static_scale=spec.static_scale,
            **self.constants,
            GROUPS=groups_in_tile,
            SPAN=span,
            PART=part,
        )
        self._finding_scales, self._taking_scales = launcher(), launcher()

    def scales(self, x: Tensor) -> Tensor:
        """Returns the input's scales, `[..., groups]`."""
        scales = x.new_empty((*x.shape[:-1], self._groups), dtype=torch.float32)
        self._finding_scales((x.numel() // self._width, self._tiles, 1), packed(x), None, scales, None, self._groups, 1)
        return scales

    def allocate(self, tokens: int) -> Input:
        operand = self._operand
        assert operand is not None
        pitch = tiles_in(tokens, _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE
        rows = self._empty((pitch * operand.limbs, self._width), operand.dtype)
        scales = self._empty((self._groups, pitch), torch.float32) if operand.has_scales else None
        return Input(rows, scales, tokens, pitch)

    def __call__(self, x: Tensor, tokens: int, x_scales: Tensor | None = None) -> Input:
        rows, scales, _, pitch = quantized = self.allocate(tokens)
        # With few tokens, several programs each find the same scale and then share out the rounding.
        grid = tokens, self._tiles, min(self._parts, tiles_in(_ENOUGH_PROGRAMS, tokens))
        if x_scales is None:
            self._finding_scales(grid, packed(x), None, scales, rows, 1, pitch)
        else:
            self._taking_scales(grid, packed(x), packed(x_scales), scales, rows, 1, pitch)
        return quantized


def quantizer_for(
    spec: LinearSpec, width: int, dtype: torch.dtype, operand: Operand | None, device: torch.device
) -> Quantizer:
    """Returns the quantizer for a layer. Layers that quantize their inputs alike get the same object."""
    without_weight = spec._replace(row_block=0, row_offset=0, col_block=0, col_offset=0, stack_block=0, stack_offset=0)
    return _kept_quantizer(without_weight._replace(extra=0, unit_bits=0), width, dtype, operand, device)


_kept_quantizer = functools.lru_cache(maxsize=4096)(Quantizer)
