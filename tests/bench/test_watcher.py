"""integration/ runs the watcher inside SGLang's scheduler, but cannot have drafts there."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from nsa_plugin.bench import caches, handshake, launcher
from nsa_plugin.bench.watcher import Filler
from nsa_plugin.serving.ranks import imitation


@dataclass
class Output:
    logits_output: SimpleNamespace


def test_a_fill_repeats_an_output_that_neither_sglang_nor_a_graph_can_spoil(monkeypatch):
    spread, graph_buffer, passes = [], torch.zeros(8), []
    monkeypatch.setattr(caches, "spread", lambda *arguments: spread.append(arguments))
    filler, runner = Filler(), SimpleNamespace(token_to_kv_pool="the pool", is_draft_worker=True)

    def forward(tokens):
        def really():
            passes.append(tokens)
            return Output(SimpleNamespace(hidden_states=graph_buffer.fill_(len(passes))[:tokens]))

        batch = SimpleNamespace(batch_size=1, input_ids=range(tokens))
        logits = filler.forward(runner, batch, really).logits_output
        found, logits.hidden_states = logits.hidden_states, None  # as DSPARK's worker does
        graph_buffer.fill_(torch.nan)
        return found.tolist()

    assert [forward(n) for n in (2, 2, 2, 1, 2)] == [[1, 1], [1, 1], [1, 1], [2], [3, 3]]
    filler.forget()
    assert forward(2) == [4, 4]
    assert spread == [("the pool", True)]


def test_the_launcher_imitates_ranks_only_without_the_verifier(monkeypatch):
    monkeypatch.setattr(imitation, "_imitated", None)
    monkeypatch.setenv(handshake.IMITATE_VARIABLE, "8")
    monkeypatch.setenv("NSA_PLUGIN_VERIFY", "1")
    with pytest.raises(ValueError, match="cannot check rows that bench makes up"):
        launcher.imitate_ranks()
    assert imitation.imitated_group() is None
    monkeypatch.delenv("NSA_PLUGIN_VERIFY")
    launcher.imitate_ranks()
    assert imitation.imitated_group().size == 8
