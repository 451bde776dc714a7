"""A real SGLang server on this machine, and tiny models for it to serve."""
