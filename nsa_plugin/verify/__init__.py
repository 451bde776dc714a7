"""Run-time checks: compare with the reference, report, dump and reproduce."""
