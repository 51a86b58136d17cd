"""Reads safetensors files, a slice at a time.

The safetensors library validates them. Its reader is not used, because it holds a whole tensor to give some columns.
"""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

from tpquant._support.heap import with_huge_pages
from tpquant.checkpoint.io.file_names import INDEX, INDEX_SUFFIX
from tpquant.checkpoint.io.json_files import read_json
from tpquant.checkpoint.io.paths import check_inside, check_is_file
from tpquant.sharding.layout import Ranges, length, with_local_starts

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "C64": torch.complex64,
    "BOOL": torch.bool,
}
_BUFFER_BYTES = 4 << 20
_LARGEST_HEADER_BYTES = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    """One tensor in a file."""

    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    def read(self, ranges: tuple[Ranges, ...] | None = None) -> Tensor:
        """Reads these ranges of each dim, or all of it. Of the rest, only a few rows are in memory at a time."""
        shape = self.shape or (1,)
        ranges = ranges or tuple(((0, size),) for size in shape)
        out = with_huge_pages(torch.empty([*map(length, ranges), self.dtype.itemsize], dtype=torch.uint8, device="cpu"))
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        height = max(1, _BUFFER_BYTES // max(1, row_bytes))
        takes_whole_rows = all(spans == ((0, size),) for spans, size in zip(ranges[1:], shape[1:]))
        with open(self.file, "rb") as file:
            for (start, stop), at in with_local_starts(ranges[0]) if out.numel() else ():
                file.seek(self.offset + start * row_bytes)
                for top in range(start, stop, height):
                    target = out[at + top - start :][: min(height, stop - top)]
                    rows = target if takes_whole_rows else out.new_empty((len(target), *shape[1:], self.dtype.itemsize))
                    if file.readinto(rows.numpy().data) != rows.numel():
                        raise ValueError(f"{self} is cut short")
                    if takes_whole_rows:
                        continue
                    for dim, spans in enumerate(ranges[1:], 1):
                        pieces = [rows.narrow(dim, first, end - first) for first, end in spans]
                        rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
                    target.copy_(rows)
        return out.view(self.dtype).view(out.shape[: len(self.shape)])


def read_index(folder: Path, name: str = INDEX) -> dict[str, str]:
    """Returns the name of each tensor's file."""
    listed = read_json(folder / name).get("weight_map")
    if not (listed and isinstance(listed, dict) and all(isinstance(file, str) for file in listed.values())):
        raise ValueError(f"{folder / name} needs a weight_map: an object that gives each tensor's file name")
    return listed


def read_headers(source: Path, folder: Path | None = None) -> tuple[dict[str, Entry], dict[str, str]]:
    """Returns every tensor of a file, or of the files in `folder` that an index names, and the merged metadata."""
    if not source.name.endswith(INDEX_SUFFIX):
        return _read_header(source)
    folder, listed = folder or source.parent, read_index(source.parent, source.name)
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for name in sorted(set(listed.values())):  # as in transformers, a later file's tensor replaces an earlier one's
        check_inside(folder, name, source)
        if not os.path.lexists(folder / name):
            held = next(tensor for tensor, file in listed.items() if file == name)
            raise FileNotFoundError(f"{folder / name} is missing; it holds {held}")
        file_entries, file_metadata = _read_header(folder / name)
        entries |= file_entries
        metadata |= file_metadata
    if lost := listed.keys() - entries.keys():
        raise ValueError(f"{folder / listed[min(lost)]} does not hold {min(lost)}, as the index says it does")
    return entries, metadata


def _read_header(file: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    check_is_file(file)
    with open(file, "rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        if size > min(_LARGEST_HEADER_BYTES, file.stat().st_size - 8):
            raise ValueError(f"{file} is not a safetensors file, or is cut short within its header")
        text = stream.read(size)
    try:
        with safetensors.safe_open(file, "numpy") as validated:
            metadata = validated.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is {_damage(text, file.stat().st_size - 8 - size) or f'damaged: {error}'}") from None
    # The library does not tell where a tensor starts. A dtype that torch lacks is no error until it is needed.
    entries = {}
    for name, fields in sorted(json.loads(text).items()):
        if name != "__metadata__":
            dtype, offset = DTYPES.get(fields["dtype"], torch.bits8), 8 + size + fields["data_offsets"][0]
            entries[name] = Entry(file, name, dtype, tuple(fields["shape"]), offset)
    return entries, metadata


def _damage(header: bytes, data_bytes: int) -> str | None:
    """Names a tensor that a short file has lost, which the library does not."""
    try:
        tensors = {name: fields for name, fields in json.loads(header).items() if name != "__metadata__"}
        lost = next(name for name, fields in tensors.items() if fields["data_offsets"][1] > data_bytes)
    except Exception:  # the header itself is what is damaged
        return None
    return f"cut short: {lost} ends past its last byte. Download or copy it again"
