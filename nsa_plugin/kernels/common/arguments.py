"""A CUDA kernel's `Arguments` struct in Python, and the assertions that keep the two the same."""

from __future__ import annotations

import ctypes

POINTER, INT64, INT32, FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_float
_CPP_TYPES = {POINTER: "void*", INT64: "long long", INT32: "int", FLOAT: "float"}

# NVRTC has no standard headers, so no type traits. Its `offsetof` is spelled `__INTADDR__`.
_TRAITS = """
template <class Field, class Wanted> constexpr bool is_passed_as = false;
template <class Field> constexpr bool is_passed_as<Field, Field> = true;
template <class Target> constexpr bool is_passed_as<Target*, void*> = true;
"""


def structure(**fields: type) -> type[ctypes.Structure]:
    """Return a struct with these fields, in order. It refuses a value under any other name."""
    members = {"_fields_": tuple(fields.items()), "__slots__": ()}
    return type("Arguments", (ctypes.Structure,), members)


def assertions(arguments: type[ctypes.Structure]) -> str:
    """Return C++ that compiles only after a struct `Arguments` with just these fields."""
    lines, names = [_TRAITS], []
    for name, kind, *_ in arguments._fields_:
        offset, cpp_type = getattr(arguments, name).offset, _CPP_TYPES[kind]
        lines.append(
            f"static_assert(__INTADDR__(&((Arguments*)0)->{name}) == {offset}"
            f" && is_passed_as<decltype(Arguments::{name}), {cpp_type}>,"
            f' "Python passes {name} as {cpp_type} at byte {offset}");'
        )
        names.append(name)
    size = ctypes.sizeof(arguments)
    lines.append(f'static_assert(sizeof(Arguments) == {size}, "Python passes {size} bytes");')
    # A field that Python lacks could hide in padding, but a structured binding must name them all.
    lines.append(
        f"__device__ inline void bind_every_field(Arguments a) {{ auto [{', '.join(names)}] = a; }}"
    )
    return "\n".join(lines)
