"""Stock's kernels on our conformance cases, and our compressor under stock's own planner."""

import pytest
import torch
from sglang.kernels.ops.attention import dsv4

from nsa_plugin.check.arena import expect_equal, expect_within
from nsa_plugin.check.cases.compress import cache_shape, random_weights
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.check.standin import stock_compress_into_cache
from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.kernels.registry import OPS, all_cases
from nsa_plugin.reference.compress import read_cache
from nsa_plugin.serving.v4.stock import draft_limit

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.stock], ids=lambda case: case.name
)
def test_stock_conforms(case, device):
    case.run(OPS[case.op].stock_kernel(), device)


def stock_plan(ratio, pool, requests, lengths, new, on_device):
    common = {
        "compress_ratio": ratio,
        "req_pool_indices": torch.tensor(requests, device="cuda"),
        "req_to_token": pool,
        "full_to_state": torch.arange(int(pool.max()) + 1, device="cuda"),
        "swa_page_size": 256,
        "ring_size": 16 if ratio == 4 else 256,
    }
    if set(new) == {1}:
        seq_lens = torch.tensor(lengths, device="cuda")
        return dsv4.CompressorDecodePlan.generate(seq_lens=seq_lens, **common).plan_d, None
    seq_lens, extend_lens = torch.tensor([lengths, new], device="cuda" if on_device else "cpu")
    plan = dsv4.CompressorPrefillPlan.generate(
        seq_lens=seq_lens, extend_lens=extend_lens, num_q_tokens=sum(new), **common
    )
    torch.cuda.synchronize()  # the plan is copied from a pinned buffer that is about to be freed
    return plan.plan_c, plan.plan_w


@pytest.mark.parametrize(("ratio", "head"), [(4, 512), (4, 128), (128, 512)])
def test_we_agree_with_stock_to_one_quantisation_step(ratio, head, arena):
    """Scattered pages, through chunks, decodes and verify steps that accept 1 to 4 tokens."""
    pool, weights = shuffled_pool(arena, 4, 1024, 256), random_weights(arena, ratio, head, 1024)
    width, lengths, compared = 2 * weights[0].shape[1], [0, 0, 0], 0
    states = torch.zeros(2, 1024, width, device="cuda")
    steps = [([250, 3, 500], None), ([1] * 3, None), ([2, 371, 9], None), *[([1] * 3, None)] * 6]
    steps += [([4] * 3, 1 + turn % 4) for turn in range(56)]
    for new, accepted in steps:
        totals = [old + count for old, count in zip(lengths, new, strict=True)]
        plan = stock_plan(ratio, pool, [3, 1, 2], totals, new, on_device=bool(accepted))
        kv_score, out_loc = arena.normal(sum(new), width).cuda(), arena.permutation(sum(new)).cuda()
        *shape, page_size = cache_shape(ratio, head, sum(new))
        caches = torch.zeros(2, *shape, dtype=torch.uint8, device="cuda")
        for kernel, state, cache in zip(
            (compress_into_cache, stock_compress_into_cache), states, caches, strict=True
        ):
            arguments = (kv_score, state, *plan, *weights, out_loc.long(), cache)
            kernel(*arguments, ratio=ratio, page_size=page_size, disjoint=bool(accepted))
        (ours, step), (theirs, their_step) = (
            read_cache(c, out_loc, head, page_size) for c in caches
        )
        expect_within("cache", ours, theirs, torch.maximum(step, their_step) * 1.001)
        expect_equal("state", *states)
        compared += int(theirs.any(1).sum())
        lengths = [old + accepted for old in lengths] if accepted else totals
    assert compared >= sum(lengths) // ratio - 3


@pytest.mark.parametrize("ratio", [4, 128])
def test_padding_in_a_verify_batch_touches_only_the_reserved_slots(ratio, arena):
    pool, weights = (
        shuffled_pool(arena, 4, 256, 256).clone(),
        random_weights(arena, ratio, 512, 256),
    )
    pool[0] = 0
    kv_score, results = arena.normal(16, 2 * weights[0].shape[1]).cuda(), []
    out_loc = torch.tensor([*range(64, 76), 0, 0, 0, 0], device="cuda")
    *shape, page_size = cache_shape(ratio, 512, 128)
    for size in (3, 4):
        plan = stock_plan(
            ratio, pool, [3, 1, 2, 0][:size], [130, 77, 9, 5][:size], [4] * size, True
        )
        state = kv_score.new_ones(1024, kv_score.shape[1])
        cache = torch.zeros(shape, dtype=torch.uint8, device="cuda")
        arguments = (kv_score[: 4 * size], state, *plan, *weights, out_loc, cache)
        compress_into_cache(*arguments, ratio=ratio, page_size=page_size, disjoint=True)
        results.append((state[16 if ratio == 4 else 256 :], cache[1:]))
    assert results[0][1].any()
    assert all(map(torch.equal, *results))


def test_stocks_planner_keeps_every_draft_token_up_to_our_limit(arena):
    """And on 0.5.17 no further, which is why the limit is there."""

    def kept(depth):
        _, writes = stock_plan(
            128, shuffled_pool(arena, 2, 256, 256), [1], [126 + depth], [depth], True
        )
        return int((writes.view(torch.int32)[:, 1] >= 0).sum())

    limit = draft_limit().tokens
    assert kept(limit) == limit
    assert kept(5) == min(5, limit)
