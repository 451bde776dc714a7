import pytest

from nsa_plugin.bench.gpu_time import REPLY_TOKENS, from_trace

# A launch is a list of kernels, each with its start and its duration in microseconds.
EAGER_CHUNK = [[(0, 4000)], [(0, 1000)]]
GRAPH_CHUNK = [[(i * 500, 500) for i in range(10)]]
DRAFT = [(0, 100), (150, 100)]
TARGET = [(0, 1000), (200, 300), (900, 600), (1600, 500)]  # busy until 1,500, and 500 more
ROUND = [[(0, 50)], DRAFT, TARGET, [(0, 25)], [(0, 10), (10, 15)]]


def trace(launches):
    """The host takes 10 ms over each launch, and the profiler lists events in any order."""
    return [
        {"ts": number * 10_000 + start, "dur": duration, "args": {"correlation": number}}
        for number, launch in enumerate(launches)
        for start, duration in launch
    ][::-1]


@pytest.mark.parametrize("rounds", [REPLY_TOKENS - 1, REPLY_TOKENS])
@pytest.mark.parametrize("chunk", [EAGER_CHUNK, GRAPH_CHUNK])
def test_waits_overlaps_and_rounds_are_not_counted_as_prefill(chunk, rounds):
    assert from_trace(trace(chunk * 3 + ROUND * rounds)) == (15, 2.3)


def test_one_slow_round_changes_neither_figure():
    launches = EAGER_CHUNK + ROUND * 5 + [[(0, 9000)]] + ROUND * (REPLY_TOKENS - 5)
    assert from_trace(trace(launches)) == (5, 2.3)


def test_rounds_without_a_graph_are_not_guessed():
    with pytest.raises(ChildProcessError, match="leave the decode graphs on"):
        from_trace(trace([[(0, 10)]] * REPLY_TOKENS))
