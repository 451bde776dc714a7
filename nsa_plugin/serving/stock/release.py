"""Which SGLang is installed, and whether the plugin has served on it."""

from importlib.metadata import version

from packaging.version import Version

SGLANG = Version(version("sglang"))
OLDEST = "0.5.17"
SERVED = (OLDEST, "0.5.23", "1.0.1")
"""The releases on which live-server tests have run."""


def is_before(release: str) -> bool:
    """SGLang's development images call themselves 0.0.0, and so are before nothing."""
    return any(SGLANG.release) and Version(release) > SGLANG


def is_familiar() -> bool:
    return SGLANG in map(Version, SERVED)


def require_supported() -> None:
    if is_before(OLDEST):
        raise RuntimeError(f"nsa_plugin needs SGLang {OLDEST} or newer, but {SGLANG} is installed")
