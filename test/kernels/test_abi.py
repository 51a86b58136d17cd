"""Python reads the C interface from abi.h as the compiler does."""

import ctypes
import logging
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tpquant.formats.format import EXTRAS, SCALE_RULES
from tpquant.kernels.cpu import abi, header, native
from tpquant.kernels.functions import Function


def test_the_compiler_lays_out_each_struct_as_python_does():
    lines = ["#include <cstddef>", '#include "abi.h"']
    for name, struct in abi.CLASSES.items():
        if issubclass(struct, ctypes.Structure):
            lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
            for field, _ in struct._fields_:
                lines.append(f"static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset});")
    assert "static_assert(offsetof(Step, call) == 8);" in lines
    command = "g++", "-std=c++17", "-fsyntax-only", "-I", Path(abi.__file__).with_name("csrc"), "-xc++", "-"
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


def test_the_header_numbers_what_every_backend_shares_in_the_same_order():
    assert [member.name for member in abi.Function] == [member.name for member in Function]
    assert [SCALE_RULES[rule] for rule in abi.ScaleRule] == ["float", "floor", "rceil"]
    assert [rule.name for rule in abi.ScaleRule] == ["FLOAT_SCALE", "FLOOR_SCALE", "CEIL_SCALE"]
    assert [member.name.lower() for member in abi.Extra] == [extra or "no_extra" for extra in EXTRAS]


@pytest.mark.parametrize(
    "source",
    [
        "struct A { double x; };",
        "struct A { float *x, y; };",
        "struct A { float* x, y; };",
        "struct A { i64 x : 3; };",
        "struct A { i64 x[kCount]; };",
        "enum A : i64 { kOne = 1 };",
    ],
)
def test_a_form_that_the_parser_does_not_know_is_an_error(source):
    with pytest.raises(ValueError, match="cannot read"):
        header.parse(source)


def test_a_library_built_from_another_header_is_refused():
    with mock.patch.object(abi, "CHECKSUM", abi.CHECKSUM ^ 1), pytest.raises(OSError, match="another version of abi"):
        native._load()


def test_the_log_names_the_kernels(caplog):
    with caplog.at_level(logging.INFO, "tpquant"):
        native._load()
    assert f"CPU kernels: {native.instruction_set()}" in caplog.messages
