"""Moves the entries of each rank's own state dict to a layout other than the one that they were saved in."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant.comm.agreement import failing_together, wait_for_all
from tpquant.comm.group import Group, exchange
from tpquant.parallel.state.held_shard import HeldShard, as_held, is_same_part, is_shard, local_part
from tpquant.sharding.layout import Ranges, merged
from tpquant.sharding.region import Mark, Region, region_of
from tpquant.tensor.regrid import as_whole

_WAIT_SECONDS = 120.0  # for ranks that are still reading their files
_REMEDY = (
    "Have each rank load its own file, at the world size that saved it. Whole tensors and torch.distributed.checkpoint "
    "load at any"
)


class Entry(NamedTuple):
    """A shard from a state dict, and the parameter that it must be split like."""

    value: Tensor
    parameter: Tensor
    mark: Mark | None

    @property
    def wanted(self) -> Region:
        return region_of(self.parameter, self.mark)


def resharded(entries: Mapping[str, Entry], groups: Sequence[Group]) -> dict[str, HeldShard]:
    """Returns this rank's part of each entry that is split in another way than its parameter.

    A rank whose entries all fit sends nothing. Otherwise the ranks of `groups` exchange one whole tensor at a time.
    """
    entries = {name: x for name, x in entries.items() if is_shard(x.value) and x.value.shape == x.wanted.shape}
    misfits = [name for name, entry in entries.items() if not _fits(entry)]
    if not misfits:
        return {}
    if all(_has_this_layout(entries[name]) for name in misfits):  # so another rank's may fit, and it would never come
        raise _refusal(misfits[0], entries[misfits[0]], "it is another rank's part")
    _meet(groups, misfits[0], entries[misfits[0]])
    for group in groups:
        misfits = sorted({name for names in exchange(misfits, group) for name in names})
    with failing_together(*groups):
        for name in misfits:
            if name not in entries:
                raise ValueError(f"{name} is a shard in another rank's state dict, but not in this one's. {_REMEDY}")
            if not _was_saved_in_this_place(entries[name].value, groups):
                raise _refusal(name, entries[name], "it is from another rank or world size")
    return {name: _moved(name, entries[name], groups) for name in misfits}


def _fits(entry: Entry) -> bool:
    if isinstance(entry.value, DTensor) and entry.mark and not entry.mark[0].is_chunked:
        return False  # on some other rank, at least
    return is_same_part(as_held(entry.value).region.ranges, entry.wanted.ranges)


def _has_this_layout(entry: Entry) -> bool:
    """Whether an entry is split as its parameter is, whichever rank's part it may be."""
    value, parameter, mark = entry
    if isinstance(value, DTensor):
        return isinstance(parameter, DTensor) and not mark and value.placements == parameter.placements
    return mark is not None and merged(as_held(value).region.ranges[mark[0].dim]) in map(merged, mark[0].ranges)


def _meet(groups: Sequence[Group], name: str, entry: Entry) -> None:
    """Raises unless all ranks come. A shard does not say what the others hold, so theirs might fit."""
    for group in groups:
        try:
            wait_for_all(group, "load_state_dict", _WAIT_SECONDS)
        except RuntimeError as error:
            raise _refusal(name, entry, f"not every rank came to exchange it within {_WAIT_SECONDS:g} s") from error


def _was_saved_in_this_place(value: Tensor, groups: Sequence[Group]) -> bool:
    """Whether a DTensor's mesh, which keeps its coordinate when it is pickled, agrees with these groups."""
    if not isinstance(value, DTensor):
        return True
    mesh, places = value.device_mesh, {(group.rank, group.size) for group in groups}
    saved = zip(mesh.get_coordinate() or (), mesh.shape, value.placements)
    return all((rank, size) in places for rank, size, placement in saved if not placement.is_replicate())


def _moved(name: str, entry: Entry, groups: Sequence[Group]) -> HeldShard:
    given = as_held(entry.value)
    # torch.save can write any format. The copy leaves behind the rest of a storage that the shard is a view of.
    torch.save(given.to("cpu", copy=True), buffer := io.BytesIO())
    files = [buffer.getvalue()]
    for group in groups:
        files = [file for theirs in exchange(files, group) for file in theirs]
    shards = [torch.load(io.BytesIO(file), weights_only=True) for file in files]
    boxes = [box for shard in shards for box in shard.region.boxes(shard.local) if box[1].numel()]
    whole = _joined(boxes, given.shape)
    if whole is None:
        raise _refusal(name, entry, "the ranks' parts do not make up the whole")
    wanted = entry.wanted
    return HeldShard(local_part(as_whole(whole), wanted, name).to(given.device), wanted)


def _joined(boxes: list[tuple[Ranges, Tensor]], shape: Sequence[int], dim: int = 0) -> Tensor | None:
    """Returns the tensor that these boxes cover from `dim` on, or None if they leave a gap. They may overlap."""
    if not boxes or dim == len(shape):
        return boxes[0][1] if boxes else None
    slabs = []
    for start, stop in itertools.pairwise(sorted({0, shape[dim], *(edge for box, _ in boxes for edge in box[dim])})):
        across = [(box, x) for box, x in boxes if box[dim][0] <= start and stop <= box[dim][1]]
        slab = _joined([(box, x.narrow(dim, start - box[dim][0], stop - start)) for box, x in across], shape, dim + 1)
        if slab is None:
            return None
        slabs.append(slab)
    return torch.cat(slabs, dim)


def _refusal(name: str, entry: Entry, reason: str) -> ValueError:
    return ValueError(
        f"{name} was sharded differently, and {reason}: this rank needs {entry.wanted.ranges} but was given "
        f"{as_held(entry.value).region.ranges}. {_REMEDY}"
    )
