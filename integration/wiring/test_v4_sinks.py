"""V4's sinks follow a weight update, even where stock's padded copy of them does not."""

from types import SimpleNamespace

import torch

from integration.wiring.served_v4 import reasons
from integration.wiring.test_v4_attention import HEADS, attend
from nsa_plugin.serving.v4 import attention
from nsa_plugin.settings import FAST_SWITCHES


def own_layers(runner):
    for index, layer in enumerate(runner.model[:3]):
        owner = torch.nn.Module()
        owner.attn_sink = torch.nn.Parameter(torch.zeros(2 * HEADS, device=runner.device))
        owner.attn_tp_rank, owner.attn_mqa = 1, layer
        runner.model[index] = owner


def test_where_a_layers_rank_has_moved_attention_is_left_to_stock(start_v4):
    def without_rank(runner):
        own_layers(runner)
        del runner.model[0].attn_tp_rank

    left = reasons(start_v4(FAST_SWITCHES, edit=without_rank))
    assert "attn_tp_rank" in left["decode attention"] and not left["fused compressor"]


def test_the_second_of_two_ranks_attends_with_its_updated_sinks(start_v4, arena, monkeypatch):
    served, seen = start_v4(FAST_SWITCHES, edit=own_layers), SimpleNamespace()
    kernel = attention.window_sparse_attention

    def noting_sinks(q, recent, compressed, sinks, scale, **options):
        seen.sinks = sinks
        kernel(q, recent, compressed, sinks, scale, **options)

    monkeypatch.setattr(attention, "window_sparse_attention", noting_sinks)
    attend(served, 0, arena)
    served.runner.model[0].attn_sink.data.copy_(torch.tensor([1.0, 2.0, 3.0, 4.0]))
    assert seen.sinks.tolist() == [3, 4], "a graph would replay with this very tensor"
