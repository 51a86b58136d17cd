"""The structs and enums of csrc/abi.h, which says what each field means. Their sizes are checked on load."""

import enum
from ctypes import POINTER, Structure, c_bool, c_float, c_int64, c_void_p

import torch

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
)
DTYPE_IDS = {dtype: index for index, dtype in enumerate(_DTYPES)}


class Status(enum.IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    TIMED_OUT = 2
    PEER_GONE = 3
    MISMATCH = 4
    CACHE_FULL = 5
    UNKNOWN_ELEMENT = 6


class Collective(enum.IntEnum):
    SUM = 0
    MAX = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names]


def _pointers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_void_p) for name in names]


class Element(Structure):
    _fields_ = (("largest", c_float), *_integers("mantissa_bits", "min_exponent", "max_exponent"))


class Spec(Structure):
    _fields_ = (
        *_integers("row_block", "row_offset", "col_block", "col_offset"),
        ("quantizes_input", c_bool),
        ("exact", c_bool),
        ("activations", Element),
        *_integers("rule", "group", "group_offset"),
        ("static_scale", c_float),
    )


class Weight(Structure):
    _fields_ = (
        ("spec", Spec),
        ("codes", c_void_p),
        *_integers("dtype", "outputs", "inputs", "row_stride"),
        ("scale", c_void_p),
        *_integers("scale_dtype", "scale_row_stride", "scale_col_stride"),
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


class AttentionCall(Structure):
    _fields_ = (
        *_pointers("query", "key", "value", "keys", "values", "position", "out"),
        *_integers("dtype", "heads", "kv_heads", "head_dim", "capacity", "window"),
        ("scale", c_float),
        ("threads", c_int64),
    )


class Step(Structure):
    _fields_ = _pointers("function", "call")


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64))


class ReplayCall(Structure):
    _fields_ = (
        ("steps", POINTER(Step)),
        ("buffers", POINTER(Buffer)),
        *_integers("step_count", "input_count", "output_count"),
        ("inputs", POINTER(c_void_p)),
        ("out", c_void_p),
    )


STRUCTS = (Element, Spec, Weight, LinearCall, Channel, CollectiveCall, AttentionCall, Step, Buffer, ReplayCall)
