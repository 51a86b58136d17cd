"""Writes safetensors files, a tensor at a time."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from tpquant.checkpoint.io.file_names import INDEX, WEIGHTS
from tpquant.checkpoint.io.safetensors_reader import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ShardedWriter:
    """Fills files of about `max_bytes`, and then names them and writes their index.

    Args:
        names: Every weight that may be added, from which the room for a header is worked out.
        metadata: What goes into every file's header.
    """

    def __init__(self, folder: Path, names: list[str], metadata: dict[str, str], max_bytes: int) -> None:
        self._folder, self._common_metadata, self._max_bytes = folder, metadata, max_bytes
        # Enough for every weight to have five tensors and a description.
        self._room = 256 + len(json.dumps(metadata)) + sum(6 * len(json.dumps(name)) + 1000 for name in names)
        self._files: list[FileWriter] = []
        self._next_file()

    def add(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        """Writes one weight's tensors and metadata, all into the same file."""
        if self._files[-1].size >= self._max_bytes:
            self._files[-1].close(self._metadata)
            self._next_file()
        self._metadata.update(metadata)
        for name, tensor in tensors.items():
            self._files[-1].add(name, tensor)

    def finish(self) -> None:
        self._files[-1].close(self._metadata)
        count = len(self._files)
        weight_map: dict[str, str] = {}
        for number, file in enumerate(self._files, 1):
            name = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            file.path.rename(self._folder / name)
            weight_map |= dict.fromkeys(file.header, name)
        if count > 1:
            index = {"metadata": {"total_size": sum(file.size for file in self._files)}, "weight_map": weight_map}
            (self._folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def abandon(self) -> None:
        self._files[-1].abandon()

    def _next_file(self) -> None:
        self._files.append(FileWriter(self._folder / f"{len(self._files)}.partial", self._room))
        self._metadata = dict(self._common_metadata)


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
