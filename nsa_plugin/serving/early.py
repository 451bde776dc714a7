"""Reach SGLang's arguments in a program that builds them itself, as RL frameworks do.

SGLang loads general plugins only after it has resolved such arguments. But it asks for platform
plugins while it imports the module that defines them. So the package is also one of those, which
names no platform. Every program that imports SGLang runs this module, so it imports little.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

from nsa_plugin.settings import is_selected_by_variable


def activate() -> None:
    """Have `NSA_PLUGIN_SELECT` take effect. SGLang calls this through the entry point."""
    if is_selected_by_variable():
        from nsa_plugin.serving.entry import install_flags
        from nsa_plugin.serving.stock.flags import MODULE

        _once_imported(MODULE, install_flags)


def _once_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` when a module is complete, which is when Python binds it in its package.

    An import hook would come too late, since that import has usually begun.
    """
    package_name, _, attribute = name.rpartition(".")
    package = sys.modules[package_name]
    if attribute in vars(package):
        return action()

    class Watched(ModuleType):
        def __setattr__(self, key: str, value: object) -> None:
            super().__setattr__(key, value)
            if key == attribute:
                self.__class__ = ModuleType  # type: ignore[assignment]
                action()

    package.__class__ = Watched
