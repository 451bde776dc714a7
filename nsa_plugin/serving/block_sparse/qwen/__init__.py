"""Qwen3.8-Flash-Next and Qwen4, whose layers call an indexer and then their backend."""
