"""Which of a graph's kernels the verifier checks, through SGLang's own graph backend."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend

from nsa_plugin.serving.stock import invariance
from nsa_plugin.serving.verifier import graphs, spot_checks
from nsa_plugin.serving.verifier.checks import Op
from nsa_plugin.verify.replays import ReplayVerifier
from nsa_plugin.verify.report import Place

PLACE = Place("decode", 1)


@pytest.fixture
def graph(every, watcher, monkeypatch, tmp_path):
    """Return functions that capture one graph, call a checked kernel in it, and replay it."""
    for module in (graphs, spot_checks):
        monkeypatch.setattr(module, "is_capturing", lambda tensor: True)
    monkeypatch.setattr(watcher, "verifier", ReplayVerifier(every, tmp_path))
    monkeypatch.setattr(watcher, "_recorded", {})
    owner = SimpleNamespace(_outputs={0: None})

    def replay(work=tuple):
        owner._graphs = {0: SimpleNamespace(replay=work)}
        FullCudaGraphBackend.replay(owner, 0, None)

    def capture(forward):
        watcher._capture(lambda *_: forward(), owner, 0)  # stock's own needs a GPU

    def call(op, note, *shared, result):
        """Have a kernel's `result` checked by `note(*shared, sample)`."""
        checks.call(Op(op, "result", lambda _, __, *args: note(*args)), PLACE, 0, shared, [result])

    checks = spot_checks.SpotChecks(watcher, lambda: [0])
    return SimpleNamespace(call=call, capture=capture, replay=replay)


@pytest.mark.parametrize(("every", "expected"), [(1, "abcABC" * 8), (2, "abca")])
def test_the_ops_of_a_sampled_replay_take_turns(expected, graph):
    checked = []

    def note(op, _):
        checked.append(op)
        return []

    def two_draft_steps():
        for op in "abcABC":
            graph.call(op.lower(), note, op, result=torch.ones(1))

    graph.capture(two_draft_steps)
    for _ in range(8):
        graph.replay()
    assert "".join(checked) == expected


@pytest.mark.parametrize(
    ("every", "rows", "holds"), [(100, 16, True), (100, 20, False), (1, 16, False)]
)
def test_a_small_sampled_graph_holds_what_others_copy(rows, holds, graph):
    result, seen = torch.zeros(rows), []

    def note(sample):
        seen.append(sample.data_ptr() == result.data_ptr())
        return []

    graph.capture(lambda: graph.call("op", note, result=result))
    graph.replay()
    assert seen == [holds]


@pytest.mark.parametrize("every", [1])
def test_each_half_of_an_overlapped_batch_is_checked_on_its_own_copy(graph):
    seen = []

    def note(half, sample):
        seen.append((half, sample.tolist()))
        return []

    def two_halves():
        for half in (1, 2):
            graph.call("op", note, half, result=torch.full((2,), half))

    graph.capture(two_halves)
    graph.replay()
    assert seen == [(1, [1, 1]), (2, [2, 2])]


def test_a_reference_gets_torchs_own_operators_and_the_model_its_invariant_ones(
    device, monkeypatch
):
    backend = device.type.upper()
    monkeypatch.setattr(batch_invariant_ops, "get_dispatch_device_backend", lambda: backend)
    a, own_bmm = torch.ones(1, 2, 2, dtype=torch.float64, device=device), torch.bmm
    batch_invariant_ops.enable_batch_invariant_mode()
    try:
        with invariance.torchs_own_operators():
            assert torch.bmm is own_bmm and torch.bmm(a, a).sum() == 8
        assert batch_invariant_ops.is_batch_invariant_mode_enabled() and torch.bmm is not own_bmm
    finally:
        batch_invariant_ops.disable_batch_invariant_mode()
