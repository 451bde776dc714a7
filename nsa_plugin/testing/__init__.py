"""What `nsa-plugin check`, the tests and the benchmarks share. No server runs any of it."""
