"""Controls when memory is freed, and gives it back to the system."""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator

from torch import Tensor

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_ELEMENTS_BETWEEN_TRIMS = 1 << 24  # a trim walks the whole heap, so it cannot follow every weight
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
_HUGE_PAGE = 2 << 20


def with_huge_pages(empty: Tensor) -> Tensor:
    """Asks Linux for huge pages under a large new tensor that is about to be filled, and returns it.

    Faulting in small pages takes longer than reading a weight from the page cache does.
    """
    if _madvise and empty.is_cpu and empty.nbytes >= 2 * _HUGE_PAGE:
        skipped = -empty.data_ptr() % _HUGE_PAGE
        size = (empty.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return empty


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
