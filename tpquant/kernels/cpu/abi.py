"""The library's C interface in Python: each struct and enum of csrc/abi.h is a class here, under the same name."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tpquant.formats.elements import FP4, INT4
from tpquant.kernels.cpu import header

_SOURCE = (Path(__file__).parent / "csrc/abi.h").read_bytes()
CHECKSUM = zlib.crc32(_SOURCE)  # setup.py builds the same number into the library
CLASSES = header.parse(_SOURCE.decode())
globals().update(CLASSES)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


_DTYPES = {
    "NONE": None,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "E4M3": torch.float8_e4m3fn,
    "E5M2": torch.float8_e5m2,
    "E8M0": torch.float8_e8m0fnu,
    "U4": INT4,
    "E2M1": FP4,
}
DTYPE_IDS = {_DTYPES[member.name]: member.value for member in CLASSES["Dtype"]}
_Strided = CLASSES["Strided"]


def strided(x: torch.Tensor) -> Any:
    """Returns the `Strided` of a tensor of up to four dims, of which the last is contiguous."""
    return _Strided(x.data_ptr(), DTYPE_IDS[x.dtype], (0, 0, 0, *x.stride())[-4:-1])
