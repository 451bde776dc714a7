"""Kernels that are almost right, for `nsa-plugin check` to reject. Most spoil the reference."""

import sys
from dataclasses import replace

import torch

from nsa_plugin import Metadata, SparsePagedDecode, compress_attention
from nsa_plugin.check.cases import dense_attention
from nsa_plugin.check.cases.block_sparse_attention import expected_slots
from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.kernels.invariant.fp4_experts import invariant_fp4_experts
from nsa_plugin.kernels.select.indexer import index_queries, store_index_keys
from nsa_plugin.reference import (
    attention,
    block_selection,
    block_sparse_attention,
    blocks,
    fp4_scores,
    invariant,
    metadata,
    select,
    v4_metadata,
    window,
)

WRONG = []
"""(op, kernel, a part of the complaint)"""


def wrong(op, complaint=""):
    def register(kernel):
        WRONG.append((op, kernel, complaint))
        return kernel

    return register


def ignores(op, right, name, complaint=""):
    def kernel(*args, **kwargs):
        return right(*args, **{key: value for key, value in kwargs.items() if key != name})

    kernel.__name__ = f"ignores_{name}"
    wrong(op, complaint)(kernel)


def as_if_contiguous(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def each(out):
    return [out] if isinstance(out, Metadata) else out


def torch_softmax(x, inplace=False):
    return x.copy_(x.softmax(-1)) if inplace else x.softmax(-1)


def torch_log_softmax(x, inplace=False):
    return x.copy_(x.log_softmax(-1)) if inplace else x.log_softmax(-1)


def four_lane_softmax(x, inplace=False):
    """Sums in float32 as a CPU with 128-bit vectors does, whichever CPU runs the test."""
    powers = (x.float() - x.amax(-1, keepdim=True)).exp()
    lanes = torch.nn.functional.pad(powers, (0, -x.shape[1] % 4)).unflatten(1, (-1, 4))
    totals = powers.new_tensor(lanes.cpu().numpy().cumsum(1)[:, -1]).sum(-1, keepdim=True)
    result = (powers / totals).to(x.dtype)
    return x.copy_(result) if inplace else result


def exits(*args, **kwargs):
    sys.exit(0)


ignores("build_metadata", metadata.build_metadata, "length_offset", "cache_seqlens")
ignores("build_metadata", metadata.build_metadata, "topk_limits", "topk_plan")
ignores("gather_kv_slots", select.gather_kv_slots, "out", "slots")
ignores("compress_attention", compress_attention, "eps", "rows")
ignores("compress_into_cache", compress_into_cache, "eps", "cached rows")
ignores("store_fp8_kv", attention.store_fp8_kv, "first_slot", "other slots")
ignores("sparse_mla_attention", attention.sparse_mla_attention, "out", "out is")
ignores("select_topk", select.select_topk, "starts", "the result")
ignores("select_topk", select.select_topk, "offsets", "the result")
ignores("select_topk", select.select_topk, "page_size", "the result")


@wrong("build_metadata", "cu_seqlens_k[row 0")
def forgets_the_leading_zero(out, *batch, **options):
    before = [item.cu_seqlens_k[0].clone() for item in each(out)]
    metadata.build_metadata(out, *batch, **options)
    for item, value in zip(each(out), before, strict=True):
        item.cu_seqlens_k[0] = value


@wrong("build_metadata", "draft step 2")
def forgets_the_third_backend(out, *batch, **options):
    metadata.build_metadata(each(out)[:2], *batch, **options)


@wrong("build_metadata", "cache_seqlens")
def drops_the_high_word(out, seq_lens, *batch, **options):
    metadata.build_metadata(out, seq_lens.int(), *batch, **options)


@wrong("build_metadata", "page_table")
def ignores_the_pools_stride(out, seq_lens, rows, pool, *rest, **options):
    metadata.build_metadata(out, seq_lens, rows, as_if_contiguous(pool), *rest, **options)


@wrong("build_metadata", "page_table")
def clears_the_tails(out, *batch, **options):
    for item in each(out):
        item.page_table.zero_()
    metadata.build_metadata(out, *batch, **options)


@wrong("copy_metadata", "_table")
def copies_whole_tables(src, out):
    for item in each(out):
        for name, buffer in item.buffers().items():
            buffer.copy_(getattr(src, name))


@wrong("copy_metadata", "flashmla_num_splits")
def forgets_flashmlas_splits(src, out):
    metadata.copy_metadata(src, [item.without(["flashmla_num_splits"]) for item in each(out)])


@wrong("gather_kv_slots", "a guard word after out")
def writes_one_past_the_end(*args, out=None, **options):
    result = select.gather_kv_slots(*args, out=out, **options)
    if out is not None:
        out.as_strided((out.numel() + 1,), (1,))[-1] = -1
    return result


@wrong("gather_kv_slots", "the input token_indices was changed")
def clobbers_its_input(table, tokens, *args, **options):
    result = select.gather_kv_slots(table, tokens, *args, **options)
    tokens.clamp_(min=0)
    return result


@wrong("gather_kv_slots", "slots")
def takes_its_own_row(table, tokens, *args, table_rows=None, **options):
    rows = torch.arange(len(tokens), device=table.device)
    return select.gather_kv_slots(table, tokens, *args, table_rows=rows, **options)


@wrong("gather_kv_slots")
def returns_nothing(*args, **options):
    select.gather_kv_slots(*args, **options)


@wrong("gather_kv_pages", "lens[")
def counts_the_last_page_as_full(*inputs, **options):
    pages, lens = select.gather_kv_pages(*inputs, **options)
    return pages, lens.add_(-lens % inputs[4])


@wrong("gather_kv_pages")
def ignores_the_indices_stride(table, lengths, indices, *rest, **options):
    return select.gather_kv_pages(table, lengths, as_if_contiguous(indices), *rest, **options)


@wrong("gather_kv_pages", "pages[")
def clears_the_tail_of_out(*inputs, out=None):
    return select.gather_kv_pages(*inputs, out=out and (out[0].zero_(), out[1]))


@wrong("softmax", "actual 0.0")
def drops_the_smallest_probabilities(x, inplace=False):
    result = torch_softmax(x, inplace)
    return result.masked_fill_(result < 1e-9, 0)


@wrong("softmax", "262144 wrong")
def leaves_a_block_out_of_a_wide_sum(x, inplace=False):
    result = torch_softmax(x, inplace)
    return result.div_(1 - result[:, 2**18 - 1024 :].sum(-1, keepdim=True))


@wrong("softmax", "actual nan")
def does_not_subtract_the_maximum(x, inplace=False):
    result = (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)
    return x.copy_(result) if inplace else result


@wrong("softmax", "expected nan")
def gives_zeros_for_an_empty_row(x, inplace=False):
    return torch_softmax(x, inplace).nan_to_num_(0)


@wrong("log_softmax", "actual -100.0")
def never_goes_below_minus_100(x, inplace=False):
    result = torch_log_softmax(x, inplace)
    return result.masked_fill_(result.isfinite() & (result < -100), -100)


@wrong("softmax", "actual 0.0")
def flushes_probabilities_below_1e_30(x, inplace=False):
    result = torch_softmax(x, inplace)
    return result.masked_fill_(result < 1e-30, 0)


@wrong("log_softmax", "the result")
def never_works_in_place(x, inplace=False):
    return x.log_softmax(-1)


@wrong("softmax_and_logsoftmax", "log_softmax")
def takes_the_log_of_rounded_probabilities(x):
    return x.softmax(-1), x.softmax(-1).log()


@wrong("compress_attention", "rows")
def writes_the_ring_before_it_reads(kv_score, state, plan, *weights, **options):
    compress_attention(kv_score, state, replace(plan, compress=plan.compress[:0]), *weights)
    return compress_attention(kv_score, state, plan, *weights, **options)


@wrong("compress_into_cache", "cached rows")
def zeroes_the_cache_and_inflates_its_scales(*args, page_size, **options):
    compress_into_cache(*args, page_size=page_size, **options)
    args[8][:, : page_size * 576], args[8][:, page_size * 576 :] = 0, 200


@wrong("sparse_mla_attention", "nan")
def reads_slot_0_for_skipped_entries(q_nope, q_rope, cache, slots, scale, **options):
    return attention.sparse_mla_attention(
        q_nope, q_rope, cache, slots.clamp(min=0), scale, **options
    )


@wrong("sparse_mla_attention", "the result")
def stops_at_the_first_skipped_entry(q_nope, q_rope, cache, slots, scale, **options):
    slots = slots.masked_fill((slots < 0).cumsum(1) > 0, -1)
    return attention.sparse_mla_attention(q_nope, q_rope, cache, slots, scale, **options)


@wrong("sparse_mla_attention", "the result")
def holds_queries_in_fp16(q_nope, *rest, **options):
    return attention.sparse_mla_attention(q_nope.half().float(), *rest, **options)


@wrong("sparse_mla_attention", "the result")
def ignores_the_queries_strides(q_nope, *rest, **options):
    return attention.sparse_mla_attention(as_if_contiguous(q_nope), *rest, **options)


@wrong("sparse_mla_attention", "the result")
def saturates_at_fp16s_range(*inputs, **options):
    return attention.sparse_mla_attention(*inputs, **options).clamp_(-65504, 65504)


@wrong("masked_attention", "the result")
def saturates_its_values(*inputs, **options):
    return attention.masked_attention(*inputs, **options).clamp_(-65504, 65504)


@wrong("window_sparse_attention", "the result")
@wrong("window_prefill_attention", "the result")
def reads_one_wrong_slot(q, recent, *rest, **options):
    slots = recent.slots.clone()
    slots[-1:, -1:] = slots[-1:, :1]
    return window.window_sparse_attention(q, recent._replace(slots=slots), *rest, **options)


@wrong("window_sparse_attention", "the result")
@wrong("window_prefill_attention", "the result")
def takes_one_wrong_sink(q, recent, compressed, sinks, scale, **options):
    sinks = torch.cat([sinks[:-2], sinks[-1:], sinks[-1:]])[: len(sinks)]
    return window.window_sparse_attention(q, recent, compressed, sinks, scale, **options)


@wrong("window_sparse_attention", "nan")
def ignores_the_windows_lengths(q, recent, *rest, **options):
    return window.window_sparse_attention(q, recent._replace(lengths=None), *rest, **options)


@wrong("store_fp8_kv", "scales")
def rounds_scales_to_powers_of_two(k_nope, k_rope, cache, slots, **options):
    attention.store_fp8_kv(k_nope, k_rope, cache, slots, **options)
    cache[slots[(slots > 1) & (slots < len(cache))].long(), 512:514] = 0


@wrong("masked_attention", "the result")
def puts_queries_at_the_start_of_their_request(
    q, k, v, indices, bounds, key_bounds, scale, **options
):
    return attention.masked_attention(q, k, v, indices, bounds, bounds, scale, **options)


@wrong("masked_attention", "the result")
def drops_the_last_entry(q, k, v, indices, *rest, **options):
    return attention.masked_attention(q, k, v, indices[:, :-1], *rest, **options)


@wrong("select_topk", "the result")
def compares_in_fp16(scores, *rest, **options):
    return select.select_topk(scores.half().float(), *rest, **options)


@wrong("select_topk", "the result")
def ranks_nan_with_minus_infinity(scores, *rest, **options):
    return select.select_topk(scores.masked_fill(scores.isnan(), -torch.inf), *rest, **options)


@wrong("select_topk", "the result")
def ranks_zero_above_minus_zero(scores, *rest, **options):
    return select.select_topk(
        scores.masked_fill((scores == 0) & scores.signbit(), -1e-45), *rest, **options
    )


@wrong("index_queries", "index")
def rotates_the_other_way(queries, gates, positions, cos_sin, scale):
    return index_queries(
        queries, gates, positions, torch.cat([cos_sin[:, :32], -cos_sin[:, 32:]], 1), scale
    )


@wrong("index_queries", "weights")
def forgets_the_gates_scale(queries, gates, positions, cos_sin, scale):
    return index_queries(queries, gates, positions, cos_sin, 1.0)


@wrong("store_index_keys", "key")
def has_a_fixed_eps(keys, gain, bias, eps, *rest):
    store_index_keys(keys, gain, bias, 1e-6, *rest)


@wrong("store_index_keys", "no token names")
def wraps_slots_into_the_cache(*args):
    store_index_keys(*args[:-1], args[-1] % 192)


@wrong("read_kv", "the rows")
def clamps_slots_into_the_cache(cache, slots):
    return attention.read_kv(cache, slots.clamp(0, len(cache) - 1)).float().bfloat16()


@wrong("pack_queries", "the queries")
def deals_rows_to_the_ranks_in_turn(q_nope, q_rope, ranks):
    whole = attention.pack_queries(q_nope, q_rope, ranks).transpose(1, 2)
    return whole.reshape(whole.shape[1], ranks, *whole.shape[2:]).permute(1, 2, 0, 3)


@wrong("block_maxima", "maxima")
def ranks_the_newest_block_by_its_scores(scores, lengths):
    maxima, counts = blocks.block_maxima(scores, lengths)
    return maxima.where(maxima < torch.inf, scores.unflatten(1, (-1, 8)).amax(2)), counts


@wrong("gather_blocks", "the scores")
def reads_the_whole_of_the_newest_block(scores, lengths, *rest):
    return blocks.gather_blocks(scores, (lengths + 7) // 8 * 8, *rest)


@wrong("cut_rows", "lengths")
def counts_slots_though_some_are_skipped(*args):
    queries, slots, _ = attention.cut_rows(*args)
    return queries, slots, (slots >= 0).sum(1).clamp(min=1).int()


@wrong("merge_parts", "out")
def takes_every_logarithm_for_natural(values, log_sums, base, out):
    return attention.merge_parts(values, log_sums, torch.e, out)


@wrong("build_window_metadata", "window_slots")
def lists_the_window_oldest_first(out, batch):
    v4_metadata.build_window_metadata(out, batch)
    out.window_slots.copy_(out.window_slots.flip(1))


@wrong("build_window_metadata", "page_table")
def writes_up_to_the_context_limit(out, batch):
    out.page_table.zero_()
    v4_metadata.build_window_metadata(out, batch)


@wrong("build_window_metadata", "c2_counts")
def counts_a_key_that_is_not_yet_stored(out, batch):
    v4_metadata.build_window_metadata(out, batch)
    if out.c2_counts is not None:
        out.c2_counts.clamp_(min=1)


@wrong("clear_rejected_drafts", "states")
def clears_the_last_accepted_token(states, rings, lengths, accepted, *rest):
    v4_metadata.clear_rejected_drafts(states, rings, lengths, accepted - 1, *rest)


def torch_fp4_scores(*args, blocks=None, out=None):
    scores = fp4_scores.fp4_index_scores(*args, blocks=blocks).float()
    return scores if out is None else out.copy_(scores)


@wrong("fp4_index_scores", "out[")
def rounds_scores_to_bf16(*args, **named):
    scores = torch_fp4_scores(*args, **named)
    return scores.copy_(scores.bfloat16())


@wrong("fp4_index_scores", "out[")
def drops_channels_below_the_range_of_fp8(q, weights, cache, page_size, *args, **named):
    cache = cache.clone()
    exponents = cache[:, 64 * page_size : 68 * page_size].unflatten(1, (-1, 4))
    exponents[exponents.int() < exponents.amax(2, keepdim=True).int() - 14] = 0
    return torch_fp4_scores(q, weights, cache, page_size, *args, **named)


@wrong("fp4_index_scores", "expected -inf")
def scores_all_of_the_newest_block(q, weights, cache, page_size, table, lengths, **named):
    whole_blocks = (lengths.long() + 7) // 8 * 8
    return torch_fp4_scores(q, weights, cache, page_size, table, whole_blocks, **named)


@wrong("fp4_index_scores", "the blocks' result")
def rounds_differently_through_blocks(*args, blocks=None, out=None):
    scores = torch_fp4_scores(*args, blocks=blocks, out=out)
    return scores if blocks is None else scores.mul_(1 + 2**-23)


@wrong("invariant_matmul", "in a smaller batch")
def rounds_a_lone_row_differently(x, weights, out):
    return out.copy_(invariant.matmul(x, weights) * (1 + 2**-20 * (x.shape[1] == 1)))


@wrong("invariant_fp8_matmul", "out")
def takes_a_rows_first_scale_for_all(x, x_scales, *weights):
    return invariant.fp8_matmul(x, x_scales[:, :1].expand_as(x_scales), *weights).bfloat16()


@wrong("invariant_fp4_experts", "out")
def ignores_the_gains(x, words, scales, routes, gains, out):
    return invariant_fp4_experts(x, words, scales, routes, None, out)


@wrong("invariant_rms_norm", "the norm")
def ignores_epsilon(x, weight, epsilon, residual=None):
    return tuple(each.bfloat16() for each in invariant.rms_norm(x, weight, 0, residual))


def torch_block_sparse(invariant=False, gathered=None, out=None, **named):
    result = block_sparse_attention.block_sparse_attention(**named).bfloat16()
    if gathered is not None:
        gathered.copy_(expected_slots(named))
    return result if out is None else out.copy_(result)


@wrong("block_sparse_attention", "out")
def drops_one_block(blocks, **named):
    fewer = blocks.clone()
    fewer[:, -1:, :1] = -1
    return torch_block_sparse(blocks=fewer, **named)


@wrong("block_sparse_attention", "NaN")
def sees_one_token_too_many(seq_lens, **named):
    return torch_block_sparse(seq_lens=seq_lens + 1, **named)


@wrong("block_sparse_attention", "the needles")
def takes_rows_for_kv_heads(blocks, **named):
    is_square = blocks.shape[0] == blocks.shape[1]
    return torch_block_sparse(blocks=blocks.transpose(0, 1) if is_square else blocks, **named)


@wrong("block_sparse_attention", "gathered")
def reports_pages_for_slots(gathered, **named):
    out = torch_block_sparse(gathered=gathered, **named)
    gathered //= named["page_size"]
    return out


@wrong("block_sparse_attention", "the result for 1 rows")
def rounds_differently_for_one_row(**named):
    out = torch_block_sparse(**named)
    return out.mul_(1 + 2**-7) if len(out) == 1 and named.get("invariant") else out


def torch_dense(out=None, **named):
    result = dense_attention.expected(**named).bfloat16()
    return result if out is None else out.copy_(result)


@wrong("invariant_attention", "the result for 1 rows")
def decodes_with_other_rounding(**named):
    out = torch_dense(**named)
    return out.mul_(1 + 2**-7) if len(out) == 1 else out


for ignored in ("k_scale", "v_scale"):
    ignores("block_sparse_attention", torch_block_sparse, ignored, "out")
    ignores("invariant_attention", torch_dense, ignored, "out")


ignores("select_blocks", block_selection.select_blocks, "first_blocks", "out[")
ignores("select_blocks", block_selection.select_blocks, "positions", "out[")
ignores("select_pooled_blocks", block_selection.select_pooled_blocks, "table_rows", "out[")


def changes_block_scores(change):
    def kernel(q, keys, page_table, cu_rows, seq_lens, k, out=None, **options):
        scores = block_selection.block_scores(q, keys, page_table, cu_rows, seq_lens, **options)
        best = block_selection.best_blocks(change(scores), k)
        return best if out is None else out.copy_(best)

    kernel.__name__ = change.__name__
    return kernel


@wrong("select_blocks", "out[")
@changes_block_scores
def gives_ties_to_the_higher_block(scores):
    return scores + 1e-9 * torch.arange(scores.shape[2], device=scores.device)


@wrong("select_blocks", "out[")
@changes_block_scores
def ranks_blocks_of_nan_first(scores):
    return scores.masked_fill(scores == -torch.inf, 1e30)


@wrong("select_blocks", "of the rows")
@changes_block_scores
def rounds_differently_in_a_small_batch(scores):
    return scores + 1e-7 * torch.randn_like(scores) if scores.shape[1] == 2 else scores


@wrong("select_pooled_blocks", "out[")
def sums_the_heads_before_the_positive_part(q, **named):
    summed = torch.zeros(q.shape, device=q.device)
    summed[:, 0] = q.float().sum(1)
    return block_selection.select_pooled_blocks(summed, **named)


@wrong("select_pooled_blocks", "out[")
def forgets_the_unfinished_block(**named):
    blocks = block_selection.select_pooled_blocks(**named)
    blocks[..., -1] = -1
    return blocks


if torch.cuda.is_available():
    ignores("SparsePagedDecode", SparsePagedDecode, "sm_scale", "the result")
