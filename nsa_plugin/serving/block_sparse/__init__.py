"""Grouped-query models that select blocks of tokens: MiniMax-M3, and Qwen's sparse models."""
