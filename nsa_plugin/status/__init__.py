"""Ask a running server about the plugin. A probe runs this, so it needs only Python itself."""
