"""The plugin's environment variables."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")
SELECT = "NSA_PLUGIN_SELECT"
API_KEY = "NSA_PLUGIN_API_KEY"
"""Only `nsa-plugin status` reads it."""
FAST_SWITCHES = ("prefill", "decode", "indexer", "split", "metadata")
_PREFIX = "NSA_PLUGIN_"
_NAMES = (
    "FAST",
    "SELECT",
    "VERIFY",
    "ON_MISMATCH",
    "DUMP_DIR",
    "SHARE_STEPS",
    "FUSED_SOFTMAX",
    "API_KEY",
)


@dataclass(frozen=True)
class Settings:
    verify_every: int
    """Check every Nth replay; 0 for none."""
    share_steps: bool
    fused_softmax: bool
    dump_dir: Path
    fast: frozenset[str] = frozenset(FAST_SWITCHES)
    """Which of `FAST_SWITCHES` are on."""
    demanded: frozenset[str] = frozenset()
    """Those that the operator turned on explicitly. If one cannot run, the server stops."""
    stop_on_mismatch: bool | None = None
    """By default a mismatch stops our backend, and not a backend of stock's that we audit."""

    @classmethod
    def from_env(cls) -> Settings:
        demanded = _demanded_switches()
        return cls(
            verify_every=verify_every(),
            share_steps=_flag("NSA_PLUGIN_SHARE_STEPS", True),
            fused_softmax=_flag("NSA_PLUGIN_FUSED_SOFTMAX", False),
            dump_dir=expanded(os.environ.get("NSA_PLUGIN_DUMP_DIR") or tempfile.gettempdir()),
            fast=frozenset(FAST_SWITCHES) if demanded is None else demanded,
            demanded=demanded or frozenset(),
            stop_on_mismatch=_stop_on_mismatch(),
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


def misspelt() -> list[str]:
    """Return a warning for each variable that looks like ours, and is not."""
    warnings = []
    for name in sorted(os.environ):
        if name.startswith(_PREFIX) and (rest := name.removeprefix(_PREFIX)) not in _NAMES:
            near = get_close_matches(rest, _NAMES, n=1)
            advice = f": did you mean {_PREFIX}{near[0]}?" if near else ""
            warnings.append(f"{name} is not a variable of ours, and has no effect{advice}")
    return warnings


def needing_the_plugin() -> list[str]:
    """Return the variables that ask for something which only a selected plugin gives."""
    names = ("NSA_PLUGIN_FAST", "NSA_PLUGIN_FUSED_SOFTMAX")
    return [name for name in names if os.environ.get(name, "").strip().lower() not in ("", *_OFF)]


def _demanded_switches() -> frozenset[str] | None:
    """Return the words that `NSA_PLUGIN_FAST` turns on, or None if it is not set."""
    text = os.environ.get("NSA_PLUGIN_FAST", "").strip().lower()
    if not text:
        return None
    words = frozenset(map(str.strip, text.split(",")))
    if words.issubset(FAST_SWITCHES):
        return words
    everything = _flag("NSA_PLUGIN_FAST", False, f", or a list from {','.join(FAST_SWITCHES)}")
    return frozenset(FAST_SWITCHES if everything else ())


def _stop_on_mismatch() -> bool | None:
    text = os.environ.get("NSA_PLUGIN_ON_MISMATCH", "")
    actions = {"stop": True, "warn": False, "": None}
    if text.strip().lower() not in actions:
        raise ValueError(f"NSA_PLUGIN_ON_MISMATCH={text!r} is not understood: use stop or warn")
    return actions[text.strip().lower()]


def _flag(name: str, default: bool, hint: str = "") -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in (*_ON, *_OFF, ""):
        raise ValueError(
            f"{name}={os.environ[name]!r} is not understood: "
            f"use one of {', '.join(_ON + _OFF)}{hint}"
        )
    return text in _ON if text else default
