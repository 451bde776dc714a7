"""Wrapping SGLang's functions. Unlike its own hook registry, a failure here is an error."""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("nsa_plugin")


def around(path: str, hook: Callable[..., Any]) -> None:
    """Replace the function at a dotted path by `hook(original, *args, **kwargs)`."""
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner_path)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("nsa_plugin: %s", message)
