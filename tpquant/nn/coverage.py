"""Measures how much of a model was left as it was, and says so if that is much."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from tpquant.nn import modules

_MUCH = 0.25


class Coverage(NamedTuple):
    share: float
    largest: list[str]  # kinds of module, each with its own share


def coverage(model: nn.Module, is_done: Callable[[modules.Slot], bool]) -> Coverage:
    """Returns the share of the matrices that is not done. Embeddings do not count: they are left alone by default."""
    total, left = 0, Counter[str]()
    for slots in modules.slots_by_parameter(model):
        slot = next((slot for slot in slots if not isinstance(slot.module, nn.Embedding)), None)
        if slot is None or slot.get().ndim < 2 or modules.is_adapter_part(slot.fqn):
            continue
        total += slot.get().numel()
        if not is_done(slot):
            left[modules.kind_of(slot.fqn.removesuffix(".weight"))] += slot.get().numel()
    largest = [f"{kind} ({count / total:.0%})" for kind, count in left.most_common(3) if count]
    return Coverage(left.total() / max(total, 1), largest)


def warn_if_much_is_left(model: nn.Module, is_done: Callable[[modules.Slot], bool], state: str, remedy: str) -> None:
    share, largest = coverage(model, is_done)
    if share > _MUCH:
        warnings.warn(
            f"{share:.0%} of this {type(model).__name__}'s weights stay {state}. "
            f"The largest are {', '.join(largest)}. {remedy}",
            stacklevel=3,
        )
