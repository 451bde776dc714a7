"""The only package that imports SGLang."""


def register() -> None:
    """Make `nsa_plugin` an attention backend. SGLang calls this through the entry point."""
    from nsa_plugin.serving.selection import install

    install()
