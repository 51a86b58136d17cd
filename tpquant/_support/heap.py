"""Controls when memory is freed, and gives it back to the system."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_ELEMENTS_BETWEEN_TRIMS = 1 << 24  # a trim walks the whole heap, so it cannot follow every weight


class Trimmer:
    """For a loop over weights. glibc seldom reuses the holes that their floats leave between codes."""

    def __init__(self) -> None:
        self._elements = 0

    def passed(self, elements: int) -> None:
        self._elements += elements
        if self._elements < _ELEMENTS_BETWEEN_TRIMS:
            return
        self._elements = 0
        if _malloc_trim:
            _malloc_trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
