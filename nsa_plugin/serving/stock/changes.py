"""The only code that changes SGLang. Unlike in its own hook registry, a failure is an error."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, TypeVar

from nsa_plugin.serving.stock.seam import Seam

T = TypeVar("T")
Hook = Callable[..., Any]
"""It is called as `hook(original, *args, **kwargs)`."""
_wrapped: set[tuple[Seam, Hook]] = set()


def wrap(seam: Seam, hook: Hook) -> None:
    """Put `hook` round a function of a module or a class. Doing so again changes nothing."""
    if (seam, hook) in _wrapped:
        return
    owner, name = seam.owner, seam.name
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    _wrapped.add((seam, hook))


def wrap_on(instance: object, seam: Seam, hook: Hook) -> None:
    """Put `hook` round a method of one object."""
    name = seam.name
    vars(instance)[name] = functools.partial(hook, getattr(instance, name))


def wrap_entry(seam: Seam, key: str, hook: Hook) -> None:
    """Put `hook` round a function in a registry."""
    add_entry(seam, key, functools.partial(hook, seam.get()[key]))


def add_entry(seam: Seam, key: str, value: object) -> None:
    seam.get()[key] = value


def extend(seam: Seam, values: Collection[str]) -> None:
    seam.get().extend(values)


def subclass(instance: object, cls: type[T]) -> T:
    """Give a finished object a class of ours, and return it.

    That keeps us clear of stock's constructors, whose arguments change by release, and keeps its
    `isinstance` checks true.
    """
    _set(instance, "__class__", cls)
    return instance  # type: ignore[return-value]


def write(instance: object, seam: Seam, value: object) -> None:
    """Set a field. The seam's check has seen that stock still uses one of that name."""
    _set(instance, seam.name, value)


@contextlib.contextmanager
def written(instance: object, seam: Seam, value: object) -> Iterator[None]:
    """Set a field for the time of a block."""
    before = getattr(instance, seam.name)
    write(instance, seam, value)
    try:
        yield
    finally:
        write(instance, seam, before)


def replaced(seam: Seam, function: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Put `function` in the place of a module's, for the time of a block."""
    return written(seam.owner, seam, function)


@contextlib.contextmanager
def extended(seam: Seam, values: Collection[str]) -> Iterator[None]:
    """Add to a list for the time of a block."""
    extend(seam, values)
    try:
        yield
    finally:
        for value in values:
            seam.get().remove(value)


def default_variable(name: str, value: str) -> bool:
    """Set one of SGLang's variables for this process and its workers, unless the operator has."""
    is_unset = name not in os.environ
    os.environ.setdefault(name, value)
    return is_unset


def set_variable(name: str, value: str) -> None:
    """Set a variable for this process and its workers, even if SGLang has set it before."""
    os.environ[name] = value


def once_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` when a module is complete, which is when Python binds it in its package.

    An import hook would come too late, since that import has usually begun.
    """
    package_name, _, attribute = name.rpartition(".")
    package = importlib.import_module(package_name)
    if attribute in vars(package):
        return action()

    class Watched(ModuleType):
        def __setattr__(self, key: str, value: object) -> None:
            super().__setattr__(key, value)
            if key == attribute:
                self.__class__ = ModuleType  # type: ignore[assignment]
                action()

    package.__class__ = Watched


@dataclass(frozen=True)
class Mark(Generic[T]):
    """An attribute of ours on objects of stock's, which then lives and travels with them."""

    name: str

    def put(self, instance: object, value: T) -> None:
        _set(instance, self.name, value)

    def of(self, instance: object) -> T | None:
        return getattr(instance, self.name, None)


def _set(instance: object, name: str, value: object) -> None:
    """Stock's metadata are frozen dataclasses."""
    is_frozen = dataclasses.is_dataclass(instance) and instance.__dataclass_params__.frozen  # type: ignore[union-attr]
    (object.__setattr__ if is_frozen else setattr)(instance, name, value)
