"""The order in which stock's real layer lets the indexer leave its stream, and join it again."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

from integration.wiring.served_fast import HIDDEN, TOP_K, features, prepare
from nsa_plugin import Mode
from nsa_plugin.serving import streams
from nsa_plugin.serving.dsa.attention import gathered
from nsa_plugin.serving.dsa.indexer import overlap
from nsa_plugin.serving.dsa.indexer.overlap import Overlap
from tests.support.standin_dsa import capture, create_backends


@pytest.fixture
def steps(start_fast, arena, monkeypatch):
    """Return a function that runs one decode layer, and gives what happened on which stream."""
    log, stack = [], ["main"]

    def note(what, result=None):
        log.append(f"{stack[-1]}: {what}")
        return result

    @contextlib.contextmanager
    def on_side(_):
        stack.append("side")
        yield
        stack.pop()

    main = SimpleNamespace(
        record_event=lambda: note("event", len(log)), wait_stream=lambda _: note("wait for side")
    )
    side = SimpleNamespace(wait_event=lambda event: log.append(f"side: wait for step {event}"))
    slots = torch.arange(64, 64 + TOP_K, dtype=torch.int32, device=arena.device)[None]

    def with_notes(runner):
        layer = runner.model.attention
        norm = layer.q_a_layernorm.forward
        layer.q_a_layernorm.forward = lambda q: note("normalise", norm(q))
        layer.indexer.forward = lambda **_: note("select", slots)

    def steps(is_capturing):
        served = start_fast(sizes=(1,), edit=with_notes, verify=False)
        served.refresh(Mode.DECODE, [500])
        batch = served.batch(Mode.DECODE, [500], 1)
        vars(batch).update(out_cache_loc=slots[0, :1].long(), out_cache_loc_is_physical=True)
        monkeypatch.setattr(overlap, "is_capturing", lambda tensor: is_capturing)
        cuda = SimpleNamespace(current_stream=lambda: main, stream=on_side)
        monkeypatch.setattr(streams, "torch", SimpleNamespace(cuda=cuda))
        monkeypatch.setattr(streams, "_side_stream", lambda *_: side)
        monkeypatch.setattr(gathered, "sparse_mla_attention", lambda q, *_, **__: note("attend", q))
        with forward_context(ForwardContext(served.backends[Mode.DECODE])):
            hidden = arena.normal(1, HIDDEN).bfloat16().to(arena.device)
            q_rope, k_rope, q, latent, *_, selection = prepare(served.layer, batch, hidden)[:8]
            named = {"q_rope": q_rope, "k_rope": k_rope, "topk_indices": selection}
            served.backends[Mode.DECODE].forward_decode(
                q, latent, latent, served.layer.attn_mqa, batch, **named
            )
        return log

    return steps


def test_in_a_graph_the_indexer_starts_after_the_norm_and_only_attention_waits(steps):
    assert steps(is_capturing=True) == [
        "main: event",
        "main: normalise",
        "main: event",
        "side: wait for step 2",
        "side: select",
        "main: wait for side",
        "main: attend",
    ]
    assert features()[Overlap.name] == ""


def test_outside_graphs_everything_stays_on_one_stream(steps):
    assert steps(is_capturing=False) == ["main: normalise", "main: select", "main: attend"]
    assert features()[Overlap.name] == "no decode CUDA graph was captured"


def test_a_backend_with_unfused_top_k_joins_before_it_gathers_slots(start_fast, monkeypatch):
    """On a disaggregated decode server, the draft's first backend is fused, and later ones not."""
    served, order = start_fast(sizes=(), verify=False), []
    with envs.SGLANG_DSA_FUSE_TOPK.override(False):
        served.backends = create_backends(served.runner, 0, selected=True)
    backend = served.backends[Mode.DECODE]
    capture(served.runner, served.backends, [1])
    served.refresh(Mode.DECODE, [500])
    monkeypatch.setattr(Overlap, "join", lambda _: order.append("join"))

    def gather(table, positions, *_, **__):
        order.append("gather")
        return positions

    monkeypatch.setattr("nsa_plugin.serving.dsa.metadata.slots.gather_kv_slots", gather)
    q = torch.zeros(1, 16, 576, dtype=torch.bfloat16, device=served.pool.device)
    named = {"q_rope": q[..., 512:], "topk_indices": served.pool.new_zeros(1, TOP_K)}
    batch = served.batch(Mode.DECODE, [500], 1)
    backend.forward_decode(q[..., :512], None, None, served.layer.attn_mqa, batch, **named)
    assert order[:2] == ["join", "gather"]
