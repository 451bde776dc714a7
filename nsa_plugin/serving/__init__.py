"""The plugin inside SGLang. The kernels and the verifier never import it."""


def register() -> None:
    """Make `nsa_plugin` an attention backend. SGLang calls this through the entry point."""
    from nsa_plugin.serving.entry import install

    install()
