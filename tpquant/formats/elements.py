"""The number types that codes can have. Python, C++ and Triton all take their facts from this table."""

from typing import NamedTuple

import torch


class Element(NamedTuple):
    dtype: torch.dtype
    largest: float
    for_weights: bool = True  # else only a layer's input is rounded to it
    # The rest describes floats, and is zero for integers.
    mantissa_bits: int = 0
    min_exponent: int = 0  # of a normal number
    max_exponent: int = 0
    first_special: int = 0  # without its sign bit, a code from here up is NaN or infinity
    is_packed: bool = False  # two codes share a byte; unpacked, each is a uint8 below 16

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point


# A code stands for itself less its block's zero point.
INT4: torch.dtype = torch.uint4  # type: ignore[attr-defined]
FP4 = torch.float4_e2m1fn_x2
MIDDLE_CODE = 8  # the zero point of INT4 codes that have none of their own


ELEMENTS = [
    Element(torch.int8, 127.0),
    Element(torch.int16, 32767.0, for_weights=False),
    Element(torch.float8_e4m3fn, 448.0, mantissa_bits=3, min_exponent=-6, max_exponent=8, first_special=0x7F),
    Element(torch.float8_e5m2, 57344.0, mantissa_bits=2, min_exponent=-14, max_exponent=15, first_special=0x7C),
    Element(INT4, 7.0, is_packed=True),
    Element(FP4, 6.0, mantissa_bits=1, min_exponent=0, max_exponent=2, is_packed=True),
]

# What a quantized tensor can stand for.
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def element_of(dtype: torch.dtype) -> Element:
    for element in ELEMENTS:
        if element.dtype == dtype:
            return element
    known = ", ".join(str(element.dtype) for element in ELEMENTS)
    raise ValueError(f"tpquant has no codes of {dtype}; it has {known}")


def is_packed(dtype: torch.dtype) -> bool:
    return element_of(dtype).is_packed


def integer_dtypes() -> list[torch.dtype]:
    return [element.dtype for element in ELEMENTS if element.is_integer and not element.is_packed]


def fp8_dtypes() -> list[torch.dtype]:
    return [element.dtype for element in ELEMENTS if not element.is_integer and not element.is_packed]


def byte_weight_dtypes() -> list[torch.dtype]:
    return [element.dtype for element in ELEMENTS if element.for_weights and not element.is_packed]


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")
