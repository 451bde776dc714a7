"""Comparing the kernels' results with the reference: reports, dumps and conformance cases."""
