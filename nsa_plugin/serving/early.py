"""Reach SGLang's arguments in a program that builds them itself, as RL frameworks do.

SGLang loads general plugins only after it has resolved such arguments. But it asks for platform
plugins while it imports the module that defines them. So the package is also one of those, which
names no platform. Every program that imports SGLang runs this module, so it imports little.
"""

from __future__ import annotations

from nsa_plugin.settings import is_selected_by_variable


def activate() -> None:
    """Have `NSA_PLUGIN_SELECT` take effect. SGLang calls this through the entry point."""
    if is_selected_by_variable():
        from nsa_plugin.serving.entry import install_flags
        from nsa_plugin.serving.stock import changes, flags

        changes.once_imported(flags.MODULE, install_flags)
