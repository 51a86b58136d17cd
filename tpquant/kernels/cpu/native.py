"""Finds and loads the compiled library."""

import ctypes
import functools
import importlib.util
import os
import warnings
from typing import Any

import torch  # noqa: F401  (loads the OpenMP runtime that the library then shares)

from tpquant.kernels.cpu import abi
from tpquant.kernels.cpu.abi import Status

# While this is a list, `call` adds each function and its arguments to it.
recorded: list[tuple[Any, ctypes.Structure]] | None = None


class GroupFailure(RuntimeError):
    """Another rank stopped taking part. The first cause is on that rank."""


@functools.cache
def library() -> ctypes.CDLL | None:
    """The library, or None if this install or CPU has none. Says so once."""
    if os.environ.get("TPQUANT_NATIVE") == "0":
        return None
    try:
        return _load()
    except OSError as error:
        warnings.warn(f"tpquant is on its slow plain-torch path: {error}", stacklevel=2)
        return None


def call(function: str, arguments: ctypes.Structure) -> None:
    """Runs a function of csrc/abi.h."""
    native_function = getattr(library(), function)
    if recorded is not None:
        recorded.append((native_function, arguments))
    if status := native_function(ctypes.byref(arguments)):
        raise error_for(status)


def error_for(status: int) -> Exception:
    errors = {
        Status.OUT_OF_MEMORY: MemoryError("a tpquant kernel could not allocate its scratch memory"),
        Status.TIMED_OUT: GroupFailure(
            "a collective timed out: some rank did not join it within the process group's timeout"
        ),
        Status.PEER_GONE: GroupFailure("a collective failed: another rank has exited"),
        Status.MISMATCH: RuntimeError("ranks disagree on a collective's kind, shape or dtype"),
        Status.CACHE_FULL: IndexError("the position is outside the key-value cache"),
        Status.UNKNOWN_ELEMENT: NotImplementedError("the CPU kernels cannot read codes of this type"),
    }
    return errors[Status(status)]


def instruction_set() -> str:
    loaded = library()
    return loaded.tpq_instruction_set().decode() if loaded else "reference"


def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tpquant.kernels.cpu._library")
    if spec is None or spec.origin is None:
        raise OSError("its CPU kernels were not built. Install a C++ compiler, then reinstall tpquant.")
    loaded = ctypes.CDLL(spec.origin)
    loaded.tpq_instruction_set.restype = ctypes.c_char_p
    if loaded.tpq_instruction_set() is None:
        raise OSError("its CPU kernels need AVX2, which this CPU lacks.")
    for struct in abi.STRUCTS:
        if loaded.tpq_size_of(struct.__name__.encode()) != ctypes.sizeof(struct):
            raise OSError(f"its CPU kernels were built with another {struct.__name__}. Reinstall tpquant.")
    return loaded
