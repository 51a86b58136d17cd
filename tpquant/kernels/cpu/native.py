"""Finds and loads the compiled library."""

import ctypes
import functools
import importlib.util
import os
import threading
import warnings
from typing import Any, NamedTuple

import torch  # noqa: F401  (loads the OpenMP runtime that the library then shares)

from tpquant._support.log import logger
from tpquant.kernels.cpu import abi


class Call(NamedTuple):
    function: Any
    arguments: ctypes.Structure


class _Recorded(threading.local):
    steps: list[Any] | None = None  # while this is a list, `call` adds each `Call` to it


recorded = _Recorded()


class GroupFailure(RuntimeError):
    """Another rank stopped taking part. The first cause is on that rank."""


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the library, or None if this install or CPU has none, which it warns of once."""
    if os.environ.get("TPQUANT_NATIVE") == "0":
        logger.info("CPU kernels: the plain-torch reference, since TPQUANT_NATIVE=0")
        return None
    try:
        return _load()
    except OSError as error:
        warnings.warn(f"tpquant is on its slow plain-torch path: {error}", stacklevel=2)
        return None


def call(function: str, arguments: ctypes.Structure) -> None:
    """Runs a function of csrc/abi.h."""
    native_function = getattr(library(), function)
    if recorded.steps is not None:
        recorded.steps.append(Call(native_function, arguments))
    if status := native_function(ctypes.byref(arguments)):
        raise error_for(status)


def record(function: str, arguments: ctypes.Structure) -> None:
    """Adds a call to the recording under way, without running it."""
    assert recorded.steps is not None
    recorded.steps.append(Call(getattr(library(), function), arguments))


def error_for(status: int) -> Exception:
    errors = {
        abi.Status.OUT_OF_MEMORY: MemoryError("a tpquant kernel could not allocate its scratch memory"),
        abi.Status.TIMED_OUT: GroupFailure(
            "a collective timed out: some rank did not join it within the process group's timeout"
        ),
        abi.Status.PEER_GONE: GroupFailure("a collective failed: another rank has exited"),
        abi.Status.MISMATCH: RuntimeError("ranks disagree on a collective's kind, shape or dtype"),
        abi.Status.OUTSIDE_CACHE: IndexError("a position is outside the key-value cache"),
        abi.Status.UNKNOWN_ELEMENT: NotImplementedError("the CPU kernels cannot read codes of this type"),
    }
    return errors[abi.Status(status)]


def instruction_set() -> str:
    loaded = library()
    return loaded.tpq_instruction_set().decode() if loaded else "reference"


def _load() -> ctypes.CDLL:
    """Loads the build for the widest instruction set that this CPU has."""
    names = ["_library"] if os.environ.get("TPQUANT_NATIVE") == "avx2" else ["_library_avx512", "_library"]
    specs = [importlib.util.find_spec(f"tpquant.kernels.cpu.{name}") for name in names]
    paths = [spec.origin for spec in specs if spec is not None]
    if not paths:
        raise OSError("its CPU kernels were not built. Install a C++ compiler, then reinstall tpquant.")
    for loaded in map(ctypes.CDLL, paths):
        loaded.tpq_instruction_set.restype = ctypes.c_char_p
        if loaded.tpq_instruction_set() is not None:
            break
    else:
        raise OSError("its CPU kernels need AVX2, which this CPU lacks.")
    # An editable install keeps its library when the sources change.
    if not hasattr(loaded, "tpq_header_checksum") or loaded.tpq_header_checksum() & 0xFFFFFFFF != abi.CHECKSUM:
        raise OSError("its CPU kernels were built from another version of abi.h. Reinstall tpquant.")
    logger.info("CPU kernels: %s", loaded.tpq_instruction_set().decode())
    return loaded
