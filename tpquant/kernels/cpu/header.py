"""Turns the structs and enums of a C header into ctypes structures and Python enums.

It reads only the few forms that csrc/abi.h uses, and raises on a field of any other form.
"""

import ctypes
import enum
import re
from typing import Any

_SCALARS = {"i64": ctypes.c_int64, "int": ctypes.c_int, "float": ctypes.c_float, "bool": ctypes.c_bool}
_DEFINITION = re.compile(r"^(?:struct|enum) (\w+)(?: : (\w+))? \{(.*?)\};", re.MULTILINE | re.DOTALL)
_POINTER = re.compile(r"(?:const )?\w+\* (\w+)|\w+ \(\*(\w+)\)\(.*\)")  # to data, or to a function
_VALUE = re.compile(r"(\w+)(?:\[(\d+)\])?")


def parse(source: str) -> dict[str, Any]:
    """Returns a class for each struct and enum, by name. Pointers become `c_void_p`, and `kAllGather` `ALL_GATHER`."""
    classes: dict[str, Any] = {}
    c_types: dict[str, Any] = dict(_SCALARS)
    for name, enum_type, body in _DEFINITION.findall(re.sub(r"//.*", "", source)):
        if enum_type:
            members = [_member_name(member) for member in _split(body, ",")]
            classes[name], c_types[name] = enum.IntEnum(name, members, start=0), c_types[enum_type]
        else:
            fields = [field for declaration in _split(body, ";") for field in _fields(declaration, c_types)]
            classes[name] = c_types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return classes


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _member_name(member: str) -> str:
    if not (member.startswith("k") and member.isidentifier()):
        raise ValueError(f"cannot read the enum member '{member}'; write it as kName, with no value")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", member[1:]).upper()


def _fields(declaration: str, c_types: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the name and type of each field in a declaration such as `i64 rows, shape[4]`."""
    if pointer := _POINTER.fullmatch(declaration):
        return [(pointer[1] or pointer[2], ctypes.c_void_p)]
    type_name, _, names = declaration.partition(" ")
    fields = []
    for declarator in _split(names, ","):
        if type_name not in c_types or not (value := _VALUE.fullmatch(declarator)):
            raise ValueError(f"cannot read the struct field '{declaration}'")
        name, length = value.groups()
        fields.append((name, c_types[type_name] * int(length) if length else c_types[type_name]))
    return fields
