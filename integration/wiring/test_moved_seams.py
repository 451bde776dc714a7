"""For every family: take each feature's seams away in turn, and require a true start-up log."""

import inspect

import pytest
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

from integration.wiring.served_fast import features
from nsa_plugin.serving import log, runtime
from nsa_plugin.serving.stock import seam
from nsa_plugin.settings import FAST_SWITCHES


def with_vision(runner):
    runner.model_config.is_multimodal = True


FAMILIES = [
    pytest.param("start_fast", {"steps": 1, "sizes": (), "fp8": True}, id="v32"),
    pytest.param("start_flash", {}, id="glm-flash", marks=pytest.mark.sglang("0.5.23")),
    pytest.param("start_v4", {"fast": FAST_SWITCHES}, id="v4"),
    pytest.param("start_v41", {"edit": with_vision}, id="v4.1", marks=pytest.mark.sglang("1.0.1")),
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


def rename(monkeypatch, cls, field):
    """Give a field another name in the methods of a class, as a later release might."""
    for base in cls.__mro__:
        if field in vars(base).get("__annotations__", ()):
            monkeypatch.delitem(base.__annotations__, field)
        for method in filter(inspect.isfunction, vars(base).values()):
            method = inspect.unwrap(method)
            if field in (names := method.__code__.co_names):
                names = tuple(f"moved_{name}" if name == field else name for name in names)
                monkeypatch.setattr(method, "__code__", method.__code__.replace(co_names=names))


@pytest.mark.parametrize(
    ("cls", "field", "lost"),
    [
        (DeepseekV2AttentionMLA, "q_a_layernorm", "the indexer beside attention's queries"),
        (DeepseekV2AttentionMLA, "indexer", "the indexer beside attention's queries"),
        (DeepseekV2AttentionMLA, "skip_topk", "draft rows scored in pairs"),
        (DeepseekV2AttentionMLA, "o_proj", "masked prefill attention"),
        (DeepseekSparseAttnBackend, "decode_cuda_graph_metadata", "fused replay metadata"),
        pytest.param(
            DeepseekSparseAttnBackend,
            "dsa_topk_backend",
            "exact top-k in prefill",
            marks=pytest.mark.sglang("1.0.1"),  # older constructors read a flag of that name
        ),
        (DeepseekSparseAttnBackend, "num_q_heads", "decode attention"),
        (DeepseekSparseAttnBackend, "dsa_index_topk", "the target backend"),
        (DeepseekSparseAttnBackend, "use_mha", "the target backend"),
    ],
)
def test_a_renamed_field_leaves_its_reader_to_stock(cls, field, lost, start_fast, monkeypatch):
    rename(monkeypatch, cls, field)
    start_fast(steps=1, sizes=(), all_taken=lost != "the target backend")
    assert field in features()[lost]
