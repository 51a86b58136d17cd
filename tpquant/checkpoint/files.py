"""Safetensors files, read a slice at a time and written a tensor at a time.

The safetensors library maps or buffers whole files, and cannot say which tensor a damaged file has lost.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from tpquant.layout import Ranges, length, with_local_starts

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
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
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BUFFER_BYTES = 4 << 20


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
        """These ranges of each dim, or all of it. Of the rest, only a few rows are in memory at a time."""
        shape = self.shape or (1,)
        ranges = ranges or tuple(((0, size),) for size in shape)
        out = torch.empty([*map(length, ranges), self.dtype.itemsize], dtype=torch.uint8, device="cpu")
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        height = max(1, _BUFFER_BYTES // max(1, row_bytes))
        with open(self.file, "rb") as file:
            for (start, stop), at in with_local_starts(ranges[0]) if out.numel() else ():
                file.seek(self.offset + start * row_bytes)
                for top in range(start, stop, height):
                    rows = out.new_empty((min(height, stop - top), *shape[1:], self.dtype.itemsize))
                    if file.readinto(rows.numpy().data) != rows.numel():
                        raise ValueError(f"{self} is cut short")
                    for dim, own in enumerate(ranges[1:], 1):
                        pieces = [rows.narrow(dim, first, end - first) for first, end in own]
                        rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
                    out[at + top - start :][: len(rows)] = rows
        return out.view(self.dtype).view(out.shape[: len(self.shape)])


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # from bytes, json finds the encoding and skips a BOM
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_headers(source: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Every tensor of a folder or a single file, and the files' metadata merged."""
    listed: Mapping[str, str] = {}
    if source.is_file():
        files = [source]
    elif (source / SINGLE).exists():
        files = [source / SINGLE]
    elif (source / INDEX).exists():
        listed = read_json(source / INDEX).get("weight_map") or {}
        if not listed:
            raise ValueError(f"{source / INDEX} has no weight_map")
        files = [_inside(source, name) for name in dict.fromkeys(listed.values())]
    elif len(files := list(source.glob("*.safetensors"))) != 1:
        raise FileNotFoundError(
            f"{source} has neither {SINGLE} nor {INDEX}. tpquant loads no pickle (.bin, .pt); convert those first"
        )
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for file in files:
        if not file.exists():
            raise FileNotFoundError(
                f"{file} is missing; it holds {next(k for k in listed if source / listed[k] == file)}"
            )
        header, data_start = _read_header(file)
        metadata |= header.pop("__metadata__", None) or {}
        for name, fields in header.items():
            if name not in listed or source / listed[name] == file:
                entries[name] = _entry(file, name, fields, data_start)
    if lost := listed.keys() - entries.keys():
        raise ValueError(f"{source / listed[min(lost)]} does not hold {min(lost)}, as the index says it does")
    return entries, metadata


def _inside(folder: Path, name: str) -> Path:
    file = folder / str(name)
    # In the hub's cache, a snapshot's files are links into the cache's own store.
    home = folder.resolve()
    repositories = [parent.parent for parent in home.parents if parent.name == "snapshots"]
    roots = [home, *(store / "blobs" for repository in repositories for store in (repository, repository.parent))]
    if (
        Path(str(name)).is_absolute()
        or ".." in file.parts[len(folder.parts) :]
        or not any(map(file.resolve().is_relative_to, roots))
    ):
        raise ValueError(f"{folder / INDEX} names {name!r}, which is outside its folder")
    return file


def _read_header(file: Path) -> tuple[dict[str, Any], int]:
    with open(file, "rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            if size <= min(100 << 20, file.stat().st_size - 8) and isinstance(
                header := json.loads(stream.read(size)), dict
            ):
                return header, 8 + size
        except ValueError:
            pass
    raise ValueError(f"{file} is not a safetensors file, or is cut short within its header")


def _entry(file: Path, name: str, fields: Any, data_start: int) -> Entry:
    try:
        dtype, shape, (start, stop) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
        if dtype not in DTYPES:
            raise NotImplementedError(f"{name} in {file} has the dtype {dtype}, which tpquant does not read")
        valid = min((start, *shape)) >= 0 and stop - start == math.prod(shape) * DTYPES[dtype].itemsize
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"{file} has a damaged header entry for {name}")
    if data_start + stop > file.stat().st_size:
        raise ValueError(f"{file} is cut short: {name} ends past its last byte. Download or copy it again")
    return Entry(file, name, DTYPES[dtype], shape, data_start + start)


class FileWriter:
    """Appends tensors after `header_room` bytes, where `close` then puts the header."""

    def __init__(self, path: Path, header_room: int) -> None:
        self.path, self.size = path, 0
        self.header: dict[str, Any] = {}
        self._room = header_room + -header_room % 8
        self._ragged: dict[str, Tensor] = {}
        self._file: BinaryIO = open(path, "wb")  # noqa: SIM115  (closed by `close` or `abandon`)
        self._file.seek(8 + self._room)

    def add(self, name: str, tensor: Tensor) -> None:
        if tensor.nbytes % 8:  # the format allows no gaps, so these go last, where they misalign nothing
            self._ragged[name] = tensor
        else:
            self._write(name, tensor)

    def close(self, metadata: dict[str, str]) -> None:
        for name, tensor in sorted(self._ragged.items(), key=lambda item: -item[1].itemsize):
            self._write(name, tensor)
        header = json.dumps({"__metadata__": {"format": "pt", **metadata}, **self.header}).encode()
        assert len(header) <= self._room
        with self._file as file:
            file.seek(0)
            file.write(self._room.to_bytes(8, "little") + header.ljust(self._room))
            file.flush()
            os.fsync(file.fileno())

    def abandon(self) -> None:
        self._file.raw.close()  # type: ignore[attr-defined]  # without flushing, which could fail again

    def _write(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in _DTYPE_NAMES:
            raise NotImplementedError(f"{name} has the dtype {tensor.dtype}, which tpquant does not write")
        offsets = [self.size, self.size + tensor.nbytes]
        self.header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        if tensor.numel():
            self._file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self.size = offsets[1]
