"""Finds and loads the compiled library."""

import ctypes
import functools
import importlib.util
import os
import warnings
from typing import Any

import torch  # noqa: F401  (loads the OpenMP runtime that the library then shares)

# While this is a list, `call` adds to it.
recorded: list[tuple[Any, bytes]] | None = None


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


def call(function: str, arguments: bytes) -> None:
    """Runs a function of csrc/abi.h on its packed argument struct."""
    native_function = getattr(library(), function)
    if recorded is not None:
        recorded.append((native_function, arguments))
    if status := native_function(arguments):
        raise error_for(status)


def error_for(status: int) -> Exception:
    """For a `Status` of csrc/abi.h."""
    return [
        MemoryError("a tpquant kernel could not allocate its scratch memory"),
        GroupFailure("a collective timed out: some rank did not join it within the process group's timeout"),
        GroupFailure("a collective failed: another rank has exited"),
        RuntimeError("ranks disagree on a collective's kind, shape or dtype"),
        IndexError("the position is outside the key-value cache"),
    ][status - 1]


def instruction_set() -> str:
    loaded = library()
    return loaded.tpq_instruction_set().decode() if loaded else "reference"


def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("tpquant.kernels._library")
    if spec is None or spec.origin is None:
        raise OSError("its CPU kernels were not built. Install a C++ compiler, then reinstall tpquant.")
    loaded = ctypes.CDLL(spec.origin)
    loaded.tpq_instruction_set.restype = ctypes.c_char_p
    if loaded.tpq_instruction_set() is None:
        raise OSError("its CPU kernels need AVX2, which this CPU lacks.")
    return loaded
