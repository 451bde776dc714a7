from nsa_plugin.bench import trace


def launch(number, *durations):
    return [
        {"name": "ab"[index % 2], "dur": duration, "args": {"correlation": number}}
        for index, duration in enumerate(durations)
    ]


def test_a_layer_is_taken_from_the_targets_graph_and_not_the_prefills_or_the_drafts():
    prefill, draft, target = [9] * 8, [7] * 2, [1, 4, 3, 6]
    rounds = [prefill, draft, [2] * 4, draft, target, draft]
    events = [event for number, each in enumerate(rounds) for event in launch(number, *each)]
    assert trace.by_time(trace.last_target_replay(events), layers=2) == [
        {"kernel": "b", "microseconds": 5, "launches": 1},
        {"kernel": "a", "microseconds": 2, "launches": 1},
    ]
