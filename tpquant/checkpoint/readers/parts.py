"""What readers do with the tensors that are stored beside a weight's codes."""

import re
import warnings

from tpquant.checkpoint.io.safetensors_reader import Entry

_CACHE_SCALE = re.compile(r"(attn|attention|_proj)\.(q|k|v|kv|prob)_scale$|\.[kv]_proj\.([kv]_bias|output_scale)$")


def pop_part(entries: dict[str, Entry], of: Entry, *names: str) -> Entry:
    """Removes and returns the first of these tensors that exists."""
    for name in names:
        if name in entries:
            return entries.pop(name)
    raise ValueError(f"{of} is quantized, but the checkpoint has no {names[0]}")


def skip_cache_scales(entries: dict[str, Entry], is_asked_for: bool = False) -> None:
    """Removes the scales of a quantized KV cache, since keys and values stay in float."""
    names = [name for name in entries if _CACHE_SCALE.search(name)]
    for name in names:
        del entries[name]
    if names or is_asked_for:
        warn_of_float_activations("quantized keys and values")


def warn_of_float_activations(what: str) -> None:
    warnings.warn(
        f"this checkpoint asks for {what}. tpquant keeps them in the model's float dtype, which rounds less, but "
        "gives up the speed and memory that they would save",
        stacklevel=2,
    )
