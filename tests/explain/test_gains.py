"""The gains that `explain` quotes are those of the result files."""

import json
from dataclasses import replace

import pytest

from benchmarks import published, published_gains
from nsa_plugin.explain import gains


def test_the_packages_copy_is_up_to_date():
    assert gains.FILE.read_text() == published_gains.text(), published_gains.__doc__
    assert len(gains.published()) >= 7


def test_a_gain_is_over_the_faster_stock_of_the_same_deployment():
    def first_tokens(name, column):
        report = json.loads((published.RESULTS / f"{name}.json").read_bytes())
        return {k: v["median"] for k, v in report["results"][column]["first_token_ms"].items()}

    ours, usual = (first_tokens("v4.1", column) for column in ("fast", "stock"))
    graphed = first_tokens("v4.1-stock-graphs", "stock")
    assert graphed["512"] < usual["512"] and usual["8K"] < graphed["8K"]
    (found,) = (each for each in gains.published() if each.label == "V4.1")
    quoted = {gain.load: gain.wall for gain in found.gains}
    assert quoted["512"] == round(graphed["512"] / ours["512"], 2)
    assert quoted["8K"] == round(usual["8K"] / ours["8K"], 2)


USUAL = gains.Setup("one type", 4096, 8, has_prefill_graphs=True, asks_for_fp8_kv=False)
MEASURED = gains.Measured("usual", USUAL, True, "", "", [], [])
CANDIDATES = [
    replace(MEASURED, label="cut", is_full_depth=False),
    replace(MEASURED, label="wide", setup=replace(USUAL, hidden_size=7168)),
    replace(MEASURED, label="four", setup=replace(USUAL, tp=4)),
    replace(MEASURED, label="eager", setup=replace(USUAL, has_prefill_graphs=False)),
    MEASURED,
]


@pytest.mark.parametrize(
    ("changes", "label", "differences"),
    [
        ({}, "usual", []),
        ({"tp": 2}, "four", ["--tp 4"]),
        ({"tp": 16, "asks_for_fp8_kv": True}, "usual", ["--tp 8", "the default KV cache"]),
        ({"has_prefill_graphs": False}, "eager", []),
        ({"hidden_size": 7000, "tp": 4}, "wide", ["a model of another size", "--tp 8"]),
    ],
)
def test_the_nearest_deployment_and_how_it_differs(changes, label, differences):
    setup = replace(USUAL, **changes)
    found = gains.nearest(setup, CANDIDATES)
    assert (found.label, found.differences(setup)) == (label, differences)


def test_another_type_of_model_is_never_near():
    assert gains.nearest(replace(USUAL, model_type="another"), CANDIDATES) is None
