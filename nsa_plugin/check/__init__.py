"""What `nsa-plugin check` runs: the cases of each op, their guarded memory, and stock's kernels."""
