"""The fast path's steps in the indexer, which selects the keys that a token attends to."""
