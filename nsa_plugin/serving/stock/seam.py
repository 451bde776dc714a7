"""A seam is a place where we depend on SGLang's internals. This module says whether one still fits.

Each is declared beside the code that uses it. `changes.py` makes every change through one, and
docs/architecture.md lists them.
"""

from __future__ import annotations

import enum
import functools
import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any


class Use(enum.Enum):
    WRAP = "wrap"
    """A function of ours is put round it."""
    OVERRIDE = "override"
    """A subclass of ours overrides it."""
    WRITE = "write"
    """We set this field, or add to this collection."""
    CALL = "call"
    READ = "read"


@dataclass(frozen=True)
class Seam:
    use: Use
    path: str
    """A dotted path. Where releases name the last part differently, it is "newer|older"."""
    reason: str
    parameters: str | None = None
    """A function's parameters in order, without `self`. "name?" exists only in some releases, and
    a last "..." stands for any others, which we pass on unread."""
    mirrored: bool = False
    """Whether our code does this function's work in its place, and so must follow its body."""
    optional: bool = False
    """Whether older releases lack it, and need nothing in its place."""

    def __post_init__(self) -> None:
        DECLARED.append(self)

    def locate(self) -> tuple[Any, str]:
        """Return the module or class that has the seam, and the seam's name in this release."""
        owner_path, _, names = self.path.rpartition(".")
        owner = _resolve(owner_path)
        for name in names.split("|"):
            if hasattr(owner, name) or (self.parameters is None and name in _fields(owner)):
                return owner, name
        raise AttributeError(self.path)

    @functools.cached_property
    def name(self) -> str:
        return self.locate()[1]

    def exists(self) -> bool:
        try:
            self.locate()
        except AttributeError:
            return False
        return True

    def get(self) -> Any:
        return getattr(*self.locate())

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        return list(self._signature())

    def _signature(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.get()).parameters
        return {name: parameter for name, parameter in parameters.items() if name != "self"}

    def obstacle(self) -> str | None:
        """Say why we cannot use the seam in this SGLang, if we cannot."""
        sglang = f"SGLang {version('sglang')}"
        try:
            self.locate()
        except AttributeError:
            return None if self.optional else f"{sglang} has no {self.path}"
        except ImportError as error:
            return f"{sglang} cannot import the module of {self.path}: {error}"
        if self.parameters is None or self._fits(self.parameters):
            return None
        actual = ", ".join(self._signature())
        return f"{sglang}'s {self.path} takes ({actual}), where we know ({self.parameters})"

    def _fits(self, parameters: str) -> bool:
        declared = self._signature()
        actual = list(declared)
        known = [name for name in parameters.split(", ") if name not in ("", "...")]
        expected = [n.rstrip("?") for n in known if not n.endswith("?") or n[:-1] in actual]
        if actual[: len(expected)] != expected:
            return False
        others = actual[len(expected) :]
        if self.use is Use.CALL:
            return all(declared[name].default is not inspect.Parameter.empty for name in others)
        return not others or parameters.endswith("...")


DECLARED: list[Seam] = []
"""The seams of every module that has been imported."""


def wraps(
    path: str, parameters: str, reason: str, *, mirrored: bool = False, optional: bool = False
) -> Seam:
    return Seam(Use.WRAP, path, reason, parameters, mirrored, optional)


def overrides(path: str, parameters: str, reason: str, *, mirrored: bool = False) -> Seam:
    return Seam(Use.OVERRIDE, path, reason, parameters, mirrored)


def writes(path: str, reason: str, *, optional: bool = False) -> Seam:
    return Seam(Use.WRITE, path, reason, optional=optional)


def calls(path: str, parameters: str, reason: str) -> Seam:
    return Seam(Use.CALL, path, reason, parameters)


def reads(path: str, reason: str, *, mirrored: bool = False) -> Seam:
    return Seam(Use.READ, path, reason, mirrored=mirrored)


def _resolve(path: str) -> Any:
    """Unlike a bare dotted name, "module:attribute" does not hide why an import failed."""
    parts = path.split(".")
    split = next((i for i, part in enumerate(parts) if part[0].isupper()), len(parts))
    return pkgutil.resolve_name(f"{'.'.join(parts[:split])}:{'.'.join(parts[split:])}")


def _fields(owner: Any) -> Iterator[str]:
    """Yield the names that a class's annotations and methods use: its instances' fields."""
    for base in getattr(owner, "__mro__", ()):
        yield from inspect.get_annotations(base)
        for member in vars(base).values():
            if inspect.isfunction(member):
                yield from inspect.unwrap(member).__code__.co_names
