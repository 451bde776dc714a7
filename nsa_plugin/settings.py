"""The plugin's environment variables."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")


@dataclass(frozen=True)
class Settings:
    verify_every: int
    """Check every Nth replay; 0 for none."""
    share_steps: bool
    fused_softmax: bool
    dump_dir: Path

    @classmethod
    def from_env(cls) -> Settings:
        return cls(
            verify_every=verify_every(),
            share_steps=_flag("NSA_PLUGIN_SHARE_STEPS", True),
            fused_softmax=_flag("NSA_PLUGIN_FUSED_SOFTMAX", False),
            dump_dir=Path(os.environ.get("NSA_PLUGIN_DUMP_DIR") or tempfile.gettempdir()),
        )


def verify_every() -> int:
    text = os.environ.get("NSA_PLUGIN_VERIFY", "").strip()
    if text.isascii() and text.isdigit():
        return int(text)
    return int(_flag("NSA_PLUGIN_VERIFY", False, ", or N to check every Nth replay"))


def _flag(name: str, default: bool, hint: str = "") -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in (*_ON, *_OFF, ""):
        raise ValueError(
            f"{name}={os.environ[name]!r} is not understood: "
            f"use one of {', '.join(_ON + _OFF)}{hint}"
        )
    return text in _ON if text else default
