"""A CUDA kernel's `Arguments` struct in Python, and the assertions that keep the two the same."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

POINTER, INT64, INT32, FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_float
_CPP_TYPES = {POINTER: "void*", INT64: "long long", INT32: "int", FLOAT: "float"}

# NVRTC has no standard headers, so no type traits. Its `offsetof` is spelled `__INTADDR__`.
_TRAITS = """
template <class Field, class Wanted> constexpr bool is_passed_as = false;
template <class Field> constexpr bool is_passed_as<Field, Field> = true;
template <class Target> constexpr bool is_passed_as<Target*, void*> = true;
"""


def structure(name: str = "Arguments", /, **fields: type) -> type[ctypes.Structure]:
    """Return a struct with these fields, in order. It refuses a value under any other name."""
    members = {"_fields_": tuple(fields.items()), "__slots__": ()}
    return type(name, (ctypes.Structure,), members)


def assertions(arguments: type[ctypes.Structure]) -> str:
    """Return C++ that compiles only after structs of these names, with just these fields."""
    return "\n".join([_TRAITS, *map(_assert_fields, dict.fromkeys(_with_nested(arguments)))])


def _with_nested(struct: type[ctypes.Structure]) -> Iterator[type[ctypes.Structure]]:
    for _, kind, *_ in struct._fields_:
        if issubclass(kind, ctypes.Structure):
            yield from _with_nested(kind)
    yield struct


def _assert_fields(struct: type[ctypes.Structure]) -> str:
    lines, names, own = [], [], struct.__name__
    for name, kind, *_ in struct._fields_:
        offset, cpp_type = getattr(struct, name).offset, _CPP_TYPES.get(kind, kind.__name__)
        lines.append(
            f"static_assert(__INTADDR__(&(({own}*)0)->{name}) == {offset}"
            f" && is_passed_as<decltype({own}::{name}), {cpp_type}>,"
            f' "Python passes {name} as {cpp_type} at byte {offset}");'
        )
        names.append(name)
    size = ctypes.sizeof(struct)
    lines.append(f'static_assert(sizeof({own}) == {size}, "Python passes {size} bytes");')
    # A field that Python lacks could hide in padding, but a structured binding must name them all.
    lines.append(
        f"__device__ inline void bind_every_field({own} a) {{ auto [{', '.join(names)}] = a; }}"
    )
    return "\n".join(lines)
