import pytest

from nsa_plugin.bench import trace

MARKER = "at::cuda::(anonymous namespace)::spin_kernel(long)"


def batch(index, requests, is_prefill=False):
    return {"began_ms": index, "requests": requests, "is_prefill": is_prefill}


def events_of(*batches):
    """A batch is a list of launches, and a launch one of kernels, each a start and a duration.

    The markers run at once, on their own stream. The profiler lists events in any order.
    """
    launches = []
    for own in batches:
        marker = [(MARKER, 0, 1)]
        named = [[("ab"[i % 2], *kernel) for i, kernel in enumerate(launch)] for launch in own]
        launches += [[("the scheduler's", 0, 10**6)], marker, *named, marker]
    return [
        {"name": name, "ts": start, "dur": duration, "args": {"correlation": number}}
        for number, launch in enumerate(launches)
        for name, start, duration in launch
    ][::-1]


def test_a_prefill_is_its_own_batches_without_waits_or_overlaps():
    first = [[(1000, 1000), (1200, 300), (1900, 600)], [(4000, 500)]]  # busy for 1,500 and 500
    second, extra_round = [[(6000, 2000)]], [[(9000, 7000)]]
    batches = [batch(0, 1, True), batch(1, 1, True), batch(2, 1)]
    found = trace.Trace(trace.by_batch(events_of(first, second, extra_round), batches), [])
    assert (trace.busy_ms(found.prefill()), trace.span_ms(found.prefill())) == (4, 7)


def test_a_layer_is_taken_from_the_targets_graph_in_a_round_of_all_requests():
    prefill, draft = [[(0, 9)] * 8], [(0, 7)] * 2
    target, smaller = [(0, 1), (0, 4), (0, 3), (0, 6)], [[(0, 2)] * 6]
    events = events_of(prefill, [draft, target, draft], smaller)
    batches = [batch(0, 2, True), batch(1, 2), batch(2, 1)]
    (whole_round,) = trace.Trace(trace.by_batch(events, batches), []).rounds()
    assert trace.by_time(trace.largest_graph(whole_round), layers=2) == [
        {"kernel": "b", "microseconds": 5, "launches": 1},
        {"kernel": "a", "microseconds": 2, "launches": 1},
    ]


def test_a_trace_that_lost_a_marker_is_not_guessed_at():
    with pytest.raises(ChildProcessError, match="saw 1 of the 2 markers"):
        trace.by_batch(events_of([[(0, 5)]])[1:], [batch(0, 1)])
