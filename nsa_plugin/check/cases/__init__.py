"""The conformance cases. Each module lists its own in `CASES`."""
