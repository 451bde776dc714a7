"""Turning selected tokens and pages into places in the KV cache."""
