"""The function that tpquant registers with transformers' mask interface."""

from typing import Any

from torch import Tensor

from tpquant.invariant import context
from tpquant.invariant.packing import Packing


def mask(**options: Any) -> Tensor | None:
    """Returns `[batch, 1, queries, keys]`, true where a query sees a key, or None if all see all."""
    return (context.current().make_mask or _boolean_mask)(**options)


def packed_mask(packing: Packing, **options: Any) -> Tensor | None:
    """Returns a mask that keeps packed sequences apart."""
    is_causal = "allow_is_bidirectional_skip" not in options
    if not is_causal or options["q_length"] != packing.first.shape[-1]:
        return _boolean_mask(**options)
    chunk = getattr(options.get("config"), "attention_chunk_size", None)
    if chunk is None or chunk != options.get("local_size"):
        chunk = None
    else:
        del options["mask_function"]  # it counts chunks from the start of the row, and the default is causal
    return packing.restrict(_boolean_mask(**options)[:, 0], chunk)[:, None]


def _boolean_mask(**options: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    # With no mask, attention would have to guess where its queries are. Gemma 4 may keep only the last ones.
    return sdpa_mask(**options | {"allow_is_causal_skip": False})
