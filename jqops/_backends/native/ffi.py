"""XLA's C interface to custom calls: where its structures keep the fields that the runtime uses."""

from __future__ import annotations

import re
from pathlib import Path

import jax

# The oldest version that a supported jaxlib has. XLA refuses a handler that is newer than itself.
VERSION = (0, 3)
INSTANTIATE, METADATA_EXTENSION, NOT_FOUND = 0, 1, 5
# By structure, less its prefix, and field.
OFFSETS = {
    "CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "stage": 32, "args": 40, "rets": 80, "attrs": 120},
    "Args": {"size": 16, "args": 32},
    "Rets": {"size": 16, "rets": 32},
    "Attrs": {"attrs": 40},
    "Buffer": {"data": 24},
    "Array": {"data": 16},
    "Metadata_Extension": {"metadata": 24},
    "Metadata": {"api_version": 8, "traits": 32, "state_type_id": 40},
    "Api_Version": {"major_version": 16, "minor_version": 20},
    "TypeInfo": {"deleter": 16},
    "Api": {"Error_Create": 48, "Error_Destroy": 64, "State_Set": 104, "State_Get": 112, "ThreadPool_Schedule": 136},
    "Error_Create_Args": {"message": 16, "errc": 24},
    "Error_Destroy_Args": {"error": 16},
    "State_Set_Args": {"ctx": 16, "stage": 24, "type_id": 32, "state": 40},
    "State_Get_Args": {"ctx": 16, "stage": 24, "type_id": 32, "state": 40},
    "ThreadPool_Schedule_Args": {"ctx": 16, "task": 24, "data": 32},
}


def header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")


def misplaced(text: str) -> list[str]:
    """The fields that a header does not have where `OFFSETS` says."""
    functions = r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)|void \(\*(\w+)\)\(.*\)"
    text = re.sub(r"//.*|XLA_FFI_|\bconst\b", "", re.sub(functions, r"void* \1\2", text))
    layouts: dict[str, dict[str, int]] = {}
    sizes = dict.fromkeys(("size_t", "int64_t"), 8)
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", text, re.DOTALL):
        layouts[name], end = {}, 0
        for kind, stars, member in re.findall(r"(\w+)(\**) (\w+);", body):
            size = 8 if stars else sizes.get(kind, 4)  # the rest are enumerations and ints
            layouts[name][member] = end = end + -end % min(size, 8)
            end += size
        sizes[name] = end + -end % 8
    fields = ((name, member, offset) for name, members in OFFSETS.items() for member, offset in members.items())
    return [f"{name}.{member}" for name, member, offset in fields if layouts.get(name, {}).get(member) != offset]
