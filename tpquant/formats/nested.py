"""Nested 4-bit weights: int8 weights with a scale for each row, stored in about half the space.

A group's 4-bit code stands for the int8 code `code * step + base`. In place of a float scale, the group has a pair:
an int16 whose low byte is the step and whose high byte is the signed base. The row's scale is the format's extra.
"""

import torch
from torch import Tensor

LARGEST_CODE = 15
LARGEST_STEP = 17  # 15 of these span an int8


def pairs_of(steps: Tensor, bases: Tensor) -> Tensor:
    return (bases * 256 + steps).to(torch.int16)


def steps_and_bases(pairs: Tensor) -> tuple[Tensor, Tensor]:
    return pairs & 255, pairs >> 8


def check_pairs(pairs: Tensor) -> None:
    """Raises unless every code stands for an int8, which the kernels rely on."""
    steps, bases = steps_and_bases(pairs)
    if pairs.numel() and bases.add_(steps, alpha=LARGEST_CODE).max() > 127:
        raise ValueError(
            "the .scale of a nested weight holds each group's step and base, and these give values that no int8 "
            "holds. To scale such a weight, use mul_, or change the row scales in .extra"
        )
