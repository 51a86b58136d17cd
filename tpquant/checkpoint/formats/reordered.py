"""Weights whose inputs were sorted before they were grouped, so that a group's inputs lie anywhere in a row."""

import dataclasses
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.stored import Box, Quantized, Stored
from tpquant.sharding.layout import take


def regrouped(weight: Quantized, groups_of_inputs: Entry | None) -> Quantized:
    """Each input gets a copy of its group's scale, unless the groups are in order after all."""
    if groups_of_inputs is None:
        return weight
    groups, inputs, count = groups_of_inputs.read().long(), weight.shape[-1], weight.scale.shape[-1]
    if groups.shape != (inputs,) or ((groups < -1) | (groups >= count)).any():
        raise ValueError(f"{groups_of_inputs} must name one of {count} groups for each of {inputs} inputs")
    if (groups == -1).any() or torch.equal(groups, torch.arange(inputs, device="cpu") // (weight.block[1] or inputs)):
        return weight
    warnings.warn(
        "this checkpoint has reordered groups (desc_act or actorder). Its weights are read exactly, but each needs a "
        "scale of its own, so they take more memory than bfloat16 and run on slow kernels. Prefer a checkpoint "
        "without reordering",
        stacklevel=1,  # one place, so that it is shown once
    )
    scale, extra = (part and _ForEachInput(part, groups) for part in (weight.scale, weight.extra))
    return dataclasses.replace(weight, scale=scale, extra=extra, block=(1, 1))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class _ForEachInput:
    by_group: Stored
    groups: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.by_group.shape[:-1], len(self.groups))

    def __str__(self) -> str:
        return str(self.by_group)

    def read(self, ranges: Box) -> Tensor:
        whole_rows = self.by_group.read((*ranges[:-1], ((0, self.by_group.shape[-1]),)))
        return whole_rows.index_select(-1, take(self.groups, 0, ranges[-1]))
