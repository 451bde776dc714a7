"""Clocks. Every figure is a median, in microseconds a call."""

import functools
import itertools
import statistics
import time

import torch


def gpu_us(call, calls=20, repeats=15):
    """Time `calls` calls captured in one CUDA graph, gaps between kernels included."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(3):
        graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return round(statistics.median(times) * 1000 / calls, 2)


def cold_us(calls, repeats=7, captured=True):
    """Time `calls` after flushing the L2 cache. Each should read other data.

    They run in one CUDA graph, unless they cannot be `captured`.
    """

    def run():
        for call in calls:
            call()

    calls[0]()
    graph, flush = torch.cuda.CUDAGraph(), torch.empty(2**26, device="cuda")
    if captured:
        with torch.cuda.graph(graph):
            run()
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        flush.sum()  # reading leaves no dirty lines to write back
        start.record()
        (graph.replay if captured else run)()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return round(statistics.median(times) * 1000 / len(calls), 2)


def host_us(*rivals, calls=10, repeats=101):
    """Time each rival on the host, in turns, in bursts too short to fill the launch queue."""
    times = [[] for _ in rivals]
    for _ in range(repeats):
        for call, own in zip(rivals, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            own.append(time.perf_counter() - start)
    return [round(statistics.median(own) * 1e6 / calls, 1) for own in times]


@functools.cache
def copy_bandwidth():
    """Return the bytes, read plus written, that a 1 GiB elementwise copy moves in a microsecond."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_us(lambda: torch.neg(source, out=target), calls=3)


def share_of_copy(moved_bytes, microseconds):
    return round(moved_bytes / microseconds / copy_bandwidth(), 3)
