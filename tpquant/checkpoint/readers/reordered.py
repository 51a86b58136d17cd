"""Weights whose inputs were sorted before they were grouped, so that a group's inputs lie anywhere in a row."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Box, Quantized, Stored
from tpquant.sharding.region import Region


def regrouped(weight: Quantized, groups_of_inputs: Entry | None) -> Quantized:
    """Reads each input with its group's scale, unless the groups are in order after all.

    `Quantized.read` then sorts the inputs that a rank has read. A stack has a row of groups for each matrix.
    """
    if groups_of_inputs is None:
        return weight
    groups, (*stack, _, inputs), count = groups_of_inputs.read().long(), weight.shape, weight.scale.shape[-1]
    if groups.shape == (*stack, inputs) and (groups == -1).all():  # which compressed-tensors writes for no order
        return weight
    if groups.shape != (*stack, inputs) or ((groups < 0) | (groups >= count)).any():
        raise ValueError(f"{groups_of_inputs} must name one of {count} groups for each of {inputs} inputs")
    if (groups == torch.arange(inputs, device="cpu") // (weight.block[1] or inputs)).all():
        return weight
    scale, extra = (part and _ForEachInput(part, groups) for part in (weight.scale, weight.extra))
    return dataclasses.replace(weight, scale=scale, extra=extra, block=(1, 1))  # type: ignore[arg-type]


def by_group(part: Stored) -> Stored:
    """Returns a weight's scales as they are stored, with one for each group even if the groups are reordered."""
    return part.by_group if isinstance(part, _ForEachInput) else part


@dataclass(frozen=True, eq=False)
class _ForEachInput:
    by_group: Stored
    groups: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.by_group.shape[:-1], self.groups.shape[-1])

    def __str__(self) -> str:
        return str(self.by_group)

    def read(self, ranges: Box) -> Tensor:
        whole_rows = self.by_group.read((*ranges[:-1], ((0, self.by_group.shape[-1]),)))
        groups = Region(tuple(self.groups.shape), (*ranges[:-2], ranges[-1]), ()).take(self.groups)
        return whole_rows.gather(-1, groups.unsqueeze(-2).expand(*whole_rows.shape[:-1], -1))
