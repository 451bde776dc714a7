"""A verifier that checks one replay in N, and never waits for the device."""

from functools import partial

import pytest
import torch

from nsa_plugin import (
    Mode,
    VerificationError,
    build_metadata,
    select_topk,
    sparse_mla_attention,
    store_fp8_kv,
)
from nsa_plugin.check.cases.indexer import rope_inputs
from nsa_plugin.check.cases.metadata import Batch
from nsa_plugin.kernels.select.indexer import index_queries, store_index_keys
from nsa_plugin.verify.attention import compare_gathered, compare_topk
from nsa_plugin.verify.comparison import Verdict, confirm
from nsa_plugin.verify.indexer import compare_keys, compare_queries
from nsa_plugin.verify.metadata import ExpectedMetadata
from nsa_plugin.verify.replays import ReplayVerifier
from nsa_plugin.verify.report import Place

PLACE = Place("decode", 4)


def metadata(arena):
    batch = Batch(Mode.DECODE, [70, 300], width=400)
    (out,), inputs = batch.outputs(arena), batch.inputs(arena)
    build_metadata(out, *inputs)
    return lambda: ExpectedMetadata(out, *inputs).comparisons(), out.page_table


def attention(arena):
    keys, q = (arena.normal(*shape, 576).bfloat16().to(arena.device) for shape in ([200], [4, 8]))
    cache = keys.new_zeros(200, 656, dtype=torch.uint8)
    store_fp8_kv(keys[:, :512], keys[:, 512:], cache, arena.permutation(200).to(arena.device))
    parts, slots = q.split(512, 2), (arena.permutation(128).view(4, 32) + 64).to(arena.device)
    out = sparse_mla_attention(*parts, cache, slots, 0.1)
    return partial(compare_gathered, PLACE, "attention", cache, 0.1, *parts, slots, out), out


def topk(arena):
    scores = arena.normal(4, 9000).to(arena.device)
    table = arena.permutation(4 * 141).view(4, -1).to(arena.device)
    lengths = table.new_tensor([9000, 70, 3, 500])
    out = select_topk(scores, lengths, 64, page_table=table)
    names = ("scores", "lengths", "page_table")
    return partial(compare_topk, PLACE, "top-k", 64, names, out, scores, lengths, table), out


def queries(arena):
    positions, table = rope_inputs(arena, 4, torch.int64)
    vectors, gates = arena.normal(4, 8, 128).bfloat16(), arena.normal(4, 8)
    inputs = (vectors.to(arena.device), gates.to(arena.device), positions)
    codes, weights = index_queries(*inputs, table, 1.0)
    return partial(compare_queries, PLACE, "index", table, 1.0, *inputs, codes, weights), weights


def keys(arena):
    positions, table = rope_inputs(arena, 4, torch.int64)
    vectors = arena.normal(4, 128).bfloat16().to(arena.device)
    norm, cache = (table.new_ones(128), table.new_zeros(128), 1e-6), table.new_zeros(1, 8448).byte()
    slots = torch.arange(4, device=arena.device)
    store_index_keys(vectors, *norm, positions, table, cache, slots)
    check = partial(compare_keys, PLACE, "index", norm, table, cache, vectors, positions, slots)
    return check, cache


OPS = [metadata, attention, topk, queries, keys]
"""Each runs a kernel, and returns its check and what it wrote."""


def test_each_owner_is_checked_in_a_round_of_its_own(tmp_path):
    verifier = ReplayVerifier(5, tmp_path)
    due = ["".join(filter(verifier.is_replay_due, "abc")) for _ in range(8)]
    assert due == ["a", "b", "c", "", "", "a", "b", "c"]


@pytest.mark.parametrize("op", OPS)
def test_a_late_verdict_reports_what_the_replay_held(op, arena, tmp_path, monkeypatch):
    check, written = op(arena)
    confirm(check())
    right = written.clone()
    written[0] = 3
    with pytest.raises(VerificationError) as at_once:
        confirm(check())

    verifier = ReplayVerifier(100, tmp_path)
    monkeypatch.setattr(Verdict, "has_arrived", lambda self: False)
    verifier.expect(None, "decode", [check])
    verifier.after_replay()
    written.copy_(right)
    monkeypatch.setattr(Verdict, "has_arrived", lambda self: True)
    with pytest.raises(VerificationError) as late:
        verifier.after_replay()
    assert str(late.value).startswith(str(at_once.value))
    assert (verifier.mismatches, verifier.verified) == (1, {})


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_sampled_replay_waits_for_nothing(op, arena, tmp_path):
    verifier, (check, _) = ReplayVerifier(100, tmp_path), op(arena)
    confirm(check())
    torch.cuda.set_sync_debug_mode("error")
    try:
        verifier.expect(None, "decode", [check])
        verifier.after_replay()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    verifier.after_replay()
    assert verifier.verified == {"decode": 1}
