"""Keeps the ranks' random states equal during a call, so that they drop the same elements of what they all hold.

A call that trains starts from rank 0's state. Between a colwise layer and the rowwise one after it, ranks with unequal
shares may draw unequal amounts, as `torch.rand(x.shape)` does. They need not talk then: all derive a new state from
the last one that they shared.
"""

import threading
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private


class _Region(threading.local):
    generator: torch.Generator | None = None  # set only while shares are unequal
    state = b""
    has_empty_share = False


_region = _Region()


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def take_first_ranks_state(device_type: str, all_gather: Callable[[Tensor], Tensor]) -> Callable[[], None]:
    """Returns a function that gives a rank its own state back, if it had one of its own."""
    index: Any = None if device_type == "cpu" else torch.get_device_module(device_type).current_device()
    generators = dict.fromkeys([torch.default_generator, default_generator(torch.device(device_type, index))])
    local_states = {}
    for generator in generators:
        state = generator.get_state()
        if not torch.equal(first := all_gather(state)[0], state):
            local_states[generator] = state
            generator.set_state(first.clone())

    def give_back() -> None:
        for generator, state in local_states.items():
            generator.set_state(state)

    return give_back


def enter_split_region(sizes: list[int], x: Tensor) -> None:
    if torch.compiler.is_compiling() or (_region.generator is None and len(set(sizes)) == 1):
        return
    if (
        not torch_private.has_values(x)
        or torch_private.is_transformed()
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return
    _region.generator = default_generator(x.device)
    _region.state, _region.has_empty_share = _state_of(_region.generator), 0 in sizes


def leave_split_region() -> None:
    if torch.compiler.is_compiling() or _region.generator is None:
        return
    generator, _region.generator = _region.generator, None
    # A rank with no share draws nothing, and so cannot tell whether the others did.
    if _region.has_empty_share or _state_of(generator) != _region.state:
        generator.manual_seed(zlib.crc32(_region.state))


def _state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()
