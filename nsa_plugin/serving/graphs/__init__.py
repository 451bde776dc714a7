"""The prefill graphs that the fast path adds where SGLang's default has none, or only small ones.

Without a graph, the host can take longer to launch a layer than the GPU takes to run it.
"""
