"""Which SGLang is installed, and whether the plugin has served on it."""

from importlib.metadata import version

from packaging.version import Version

from nsa_plugin.serving.log import warn_once

SGLANG = Version(version("sglang"))
OLDEST = Version("0.5.17")
RUN = (OLDEST, Version("0.5.23"), Version("1.0.1"))
"""The releases on which live-server tests have run."""


def require_supported() -> None:
    if SGLANG < OLDEST:
        raise RuntimeError(f"nsa_plugin needs SGLang {OLDEST} or newer, but {SGLANG} is installed")


def warn_if_unfamiliar() -> None:
    if SGLANG not in RUN:
        warn_once(
            f"no server has been run on SGLang {SGLANG}, only on {', '.join(map(str, RUN))}. "
            "Try it with NSA_PLUGIN_VERIFY=1 first."
        )
