"""The structs and enums of csrc/abi.h, which says what each field means. Their sizes are checked on load."""

import enum
from ctypes import POINTER, Structure, c_bool, c_float, c_int64, c_void_p

import torch

from tpquant.formats.elements import FP4, INT4

_DTYPES = (
    None,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
    INT4,
    FP4,
)
DTYPE_IDS = {dtype: index for index, dtype in enumerate(_DTYPES)}


class Status(enum.IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    TIMED_OUT = 2
    PEER_GONE = 3
    MISMATCH = 4
    OUTSIDE_CACHE = 5
    UNKNOWN_ELEMENT = 6


class Collective(enum.IntEnum):
    SUM = 0
    MAX = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3


class Operation(enum.IntEnum):
    COPY = 0
    NEGATE = 1
    ADD = 2
    MULTIPLY = 3


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names]


def _pointers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_void_p) for name in names]


class Element(Structure):
    _fields_ = (("largest", c_float), *_integers("mantissa_bits", "min_exponent", "max_exponent"))


class Spec(Structure):
    _fields_ = (
        *_integers("row_block", "row_offset", "col_block", "col_offset", "extra"),
        ("quantizes_input", c_bool),
        ("exact", c_bool),
        ("activations", Element),
        *_integers("rule", "group", "group_offset"),
        ("static_scale", c_float),
        ("unit", c_float),
    )


class Weight(Structure):
    _fields_ = (
        ("spec", Spec),
        ("codes", c_void_p),
        *_integers("dtype", "outputs", "inputs", "row_stride", "first_code", "readable_codes"),
        ("scale", c_void_p),
        *_integers("scale_dtype", "scale_row_stride", "scale_col_stride"),
        ("extra", c_void_p),
        *_integers("extra_row_stride", "extra_col_stride"),
    )


class LinearCall(Structure):
    _fields_ = (
        ("weight", Weight),
        *_pointers("x", "x_scales", "bias", "out"),
        *_integers("x_dtype", "bias_dtype", "out_dtype", "tokens", "width", "threads"),
    )


class Channel(Structure):
    _fields_ = (("base", c_void_p), *_integers("rank", "size", "slot_bytes", "fd", "spin_ns", "timeout_ns"))


class CollectiveCall(Structure):
    _fields_ = (
        ("channel", Channel),
        ("kind", c_int64),
        *_pointers("input", "out"),
        *_integers("dtype", "bytes", "signature"),
    )


class Rows(Structure):
    _fields_ = (("data", c_void_p), *_integers("dtype", "stride"))


class RowsCall(Structure):
    _fields_ = (
        *((name, Rows) for name in ("x", "factor", "bias", "out")),
        *_integers("rows", "width", "outputs"),
        ("parameter", c_float),
        ("function", c_int64),
        *((name, c_bool) for name in ("centers", "adds_one", "takes_log")),
        ("threads", c_int64),
    )


class SearchCall(Structure):
    _fields_ = (
        ("x", Rows),
        *_pointers("importance", "scales", "zeros"),
        *_integers("rows", "width", "size", "threads"),
        ("symmetric", c_bool),
        ("smallest", c_float),
    )


class Cache(Structure):
    _fields_ = (*_pointers("keys", "values"), *_integers("dtype", "pages", "heads", "key_size", "value_size"))


class Strided(Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int64), ("strides", c_int64 * 3))


class StoreCall(Structure):
    _fields_ = (("cache", Cache), ("key", Strided), ("value", Strided), ("slots", c_void_p), ("tokens", c_int64))


class AttentionCall(Structure):
    _fields_ = (
        ("cache", Cache),
        ("query", Strided),
        *_pointers("table", "spans", "sinks", "out"),
        *_integers("tokens", "heads", "sequences", "table_width"),
        ("scale", c_float),
        ("cap", c_float),
        ("threads", c_int64),
    )


class ArithmeticCall(Structure):
    _fields_ = (("operation", c_int64), ("left", Strided), ("right", Strided), ("out", Strided), ("shape", c_int64 * 4))


class Step(Structure):
    _fields_ = _pointers("function", "call")


class ReplayCall(Structure):
    _fields_ = (("steps", POINTER(Step)), ("count", c_int64))


STRUCTS = (
    *(Element, Spec, Weight, LinearCall, Channel, CollectiveCall, Rows, RowsCall, Cache, Strided, StoreCall),
    *(SearchCall, AttentionCall, ArithmeticCall, Step, ReplayCall),
)


def strided(x: torch.Tensor) -> Strided:
    """For up to four dims, of which the last is contiguous."""
    return Strided(x.data_ptr(), DTYPE_IDS[x.dtype], (0, 0, 0, *x.stride())[-4:-1])
