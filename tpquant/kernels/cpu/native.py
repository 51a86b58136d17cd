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

X86_SETS = ("avx2", "avx-vnni", "avx512", "amx")  # slowest first


class Library(ctypes.CDLL):
    instruction_set: str
    extension: int


class Call(NamedTuple):
    function: Any
    arguments: ctypes.Structure


class _Recorded(threading.local):
    steps: list[Any] | None = None  # while this is a list, `call` adds each `Call` to it


recorded = _Recorded()


class GroupFailure(RuntimeError):
    """Another rank stopped taking part. The first cause is on that rank."""


@functools.cache
def library() -> Library | None:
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
    return loaded.instruction_set if loaded else "reference"


def extension() -> int:
    """Returns the `abi.Extension` that linear layers may use."""
    loaded = library()
    return loaded.extension if loaded else abi.Extension.NO_EXTENSION


def name_of(extension: Any) -> str:
    return extension.name.lower().replace("_", "-")


def _load() -> Library:
    """Loads the build for the best instruction set that this CPU has and TPQUANT_NATIVE allows."""
    allowed = _allowed_sets()
    names = ["_library_avx512", "_library"] if "avx512" in allowed else ["_library"]
    specs = [importlib.util.find_spec(f"tpquant.kernels.cpu.{name}") for name in names]
    paths = [spec.origin for spec in specs if spec is not None]
    if not paths:
        raise OSError("its CPU kernels were not built. Install a C++ compiler, then reinstall tpquant.")
    for loaded in map(Library, paths):
        loaded.tpq_instruction_set.restype = ctypes.c_char_p
        if loaded.tpq_instruction_set() is not None:
            break
    else:
        raise OSError("its CPU kernels need AVX2, which this CPU lacks.")
    # An editable install keeps its library when the sources change.
    if not hasattr(loaded, "tpq_header_checksum") or loaded.tpq_header_checksum() & 0xFFFFFFFF != abi.CHECKSUM:
        raise OSError("its CPU kernels were built from another version of abi.h. Reinstall tpquant.")
    base = loaded.tpq_instruction_set().decode()
    # Each x86 library's extension follows it in the list.
    loaded.extension = abi.Extension.NO_EXTENSION if base == allowed[-1] else _checked_extension(loaded)
    loaded.instruction_set = name_of(loaded.extension) if loaded.extension else base
    logger.info("CPU kernels: %s", loaded.instruction_set)
    return loaded


def _allowed_sets() -> tuple[str, ...]:
    best = os.environ.get("TPQUANT_NATIVE", "")
    if best in ("", "0", "1", "neon"):
        return X86_SETS
    if best not in X86_SETS:
        raise ValueError(f"TPQUANT_NATIVE is '{best}'. Unset it, or set it to 0 or one of {', '.join(X86_SETS)}.")
    return X86_SETS[: X86_SETS.index(best) + 1]


def _checked_extension(loaded: Library) -> Any:
    """Returns the extension that this CPU has, if it gives the right sums here."""
    loaded.tpq_enable_extension.restype, loaded.tpq_check_extension.restype = ctypes.c_int64, ctypes.c_bool
    found = abi.Extension(loaded.tpq_enable_extension())
    if found and not loaded.tpq_check_extension(ctypes.c_int64(found)):
        warnings.warn(
            f"tpquant's {name_of(found)} kernels failed their self-check, so it uses slower ones", stacklevel=2
        )
        return abi.Extension.NO_EXTENSION
    return found
