"""DeepSeek-V4, which stock serves with its "dsv4" backend."""
