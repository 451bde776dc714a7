"""For every family: take each feature's seams away in turn, and require a true start-up log."""

import pytest

from nsa_plugin.serving import log, runtime
from nsa_plugin.serving.stock import seam
from nsa_plugin.settings import FAST_SWITCHES


def as_v41(runner):
    runner.model_config.is_multimodal = True


FAMILIES = [
    pytest.param("start_fast", {"steps": 1, "sizes": (), "fp8": True}, id="v32"),
    pytest.param("start_flash", {}, id="glm-flash", marks=pytest.mark.sglang("0.5.23")),
    pytest.param("start_v4", {"fast": FAST_SWITCHES}, id="v4"),
    pytest.param(
        "start_v4",
        {"fast": FAST_SWITCHES, "ratios": (0, 2, 1), "edit": as_v41},
        id="v4.1",
        marks=pytest.mark.sglang("1.0.1"),
    ),
]


def running():
    """Return the features that were installed. Some report only once graphs are captured."""
    (model,) = runtime.current.models.values()
    return set(model.features)


def needing(kind, kinds):
    direct = {other for other in kinds if kind in other.needs}
    return direct.union(*(needing(other, kinds) for other in direct))


@pytest.mark.parametrize(("fixture", "options"), FAMILIES)
def test_a_moved_seam_costs_its_feature_and_those_that_need_it(
    fixture, options, request, monkeypatch, caplog
):
    start = request.getfixturevalue(fixture)
    start(**options)
    everything = running()
    assert len(everything) >= 3
    monkeypatch.setattr(seam, "DECLARED", [])
    gone = seam.calls("sglang.srt.moved_module.function", "", "For a test.")
    for kind in everything:
        with monkeypatch.context() as changed:
            changed.setattr(kind, "seams", (*kind.seams, gone))
            log.warn_once.cache_clear()
            caplog.clear()
            start(**options)
        reasons = {each["feature"]: each["reason"] for each in runtime.current.status()["features"]}
        lost = everything - running()
        assert {kind, *needing(kind, everything)} <= lost
        assert "sglang.srt.moved_module.function" in reasons[kind.name]
        assert f"left to stock: {kind.name} (" in caplog.text
        for other in lost - {kind}:
            assert kind.name in reasons[other.name] or "not fused" in reasons[other.name]
        assert not any("NSA_PLUGIN_FAST" in reason for reason in reasons.values())
