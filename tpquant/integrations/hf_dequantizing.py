"""Has transformers' `model.dequantize()` work on any model that tpquant has quantized, by whatever route."""

from typing import Any

from tpquant._support import patches
from tpquant.quantize import dequantize_, is_low_precision


def _dequantize(original: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if not (getattr(model, "quantization_method", None) == "tpquant" or is_low_precision(model)):
        return original(*args, **kwargs)
    return _dequantized(model, *args, **kwargs)


def _dequantized(model: Any, dtype: Any = None) -> Any:
    return dequantize_(model if dtype is None else model.to(dtype))


patches.wrap_dequantize(_dequantize)
