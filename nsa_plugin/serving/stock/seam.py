"""A seam is a place where we depend on SGLang's internals. This module says whether one still fits.

Each is declared beside the code that uses it, and `serving/` imports nothing from SGLang in any
other way. `changes.py` makes every change through a seam, and docs/seams.md lists them.
"""

from __future__ import annotations

import enum
import functools
import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nsa_plugin.serving.stock import digests, release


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
    _: KW_ONLY
    mirrored: bool = False
    """Whether our code does this function's work in its place, and so must follow its body."""
    optional: bool = False
    """Whether our code works without it too."""
    since: str | None = None
    """The first release that is sure to have it. Before that, its absence is no surprise."""
    differs_before: bool = False
    """Whether releases before `since` may have it in another form, which we do not serve."""
    older_path: str | None = None
    """Where older releases keep it, if that is another module or class."""

    def __post_init__(self) -> None:
        DECLARED.append(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(*self._place)(*args, **kwargs)

    def get(self) -> Any:
        return getattr(*self._place)

    @property
    def owner(self) -> Any:
        """The module or class that has the seam."""
        return self._place[0]

    @property
    def name(self) -> str:
        """The seam's name in this release."""
        return self._place[1]

    @functools.cached_property
    def parameter_names(self) -> list[str]:
        return list(self._signature())

    def exists(self) -> bool:
        try:
            self._locate()
        except (AttributeError, ImportError):
            return False
        return True

    def is_too_new(self) -> bool:
        """Whether this release is known to lack the seam, as we know it."""
        is_before = self.since is not None and release.is_before(self.since)
        return is_before and (self.differs_before or not self.exists())

    def misfit(self) -> str | None:
        """Say why we cannot use the seam in this SGLang, if we cannot."""
        sglang = f"SGLang {release.SGLANG}"
        if self.is_too_new():
            return f"it needs SGLang {self.since} or newer"
        try:
            owner, name = self._locate()
        except AttributeError:
            return None if self.optional else f"{sglang} has no {self.path}"
        except Exception as error:  # importing a module runs it
            return f"{sglang} cannot import the module of {self.path}: {error}"
        if self.parameters is not None and not self._fits(self.parameters):
            actual = ", ".join(self._signature())
            return f"{sglang}'s {self.path} takes ({actual}), where we know ({self.parameters})"
        if self.mirrored and digests.digest(owner, name) not in digests.known().get(self.path, ()):
            return f"{sglang} has changed the body of {self.path}"
        _ = self._place  # cached now, since a first call under torch.compile could not look it up
        return None

    @functools.cached_property
    def _place(self) -> tuple[Any, str]:
        return self._locate()

    def _locate(self) -> tuple[Any, str]:
        try:
            return self._find(self.path)
        except (AttributeError, ImportError):
            if self.older_path is None:
                raise
            return self._find(self.older_path)

    def _find(self, path: str) -> tuple[Any, str]:
        owner_path, _, names = path.rpartition(".")
        owner = _resolve(owner_path)
        for name in names.split("|"):
            if hasattr(owner, name) or (self.parameters is None and name in _fields(owner)):
                return owner, name
        raise AttributeError(path)

    def _signature(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(getattr(*self._locate())).parameters
        return {name: parameter for name, parameter in parameters.items() if name != "self"}

    def _fits(self, parameters: str) -> bool:
        declared = self._signature()
        actual = list(declared)
        known = [name for name in parameters.split(", ") if name not in ("", "...")]
        expected = [n.rstrip("?") for n in known if not n.endswith("?") or n[:-1] in actual]
        if actual[: len(expected)] != expected:
            return False
        others = actual[len(expected) :]
        if parameters.endswith("...") or not others:
            return True
        has_defaults = all(declared[name].default is not inspect.Parameter.empty for name in others)
        return self.use is Use.CALL and has_defaults


DECLARED: list[Seam] = []
"""The seams of every module that has been imported."""


def first_misfit(seams: Iterable[Seam]) -> str | None:
    """Describe the first of the seams that does not fit this SGLang."""
    return next(filter(None, (seam.misfit() for seam in seams)), None)


def wraps(path: str, parameters: str, reason: str, **options: Any) -> Seam:
    return Seam(Use.WRAP, path, reason, parameters, **options)


def overrides(path: str, parameters: str, reason: str, **options: Any) -> Seam:
    return Seam(Use.OVERRIDE, path, reason, parameters, **options)


def calls(path: str, parameters: str, reason: str, **options: Any) -> Seam:
    return Seam(Use.CALL, path, reason, parameters, **options)


def writes(path: str, reason: str, **options: Any) -> Seam:
    return Seam(Use.WRITE, path, reason, **options)


def reads(path: str, reason: str, **options: Any) -> Seam:
    return Seam(Use.READ, path, reason, **options)


def fields(owner: str, names: str, reason: str, **options: Any) -> tuple[Seam, ...]:
    """Declare fields that we read on a class's instances. `names` is like "first, second"."""
    return tuple(reads(f"{owner}.{name}", reason, **options) for name in names.split(", "))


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
