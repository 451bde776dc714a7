"""The plugin's environment variables."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")
SELECT = "NSA_PLUGIN_SELECT"
FAST_PARTS = ("prefill", "decode", "indexer", "split", "metadata")


@dataclass(frozen=True)
class Settings:
    verify_every: int
    """Check every Nth replay; 0 for none."""
    share_steps: bool
    fused_softmax: bool
    dump_dir: Path
    fast: frozenset[str] = frozenset()
    """Which of `FAST_PARTS` may round differently from stock."""
    stop_on_mismatch: bool = True
    imitated_ranks: int = 0
    """For `nsa-plugin bench`: a lone worker does the work of one of this many ranks."""

    @classmethod
    def from_env(cls) -> Settings:
        return cls(
            verify_every=verify_every(),
            share_steps=_flag("NSA_PLUGIN_SHARE_STEPS", True),
            fused_softmax=_flag("NSA_PLUGIN_FUSED_SOFTMAX", False),
            dump_dir=expanded(os.environ.get("NSA_PLUGIN_DUMP_DIR") or tempfile.gettempdir()),
            fast=_fast_parts(),
            stop_on_mismatch=_stop_on_mismatch(),
            imitated_ranks=_imitated_ranks(),
        )


def expanded(path: str) -> Path:
    """Expand a leading ~, which reaches us from unit files, manifests and `--flag=~/path`."""
    return Path(os.path.expanduser(path))


def is_selected_by_variable() -> bool:
    """Whether the plugin serves models with sparse attention though no flag names it."""
    return _flag(SELECT, False)


def verify_every() -> int:
    text = os.environ.get("NSA_PLUGIN_VERIFY", "").strip()
    if text.isascii() and text.isdigit():
        return int(text)
    return int(_flag("NSA_PLUGIN_VERIFY", False, ", or N to check every Nth replay"))


def _fast_parts() -> frozenset[str]:
    parts = frozenset(map(str.strip, os.environ.get("NSA_PLUGIN_FAST", "").lower().split(",")))
    if parts.issubset(FAST_PARTS):
        return parts
    everything = _flag("NSA_PLUGIN_FAST", False, f", or a list from {','.join(FAST_PARTS)}")
    return frozenset(FAST_PARTS if everything else ())


def _imitated_ranks() -> int:
    text = os.environ.get("NSA_PLUGIN_IMITATE_RANKS", "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"NSA_PLUGIN_IMITATE_RANKS={text!r} is not understood: use a number")
    if int(text) > 1 and verify_every():
        raise ValueError(
            "NSA_PLUGIN_VERIFY cannot be combined with NSA_PLUGIN_IMITATE_RANKS, under which the "
            "other ranks' rows are made up"
        )
    return int(text)


def _stop_on_mismatch() -> bool:
    text = os.environ.get("NSA_PLUGIN_ON_MISMATCH", "")
    action = text.strip().lower() or "stop"
    if action not in ("stop", "warn"):
        raise ValueError(f"NSA_PLUGIN_ON_MISMATCH={text!r} is not understood: use stop or warn")
    return action == "stop"


def _flag(name: str, default: bool, hint: str = "") -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in (*_ON, *_OFF, ""):
        raise ValueError(
            f"{name}={os.environ[name]!r} is not understood: "
            f"use one of {', '.join(_ON + _OFF)}{hint}"
        )
    return text in _ON if text else default
