"""The worker's counts, in its status and in Prometheus' own registry."""

from prometheus_client import REGISTRY

from nsa_plugin.counters import Tally


def test_rows_that_events_share_add_up_in_the_status_and_the_metrics():
    tally = Tally("shared_rows", "For a test.", "part", "kernel")
    early = tally.event(("attention", "gathered"), ("top-k", "exact"))
    tally.export({"rank": "3"})
    late = tally.event(("attention", "gathered"), ("top-k", "stock"))
    tally.event(("attention", "masked"))
    for event in (early, early, late):
        event.add()
    tally.add("top-k", "stock")
    expected = {("attention", "gathered"): 3, ("top-k", "exact"): 2, ("top-k", "stock"): 2}
    assert dict(tally.counts) == expected
    for (part, kernel), count in expected.items():
        labels = {"rank": "3", "part": part, "kernel": kernel}
        assert REGISTRY.get_sample_value("nsa_plugin:shared_rows_total", labels) == count


def test_a_count_without_labels_is_shown_before_it_rises():
    tally = Tally("rare", "For a test.")
    tally.export({"rank": "0"})
    assert REGISTRY.get_sample_value("nsa_plugin:rare_total", {"rank": "0"}) == 0
    tally.add()
    assert REGISTRY.get_sample_value("nsa_plugin:rare_total", {"rank": "0"}) == 1
