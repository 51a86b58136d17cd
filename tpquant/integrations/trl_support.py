"""Has TRL's fused head, which multiplies by `lm_head.weight` itself, see a straight-through head's rounded weight."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tpquant._support import patches
from tpquant.nn import fused_heads


@contextlib.contextmanager
def _reading_the_head(align_module_device: Any, instance: None, args: Any, kwargs: Any) -> Iterator[None]:
    with align_module_device(*args, **kwargs), fused_heads.rounded_weight(*args[:1]):
        yield


def _distillation_loss(compute_loss: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    with fused_heads.rounded_weight(args[0].get_output_embeddings(), vouches=False):
        return compute_loss(*args, **kwargs)


patches.wrap_trl(reading_the_head=_reading_the_head, distillation_loss=_distillation_loss)
