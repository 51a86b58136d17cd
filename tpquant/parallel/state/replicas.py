"""Keeps what every rank holds whole the same on all: the weights that they start from, and the gradients."""

import contextlib
import functools
import math
import weakref
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.comm.agreement import post_and_collect
from tpquant.comm.group import Group, exchange, group_of
from tpquant.nn import modules
from tpquant.nn.shards import mark_of, slot_groups
from tpquant.parallel.styles.base import site_of
from tpquant.tensor import QuantizedTensor

_WAIT_SECONDS = 10
_SAMPLED_BYTES = 4096


@contextlib.contextmanager
def first_ranks_weights(model: nn.Module, mesh: DeviceMesh, skipped: Collection[str] = ()) -> Iterator[None]:
    """Gives every rank rank 0's parameters and buffers, as DDP does. If the body raises, each gets its own back."""
    group = group_of(mesh)
    slots = [tied[0] for tied in modules.slots_by_parameter(model)]
    if not any(map(site_of, model.modules())):  # once a model has run sharded, a buffer may be a rank's own cache
        slots += [modules.slot_named(model, name) for name, _ in model.named_buffers()]
    whole = {slot.fqn: slot.get() for slot in slots if slot.fqn not in skipped and not mark_of(slot)}
    is_alone = group.size == 1 or torch_private.is_fake(torch_private.process_group(group.name))
    parts = {} if is_alone else {name: found for name, tensor in whole.items() if (found := _parts(tensor))}
    everyones = exchange({name: _described(found) for name, found in parts.items()}, group) if not is_alone else [{}]
    before = []
    for name, (shapes, digests) in everyones[0].items():
        others = [theirs.get(name, (None, None)) for theirs in everyones]
        if all(other == shapes for other, _ in others) and any(other != digests for _, other in others):
            before += [(part, part.clone()) for part in parts[name]]
    for part, _ in before:
        _overwrite(part, _from_first_rank(part, mesh))
    try:
        yield
    except BaseException:
        for part, values in before:
            _overwrite(part, values)
        raise


def _parts(tensor: Tensor) -> list[Tensor]:
    """Returns the plain tensors that hold its values, if it is whole and has any."""
    if type(tensor) not in (Tensor, nn.Parameter, QuantizedTensor) or tensor.is_meta or tensor.layout != torch.strided:
        return []
    return [part.detach() for part in (tensor.parts() if isinstance(tensor, QuantizedTensor) else [tensor])]


def _described(parts: list[Tensor]) -> tuple[list[Any], list[Any]]:
    return [(tuple(part.shape), str(part.dtype)) for part in parts], [_digest(_bytes(part)) for part in parts]


def _bytes(part: Tensor) -> Tensor:
    flat = part.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _digest(data: Tensor) -> tuple[int, int]:
    """Returns a sum, which sees every byte at the speed of memory, and the hash of a sample, which sees their order."""
    is_aligned = len(data) > 0 and len(data) % 8 == 0 and data.storage_offset() % 8 == 0
    words = data.view(torch.int64) if is_aligned else data
    return int(words.sum()), zlib.crc32(data[:: len(data) // _SAMPLED_BYTES | 1].cpu().numpy().tobytes())


def _from_first_rank(part: Tensor, mesh: DeviceMesh) -> Tensor:
    data = _bytes(part).to(mesh.device_type, copy=True)
    dist.broadcast(data, group=mesh.get_group(), group_src=0)
    return data.view(part.dtype).view(part.shape)


def _overwrite(part: Tensor, values: Tensor) -> None:
    with torch.inference_mode(part.is_inference()):
        part.copy_(values)


class GradientCheck:
    """Raises at the end of a backward pass if the ranks have different gradients for a parameter that is not split.

    Each parameter is compared until the ranks have agreed on a gradient that is not zero.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group
        self._agreed: set[str] = set()
        self._hooks: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_hooks": []}

    def await_backward(self) -> None:
        for earlier in self._hooks:
            earlier.remove()
        # The collector cannot see through a tensor's hooks, so a strong reference would keep the model for ever.
        hook = functools.partial(_in_backward, weakref.ref(self))
        waited_for = (slot.get() for slot in self._pending())
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(hook) for parameter in waited_for if parameter.is_leaf
        ]

    def compare_after_backward(self) -> None:
        if self._hooks:
            self._hooks, hooks = [], self._hooks
            torch_private.after_this_backward(lambda: self._compare(hooks))

    def _pending(self) -> list[modules.Slot]:
        trained = (name for name, parameter in self._model.named_parameters() if parameter.requires_grad)
        slots = (modules.slot_named(self._model, name) for name in trained if name not in self._agreed)
        pending = []
        for slot in slots:
            if self._is_whole(slot):
                pending.append(slot)
            else:
                self._agreed.add(slot.fqn)
        return pending

    def _is_whole(self, slot: modules.Slot) -> bool:
        """Whether all ranks of this group hold the same part of it. FSDP may still split it between other groups."""
        ours = _members(self._group)
        return all(len(ours & _members(group)) == 1 for group in slot_groups(slot))

    @torch.no_grad()
    def _compare(self, hooks: list[Any]) -> None:
        for hook in hooks:
            hook.remove()
        grads: dict[str, Any] = {slot.fqn: slot.get().grad for slot in self._pending()}
        local_summaries = {name: _summary(grad) for name, grad in grads.items() if _is_comparable(grad)}
        everyones = post_and_collect(self._group, "tpquant/gradients", local_summaries, _WAIT_SECONDS)
        names = list(dict.fromkeys(name for theirs in everyones for name in theirs))
        summaries = {name: [theirs.get(name, (0.0, 0.0)) for theirs in everyones] for name in names}
        norms = {name: [norm for norm, _ in found] for name, found in summaries.items()}
        finite = [name for name in names if all(map(math.isfinite, norms[name]))]
        largest = max((max(norms[name]) for name in finite), default=0)
        if different := [name for name in finite if _differ(summaries[name], largest)]:
            raise RuntimeError(
                f"the ranks have different gradients for {_listed(different)}, which each of them holds whole. A "
                "module that sees only this rank's tokens needs the style sequence_parallel, and one that sees only "
                "its features replicated_with_grad_allreduce, or in a style of your own comm.fan_out(parameter, "
                "site.mesh). Also check that all ranks compute the same loss"
            )
        self._agreed.update(name for name in finite if max(norms[name]) > 0)


def _in_backward(check: "weakref.ref[GradientCheck]", parameter: Tensor) -> None:
    if alive := check():
        alive.compare_after_backward()


def _members(group: Group) -> set[int]:
    return set(dist.get_process_group_ranks(torch_private.process_group(group.name)))


def _is_comparable(grad: Any) -> bool:
    is_partial = isinstance(grad, DTensor) and any(placement.is_partial() for placement in grad.placements)
    return grad is not None and not is_partial and not grad.is_meta and grad.is_floating_point()


def _summary(grad: Tensor) -> tuple[float, float]:
    """Returns a gradient's norm, and its dot product with a vector that is the same on every rank."""
    flat = torch_private.stored_local(grad).to_dense().flatten().float()
    direction = torch.arange(len(flat), device=flat.device).float().sin()
    return flat.norm().item(), (flat * direction).sum().item()


def _differ(summaries: list[Any], largest: float) -> bool:
    """Whether the ranks' gradients differ by more than rounding.

    A GPU's atomic sums differ in their last bits, which is all that a gradient of nearly zero has.
    """
    tolerance = 1e-2 * max(norm for norm, _ in summaries) + 1e-5 * largest
    return any(max(values) - min(values) > tolerance for values in zip(*summaries))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
