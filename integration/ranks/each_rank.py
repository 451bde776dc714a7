"""The served splitting code on real collectives. Every rank runs these tests, in the same order."""

import contextlib
import os
import random
import re
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sglang.srt import runtime_context
from sglang.srt.layers.attention import deepseek_v4_backend
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

from integration.wiring.served_fast import (
    SCALE,
    TOP_K,
    counted,
    features,
    prefilling,
    select_in_prefill,
)
from integration.wiring.served_flash import prefilling_flash, select_pooled, slots_of
from nsa_plugin import Mode, VerificationError
from nsa_plugin.check.arena import expect_close
from nsa_plugin.reference import attention
from nsa_plugin.serving import runtime
from nsa_plugin.serving.dsa import costs
from nsa_plugin.serving.dsa.family import DsaFamily
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks import group as ranks
from nsa_plugin.serving.ranks.shares import attend_on_share
from nsa_plugin.serving.v4 import costs as v4_costs
from nsa_plugin.settings import FAST_SWITCHES
from tests.support.standin_dsa import create_backends

RANK, SIZE, HEADS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 2
PATIENCE = timedelta(seconds=300)
MIXED = ([1, 7, 67], [301, 7, 131])
"""New and total tokens: one row on a long prefix, a short request, and one that passes top-k."""
ONE_ROW = ([1], [200])
SPLITS = ["indexer rows split across ranks", "attention rows split across ranks"]


@dataclass(frozen=True)
class Coordinator:
    device_group: dist.ProcessGroup
    cpu_group: dist.ProcessGroup


@pytest.fixture(scope="module", autouse=True)
def world():
    method = f"file://{os.environ['RENDEZVOUS']}"
    dist.init_process_group("gloo", method, PATIENCE, SIZE, RANK)
    yield
    dist.destroy_process_group()


@pytest.fixture
def as_ranks(monkeypatch):
    """Return an edit for a runner. The arena is seeded alike, so all ranks hold the same data."""
    monkeypatch.setattr(ranks, "PROBE_BYTES", 2**10)
    group = dist.new_group(timeout=PATIENCE)
    layout = SimpleNamespace(attn_tp_size=SIZE, attn_tp_group=Coordinator(group, group))

    def join(runner):
        """The layer is built by now, with one rank's heads."""
        monkeypatch.setattr(runtime_context, "get_parallel", lambda: layout)

    return join


@pytest.fixture
def start_rank(start_fast, as_ranks):
    return lambda **flags: start_fast(edit=as_ranks, sizes=(), heads=HEADS, **flags)


def random_batch(seed):
    dice = random.Random(seed)
    new = [dice.choice([1, 2, 5, 9, 21]) for _ in range(dice.randint(1, 4))]
    return new, [count + dice.choice([0, 64, 130, 333]) for count in new[:-1]] + [new[-1] + 100]


def misplace_rows(monkeypatch, collective):
    """The last rank's rows arrive one place late."""
    original = getattr(ranks.Group, collective)

    def misplacing(group, received, sent):
        original(group, received, sent)
        rows = received.view(SIZE, -1, *received.shape[-1 if received.ndim == 2 else -2 :])[-1]
        if received.shape[-1] != 576:  # not the queries, which have heads before rows
            rows[:] = rows.roll(1, 0)

    monkeypatch.setattr(ranks.Group, collective, misplacing)


@pytest.mark.parametrize("form", ["gathered", "masked"])
def test_the_split_selection_is_the_whole_one(form, start_rank, scoring, route):
    route(form, split_scores=True)
    served = start_rank()
    # Rank 1 has little memory, so it scores its share in more slices than rank 0.
    indexer = scoring(served, budget=[2**30, 2**14][RANK])
    batches = [MIXED, ONE_ROW, *(random_batch(f"{form} {seed}") for seed in range(3))]
    for new, total in batches:
        inputs, rows = indexer.inputs(sum(new) + 1), sum(new)
        with prefilling(served, new, total) as (backend, batch):
            picked = indexer.select(backend, batch, *inputs)
        expected = indexer.expected(batch, *inputs, as_slots=form == "gathered")
        assert torch.equal(picked[:rows], expected) and (picked[rows:] == -1).all()
    assert indexer.slices[0] == [40, 9][RANK]
    assert counted()["scores split"] == len(batches)
    assert served.verifier.verified_calls["other ranks' selection"] >= 2
    assert runtime.current.status()["ranks"]["all_gathers"] == len(batches)


def test_a_share_of_few_rows_is_scored_in_its_pages(start_rank, scoring, route):
    route("gathered", split_scores=True, few_rows=True)
    indexer = scoring(served := start_rank())
    for new, total in (MIXED, ONE_ROW, ([21], [300])):
        inputs, rows = indexer.inputs(sum(new) + 1), sum(new)
        with prefilling(served, new, total) as (backend, batch):
            picked = indexer.select(backend, batch, *inputs)
        assert torch.equal(picked[:rows], indexer.expected(batch, *inputs))
    assert indexer.paged.groups[-1] == [6, 2] and counted()["scores paged"] == 3
    assert served.verifier.verified_calls["other ranks' selection"] >= 2


def test_a_plateau_of_equal_scores_gives_one_selection(start_rank, scoring, route):
    route("gathered", split_scores=True)
    served = start_rank()
    indexer = scoring(served)
    queries, weights = indexer.inputs(9)
    with prefilling(served, [9], [2500]) as (backend, batch):
        picked = indexer.select(backend, batch, queries, 0 * weights)
    assert torch.equal(picked, served.pool[1, :TOP_K].expand(9, -1))


def test_a_short_batch_after_a_long_one_leaves_no_stale_row(start_rank, scoring, route):
    route("gathered", split_scores=True)
    served = start_rank(verify=False)
    indexer, result = scoring(served), torch.empty(24, TOP_K, dtype=torch.int32)
    for new, total in (([20], [300]), ([3], [100])):
        inputs, rows = indexer.inputs(new[0]), new[0]
        result.fill_(-1)  # as the graph does before its break
        with prefilling(served, new, total) as (backend, batch):
            indexer.select(backend, batch, *inputs, result[:rows])
        assert torch.equal(result[:rows], indexer.expected(batch, *inputs))
        assert (result[rows:] == -1).all()


def test_the_verifier_finds_another_ranks_misplaced_rows(start_rank, scoring, route, monkeypatch):
    route("gathered", split_scores=True)
    misplace_rows(monkeypatch, "all_gather")
    served = start_rank()
    indexer = scoring(served)
    found = pytest.raises(VerificationError, match=r"selection of another rank\[row [4-7],")
    outcome = found if RANK == 0 else contextlib.nullcontext()
    with prefilling(served, [8], [300]) as (backend, batch), outcome:
        indexer.select(backend, batch, *indexer.inputs(8))


def in_place_of_flashmla(kernel):
    method = "_forward_flashmla_sparse"
    return mock.patch.object(DeepseekSparseAttnBackend, method, lambda _, **call: kernel(**call))


def attend_split(served, new, total, arena):
    """Return this rank's heads of the result, and of attention on one rank with all heads."""
    rows, own = sum(new), slice(RANK * HEADS, (RANK + 1) * HEADS)
    q = arena.normal(rows + 1, SIZE * HEADS, 576).bfloat16()  # with a row of padding

    def flashmla(q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length):
        assert kv_cache.dtype == torch.bfloat16 and q_all.shape[1] == SIZE * HEADS
        assert torch.equal(topk_length, (page_table_1 >= 0).sum(1).int())
        parts = q_all.split(v_head_dim, 2)
        keys = kv_cache[:, 0]
        return attention.sparse_mla_attention(*parts, keys, page_table_1, sm_scale).bfloat16()

    with prefilling(served, new, total) as (backend, batch), in_place_of_flashmla(flashmla):
        slots, _ = select_in_prefill(backend, batch, arena)
        named = {"q_rope": q[:, own, 512:], "topk_indices": slots}
        layer = served.layer.attn_mqa
        out = backend.forward_extend(q[:, own, :512], None, None, layer, batch, **named)
    assert not out[rows:].any()
    keys = served.runner.token_to_kv_pool.keys
    inputs = (*q[:rows].split(512, 2), keys, slots, SCALE)
    whole = attention.sparse_mla_attention(*inputs, key_dtype=torch.bfloat16)
    return out[:rows], whole[:, own]


@pytest.mark.parametrize("fp8", [False, True])
def test_split_attention_is_the_whole_one(fp8, start_rank, route, arena):
    route("split")
    served = start_rank(fp8=fp8)
    batches = [([1, 7, 13], [301, 7, 77]), ONE_ROW, *(random_batch(seed + fp8) for seed in (0, 2))]
    for new, total in batches:
        expect_close("out", *attend_split(served, new, total, arena), 5e-3)
    assert counted()["attention split"] == len(batches)
    assert served.verifier.verified_calls["split attention"] == len(batches)


@pytest.mark.parametrize("rows", [3 * SIZE, 3 * SIZE + 1])
def test_a_graphs_buffer_gets_every_row_whether_or_not_the_ranks_divide_it(rows, start_rank, arena):
    group = start_rank().backends[Mode.DECODE].served_model.group
    q = arena.normal(rows, SIZE * HEADS, 576).bfloat16()
    own = q[:, RANK * HEADS : (RANK + 1) * HEADS]
    out = torch.full_like(own[..., :512], torch.nan).contiguous()
    attend_on_share(
        group,
        *own.split(512, 2),
        rows - 2,
        lambda all_heads, _: -all_heads[..., :512].contiguous(),
        out,
    )
    assert torch.equal(out[:-2], -own[:-2, :, :512]) and not out[-2:].any()


def test_the_verifier_finds_misplaced_rows_of_attention(start_rank, route, arena, monkeypatch):
    route("split")
    misplace_rows(monkeypatch, "all_to_all")
    with pytest.raises(VerificationError, match=r"layer 0 attention\[row [4-7],"):
        attend_split(start_rank(), [7], [300], arena)


DISAGREEMENT = r"NSA_PLUGIN_FAST is '.*' on rank . and '.*' on rank ."


@pytest.mark.parametrize("theirs", [[], ["prefill", "indexer", "split"]])
def test_ranks_that_disagree_stop_with_the_cause_if_asked_to_split(theirs, start_rank):
    disagreement = pytest.raises(RuntimeError, match=f"needs {SPLITS[0]}.*{DISAGREEMENT}")
    with disagreement if RANK == 0 or theirs else contextlib.nullcontext():
        start_rank(is_demanded=True, **{"fast": theirs} if RANK else {})


@pytest.mark.parametrize("theirs", [["prefill", "indexer"], ["prefill", "indexer", "split"]])
def test_otherwise_they_all_leave_the_splits_to_stock_and_serve(
    theirs, start_rank, scoring, route, caplog
):
    route("split", split_scores=True)
    served = start_rank(**{"fast": theirs} if RANK else {})
    for name in SPLITS:
        if RANK == 0 or "split" in theirs:
            assert re.search(DISAGREEMENT, features()[name])
            assert f"left to stock: {name} (ranks that split rows must agree" in caplog.text
        else:
            assert features()[name] == "NSA_PLUGIN_FAST does not list split"
    indexer = scoring(served)
    inputs = indexer.inputs(75)
    with prefilling(served, *MIXED) as (backend, batch):
        picked = indexer.select(backend, batch, *inputs)
    assert torch.equal(picked, indexer.expected(batch, *inputs))
    assert runtime.current.status()["ranks"]["all_gathers"] == 0


def test_a_draft_does_not_wait_for_a_rank_that_left_the_target_to_stock(start_rank, monkeypatch):
    if RANK == 1:
        monkeypatch.setattr(DsaFamily, "foreign", lambda *_: "for a test")
    target = start_rank(all_taken=RANK == 0).runner
    monkeypatch.setattr(ranks, "AGREEMENT_TIMEOUT", timedelta(seconds=1))
    if RANK == 0:
        draft = SimpleNamespace(**vars(target) | {"is_draft_worker": True})
        create_backends(draft, 0, selected=True)
        assert all("the backend is 'ours' on rank 0" in features()[name] for name in SPLITS)


def test_ranks_with_unlike_gpus_take_the_routes_of_the_slowest(
    start_rank, scoring, route, monkeypatch
):
    gpus, judged = [Gpu("NVIDIA H200", 132), Gpu("NVIDIA H20", 78)], []

    def wins_on_an_h20(batch, index_heads, ranks):
        judged.append(ranks.gpu)
        return "H20 " in f"{ranks.gpu.name} "

    route("gathered")
    monkeypatch.setattr(costs, "splitting_scores_wins", wins_on_an_h20)
    monkeypatch.setattr(Gpu, "of", lambda device: gpus[RANK])
    served = start_rank()
    assert [features()[name] for name in SPLITS] == ["", ""]
    indexer = scoring(served)
    inputs = indexer.inputs(75)
    with prefilling(served, *MIXED) as (backend, batch):
        assert judged == [gpus[1]]
        picked = indexer.select(backend, batch, *inputs)
    assert torch.equal(picked, indexer.expected(batch, *inputs))
    assert counted()["scores split"] == 1


@pytest.mark.parametrize(
    ("owner", "pages", "is_live"),
    [(3, (2, 3), True), (1, (0, 1), True), (3, (3, 4), False), (2, (1, 2), False)],
    ids=["a last page", "two of its own pages", "past the length", "past a shorter request"],
)
def test_ranks_must_hold_a_batch_in_the_same_pages(
    owner, pages, is_live, start_fast, as_ranks, scoring, route
):
    """Rank 1 has two entries of a request's page table the other way round."""
    route("gathered", split_scores=True)

    def with_other_pages(runner):
        table = runner.req_to_token_pool.req_to_token.clone()
        runner.req_to_token_pool.req_to_token = table
        if RANK == 1:
            first, second = (table[owner, 64 * page :][:64] for page in pages)
            first[:], second[:] = second.clone(), first.clone()
        as_ranks(runner)

    served = start_fast(edit=with_other_pages, sizes=(), heads=HEADS, verify=False)
    indexer = scoring(served)
    inputs = indexer.inputs(75)
    stop = pytest.raises(RuntimeError, match="ranks 0 and 1 keep this batch in different KV pages")
    outcome = stop if is_live else contextlib.nullcontext()
    with prefilling(served, *MIXED) as (backend, batch), outcome:
        picked = indexer.select(backend, batch, *inputs)
    assert is_live or torch.equal(picked, indexer.expected(batch, *inputs))


def test_a_rank_without_the_plugin_is_not_waited_for_for_ever(start_rank, monkeypatch):
    monkeypatch.setattr(ranks, "AGREEMENT_TIMEOUT", timedelta(seconds=1))
    silence = pytest.raises(RuntimeError, match="rank 1 did not report its settings")
    with silence if RANK == 0 else contextlib.nullcontext():
        start_rank(selected=RANK == 0, verify=False)


def test_the_split_can_be_left_out(start_rank):
    start_rank(fast=["prefill", "decode", "indexer"])
    left = [name for name, reason in features().items() if "does not list split" in reason]
    assert left == SPLITS


@pytest.fixture
def v4_rank(start_v4, v4_prefill, as_ranks, monkeypatch):
    monkeypatch.setattr(v4_costs, "splitting_scores_wins", lambda *_: True)
    return v4_prefill(start_v4(FAST_SWITCHES, edit=as_ranks))


@pytest.mark.parametrize("seed", range(3))
def test_v4s_split_selection_is_the_unsplit_one(seed, v4_rank, watcher):
    new, total = random_batch(seed) if seed else ONE_ROW
    batch = v4_rank.batch(new, [*total[:-1], total[-1] + 2048])
    assert torch.equal(v4_rank.select(batch), v4_rank.expected(batch))
    assert v4_rank.slices[0][0] == -(-sum(new) // (4 * SIZE)) * 4
    has_others = RANK == 1 or sum(new) > 4  # rank 0 has the first four rows
    others = {"other ranks' selection": 1} if has_others else {}
    assert watcher.verifier.verified_calls == {"top-k": 1} | others


def test_one_of_v4s_rows_in_the_wrong_place_is_reported(v4_rank, watcher, monkeypatch):
    misplace_rows(monkeypatch, "all_gather")
    batch = v4_rank.batch([16], [2500])
    found = pytest.raises(VerificationError, match="selection of another rank")
    with found if RANK == 0 else contextlib.nullcontext():
        v4_rank.select(batch)
    assert not torch.equal(v4_rank.selected(batch), v4_rank.expected(batch))


@pytest.fixture
def start_v41_rank(start_v41, as_ranks, monkeypatch):
    """Return a function that gives a rank of V4.1. Its tails have two rows a request."""
    monkeypatch.setattr(deepseek_v4_backend, "SWA_WINDOW", 2)

    def start_v41_rank(splits_tail=True, **options):
        def wins(new, *_):
            return splits_tail or max(new) > 2

        monkeypatch.setattr(v4_costs, "splitting_scores_wins", wins)
        return start_v41(edit=as_ranks, enable_decoder_swa_bounded_replay=True, **options)

    return start_v41_rank


@pytest.mark.sglang("1.0.1")
@pytest.mark.parametrize(
    ("has_tail", "splits_tail", "gathers"), [(False, True, 3), (True, True, 3), (True, False, 1)]
)
def test_v41s_split_selection_is_the_best(has_tail, splits_tail, gathers, start_v41_rank, watcher):
    """Without a tail, the second rank has no row of the first request."""
    model = start_v41_rank(splits_tail)
    model.assert_right(model.select(model.prefill([4, 1, 5], [8001, 1, 5000]), has_tail))
    assert model.runtime.status()["ranks"]["all_gathers"] == gathers
    assert watcher.verifier.verified_calls["other ranks' selection"] == min(gathers, 2)
    assert watcher.verifier.verified_calls["selection among candidates"] == 1


@pytest.mark.sglang("1.0.1")
def test_v41s_ranks_compare_their_pages_though_the_tail_is_not_split(start_v41_rank):
    model = start_v41_rank(splits_tail=False, verify=False)
    model.table[1, :256] += 256 * RANK
    with pytest.raises(RuntimeError, match="different KV pages"):
        model.select(model.prefill([6], [1100]), tail=True)


@pytest.fixture
def start_flash_rank(start_flash, as_ranks):
    return lambda **flags: start_flash(edit=as_ranks, heads=HEADS, **flags)


@pytest.mark.sglang("0.5.22")
@pytest.mark.parametrize("form", ["gathered", "masked"])
def test_the_split_pooled_selection_is_the_whole_one(form, start_flash_rank, route, arena):
    route(form, split_scores=True)
    served = start_flash_rank()
    for new, total in (MIXED, ONE_ROW):
        with prefilling_flash(served, new, total) as batch:
            picked, positions = select_pooled(served, batch, arena, padding=1)
        expected = slots_of(served, new, positions)
        if form == "masked":
            firsts = torch.tensor([0, *total[:-1]]).cumsum(0).repeat_interleave(torch.tensor(new))
            expected = (positions + firsts[:, None]).where(positions >= 0, -1)
        assert picked[:-1].tolist() == expected.tolist() and (picked[-1] == -1).all()
    assert counted()["scores split"] == 2
    assert runtime.current.status()["ranks"]["all_gathers"] == 2
    assert served.verifier.verified_calls["other ranks' selection"] >= 1


@pytest.mark.sglang("0.5.22")
def test_the_verifier_finds_misplaced_pooled_rows(start_flash_rank, route, arena, monkeypatch):
    route("gathered", split_scores=True)
    misplace_rows(monkeypatch, "all_gather")
    served = start_flash_rank()
    found = pytest.raises(VerificationError, match=r"selection of another rank\[row [4-7],")
    outcome = found if RANK == 0 else contextlib.nullcontext()
    with prefilling_flash(served, [8], [300]) as batch, outcome:
        select_pooled(served, batch, arena)


@pytest.mark.sglang("0.5.22")
def test_split_attention_without_rope_is_the_whole_one(start_flash_rank, route, arena):
    def flashmla(q_all, kv_cache, v_head_dim, page_table_1, sm_scale, topk_length):
        assert q_all.shape[1:] == (SIZE * HEADS, 512) and topk_length is None
        assert page_table_1.shape[1] % 128 == 0
        inputs = (q_all, q_all[..., :0], kv_cache[:, 0], page_table_1, sm_scale)
        return attention.sparse_mla_attention(*inputs).bfloat16()

    route("split")
    served, own = start_flash_rank(), slice(RANK * HEADS, (RANK + 1) * HEADS)
    layer = served.layer.attn_mqa
    q = arena.normal(11, SIZE * HEADS, 512).bfloat16()
    with prefilling_flash(served, [4, 7], [301, 7]) as batch, in_place_of_flashmla(flashmla):
        slots, _ = select_pooled(served, batch, arena)
        named = {"q_rope": q[:, own, :0], "topk_indices": slots}
        out = served.target.forward_extend(q[:, own], None, None, layer, batch, **named)
    keys = served.runner.token_to_kv_pool.keys
    whole = attention.sparse_mla_attention(q, q[..., :0], keys, slots, layer.scaling)
    expect_close("out", out, whole[:, own], 5e-3)
    assert served.verifier.verified_calls["split attention"] == 1
