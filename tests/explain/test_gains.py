"""The gains that `explain` quotes are those of the result files."""

from dataclasses import replace

import pytest

from benchmarks import published_gains
from nsa_plugin.explain import gains


def report(flags="", tp=8, **columns):
    results = {
        column: {"first_token_ms": {"8K": {"median": wall}}, "active": ["top-k"]}
        | {"modelled_first_token_ms": {"8K": {"total": wall + 100}}}
        for column, wall in columns.items()
    }
    machine = {"gpu": "NVIDIA H200", "sglang": "1.0.1", "layers": 61, "model_layers": 61}
    return {"model": "v32", "tp": tp, "flags": flags, "results": results, **machine}


def test_the_packages_copy_is_up_to_date():
    assert gains.FILE.read_text() == published_gains.text(), published_gains.__doc__
    assert len(gains.published()) >= 7


def test_a_gain_is_over_the_faster_stock_of_the_same_deployment():
    reports = [report(stock=400, fast=100), report(stock=300), report(tp=4, stock=90, fast=100)]
    eight, four = published_gains.deployments([*reports, report(tp=2, fast=1)])
    gain = {"work": "First token", "load": "8K", "gpu": None}
    assert eight["gains"] == [gain | {"wall": 3.0, "with_links": 2.0}]
    assert four["gains"] == [gain | {"wall": 0.9, "with_links": 0.95}]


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
