"""Measures how large each input of each layer is on a user's batches, with the same result at any world size.

The model runs as under int8-exact and `invariant_`, so that every layer sees the same bits however it is split.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.comm.agreement import failing_together
from tpquant.comm.collectives import all_max
from tpquant.invariant.apply import install
from tpquant.invariant.mode import InvariantWherePossible
from tpquant.linear import TPContext
from tpquant.nn import dispatch, experts, modules
from tpquant.nn.arguments import Arguments, arguments_of, copied
from tpquant.nn.modules import Slot
from tpquant.nn.shallow_copy import shallow_copy
from tpquant.nn.shards import groups_of, mark_of, slot_region
from tpquant.sharding.layout import indices
from tpquant.tensor import QuantizedTensor
from tpquant.training.linear import TrainingLinearFn
from tpquant.training.straight_through import StraightThrough

_EXACT = StraightThrough((1, 0), torch.int16)


@torch.no_grad()
def input_importance(model: nn.Module, chosen: list[list[Slot]], batches: Iterable[Any]) -> dict[str, Tensor]:
    """Returns the summed squares of each chosen weight's inputs, as `[..., inputs]`, by its first holder's name."""
    with failing_together(*groups_of(model)):
        calls = _checked(model, batches)
    recorders = _run(model, calls)
    importance = {}
    for slots in chosen:
        first, region = slots[0], slot_region(slots[0])
        inputs = region.shape[-2 if modules.stores_transposed(first.module) else -1]
        device = torch_private.stored_local(first.get()).device
        squares = torch.zeros((*region.shape[:-2], inputs), dtype=torch.float64, device=device)
        for slot in (slot for slot in slots if slot.module in recorders):
            recorders[slot.module].add_to(squares, slot)
        for group in region.groups:
            squares = all_max(squares, group)
        # The last bits of a sum depend on how many inputs were summed at once. Few bits are enough.
        importance[first.fqn] = (squares / squares.amax(-1, keepdim=True).clamp(min=1e-300)).bfloat16().cpu()
    with failing_together(*groups_of(model)):
        if spoiled := next((name for name, values in importance.items() if values.isnan().any()), None):
            raise ValueError(f"on the calibration batches, the input of {spoiled} holds NaN or infinity")
    return importance


def _checked(model: nn.Module, batches: Iterable[Any]) -> list[Arguments]:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration is a list of batches; put this {type(batches).__name__} in one")
    if not (batches := list(batches)):
        raise ValueError("calibration has no batch")
    for batch in batches:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise TypeError(
                f"a calibration batch is what the model is called with, such as token ids; got {type(batch).__name__}"
            )
    if any(torch_private.stored_local(parameter).is_meta for parameter in model.parameters()):
        raise ValueError("calibration runs the model, so it cannot be on the meta device")
    return [arguments_of(batch) for batch in batches]


def _run(model: nn.Module, batches: list[Arguments]) -> dict[nn.Module, "_Recorder"]:
    recorders = {module: _Recorder(module) for module in model.modules() if _can_record(module)}
    copy = shallow_copy(model)
    install(copy, InvariantWherePossible)
    for module, copied_module in zip(model.modules(), copy.modules()):
        copied_module.training = False
        if module in recorders:
            dispatch.set_linear_fn(copied_module, recorders[module])
    for batch in batches:
        args, kwargs = copied(batch, Tensor.clone)
        copy(*args, **kwargs)
    torch_private.reshard_fsdp(model)
    return recorders


def _can_record(module: nn.Module) -> bool:
    is_known = (modules.is_linear(module) and modules.is_plain_linear(module)) or modules.is_experts(module)
    weights = map(torch_private.stored_local, module.parameters(recurse=False))
    return (
        is_known and not dispatch.patched_forward(module) and not any(isinstance(x, QuantizedTensor) for x in weights)
    )


class _Recorder(TrainingLinearFn):
    def __init__(self, module: nn.Module) -> None:
        # Experts run their two stacks in turn.
        self._turns = itertools.cycle(
            [experts.up_name(module), "down_proj"] if modules.is_experts(module) else ["weight"]
        )
        self._squares: dict[str, Tensor] = {}
        self._tp_contexts: dict[str, TPContext] = {}

    def on_shards(self, x: Tensor, weight: Tensor, bias: Tensor | None, tp: TPContext, ends: Tensor | None) -> Tensor:
        name, squares = next(self._turns), x.unsqueeze(0).flatten(0, -2).double().square()
        if ends is None:
            summed = squares.sum(0)
        else:
            summed = torch.stack(
                [squares[start:stop].sum(0) for start, stop in itertools.pairwise([0, *ends.tolist()])]
            )
        self._squares[name], self._tp_contexts[name] = summed + self._squares.get(name, 0), tp
        return _EXACT.on_shards(x, weight, bias, tp, ends)

    def add_to(self, whole: Tensor, slot: Slot) -> None:
        """Adds what this rank saw, at the places of its inputs and experts."""
        if slot.attribute not in self._squares:
            return
        squares, tp = self._squares[slot.attribute].to(whole.device), self._tp_contexts[slot.attribute]
        if tp.splits_inputs:
            places = indices(tp.layout.ranges[tp.group.rank], whole.device)
            squares = squares.new_zeros((*squares.shape[:-1], whole.shape[-1])).index_copy(-1, places, squares)
        if squares.shape == whole.shape:
            whole += squares
        else:
            layout, mesh = mark_of(slot)  # type: ignore[misc]
            whole.index_add_(0, indices(layout.ranges[mesh.get_local_rank()], whole.device), squares)
