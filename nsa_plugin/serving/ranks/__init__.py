"""The ranks that share a batch under tensor parallelism, and how they share its work."""
