"""A feature, the seams in SGLang that it needs, and the report of whether it runs."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from importlib.metadata import version


@dataclass(frozen=True)
class Report:
    feature: str
    active: bool
    reason: str = ""
    """Why the feature is left to stock."""

    @classmethod
    def running(cls, feature: str) -> Report:
        return cls(feature, True)

    @classmethod
    def left(cls, feature: str, reason: str) -> Report:
        return cls(feature, False, reason)


@dataclass(frozen=True)
class Feature:
    name: str
    seams: tuple[str, ...]
    """Dotted paths of the functions and fields that the feature overrides, wraps or reads."""

    def obstacle(self) -> str | None:
        """Name the first seam that this SGLang lacks."""
        missing = next((seam for seam in self.seams if not _exists(seam)), None)
        return missing and f"SGLang {version('sglang')} has no {missing}"

    def require(self, switch: str) -> None:
        """Stop if the feature cannot run. `switch` is how the operator asked for it."""
        if obstacle := self.obstacle():
            raise RuntimeError(f"{switch} needs {self.name}, which cannot run: {obstacle}")


def members(owner: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names)


def _exists(seam: str) -> bool:
    owner_path, _, name = seam.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    return hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ())
