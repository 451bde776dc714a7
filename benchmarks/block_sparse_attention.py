"""Block-sparse attention beside stock's, at the shapes of one rank of MiniMax-M3 and of Qwen."""

from functools import partial
from typing import NamedTuple

import torch

from benchmarks.accuracy import relative_error
from benchmarks.timing import cold_us
from nsa_plugin import block_sparse_attention

CHUNK, LONGEST, REQUESTS, CACHE_SLOTS, MAX_LAYERS = 2**13, 2**17, 64, 2**22, 8
NOISE = {"near": 0.1, "loose": 0.5, "random": 1.0}
"""Runs of 32 rows rank the blocks alike, but for this share of noise of each row's own."""
PREFILL = [(CHUNK, CHUNK), (CHUNK, LONGEST), (512, LONGEST)]
DECODE = [(1, 1, "random"), (8, 1, "random"), (64, 1, "random")]
DECODE += [(8, 4, "near"), (64, 4, "near"), (64, 4, "random")]
KV_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


class Model(NamedTuple):
    name: str
    heads: int
    width: int
    block_size: int
    page_size: int
    selected: int


MINIMAX = Model("minimax", heads=8, width=128, block_size=128, page_size=128, selected=16)
QWEN = Model("qwen", heads=6, width=256, block_size=4, page_size=64, selected=512)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Pool:
    """Both caches, and a slot for each token of every request. Pages are shuffled."""

    def __init__(self, model, kv):
        self.model, self.kv = model, kv
        self.k, self.v = self._cache(), self._cache()
        pages = torch.randperm(CACHE_SLOTS // model.page_size, device="cuda")
        slots = pages[:, None] * model.page_size + torch.arange(model.page_size, device="cuda")
        self.table = slots.int().view(-1, LONGEST).repeat(REQUESTS * LONGEST // CACHE_SLOTS, 1)

    def _cache(self):
        piece = torch.randn(2**17, 1, self.model.width, device="cuda").to(KV_TYPES[self.kv])
        return piece.view(torch.uint8).repeat(CACHE_SLOTS // len(piece), 1, 1).view(piece.dtype)


def select(model, positions, kind, run):
    """Return ascending blocks, then -1. MiniMax's include the row's own, and Qwen's are whole."""
    count, noise = int(positions.max()) // model.block_size + 1, NOISE[kind]
    numbers, chosen = torch.arange(count, device="cuda"), []
    for own in positions[:, None].split(1024):
        shared = torch.randn(len(own) // run, 1, count, device="cuda") * (1 - noise**2) ** 0.5
        scores = torch.randn(len(shared), run, count, device="cuda").mul_(noise).add_(shared)
        scores, ahead = scores.flatten(0, 1), numbers - (own + 1) // model.block_size
        if model.name == "minimax":
            ahead = numbers - own // model.block_size - 1
            scores.masked_fill_(ahead == -1, torch.inf)
        best = scores.masked_fill_(ahead >= 0, -torch.inf).topk(model.selected)
        chosen.append(best.indices.masked_fill(best.values == -torch.inf, count).sort().values)
    blocks = torch.cat(chosen).int()
    return blocks.masked_fill_(blocks == count, -1)


class Batch:
    """Requests of equally many rows. Each of several layers reads other requests' pages."""

    def __init__(self, pool, requests, request_rows, length, kind):
        self.pool, self.request_rows, self.length = pool, request_rows, length
        model, rows = pool.model, requests * request_rows
        self.q = torch.randn(rows, model.heads, model.width, device="cuda").bfloat16()
        self.scale = model.width**-0.5
        self.positions = torch.arange(length - request_rows, length, device="cuda").repeat(requests)
        self.row_lengths = self.positions.int() + 1
        self.selection = self.blocks = select(model, self.positions, kind, min(request_rows, 32))
        if model.name == "qwen":
            is_partial = self.row_lengths % model.block_size > 0
            tail = torch.where(is_partial, self.positions // model.block_size, -1)
            self.blocks = torch.cat([self.selection, tail[:, None].int()], 1)
        layers = max(min(MAX_LAYERS, REQUESTS // requests, 2048 // rows), 1)
        self.table_rows = [ints(*range(requests)).long() + requests * n for n in range(layers)]
        self.seq_lens = ints(length).repeat(requests)

    def ours(self, invariant=False):
        pool = self.pool
        attend = partial(
            block_sparse_attention,
            *(
                self.q,
                pool.k,
                pool.v,
                self.blocks[None],
                pool.table,
                None,
                self.seq_lens,
                self.scale,
            ),
            block_size=pool.model.block_size,
            page_size=pool.model.page_size,
            token_table=True,
            invariant=invariant,
        )
        return [partial(attend, table_rows=own) for own in self.table_rows]

    def row_requests(self):
        return [own.repeat_interleave(self.request_rows) for own in self.table_rows]


def minimax_prefill(batch):
    from sglang.kernels.ops.attention.minimax_sparse.prefill import topk_sparse

    pool, rows, bounds = batch.pool, len(batch.q), ints(0, len(batch.q))
    attend = partial(
        topk_sparse.flash_prefill_with_gqa_share_sparse,
        *(batch.q, pool.k, pool.v, None, pool.table),
        topk_idx=batch.blocks[None],
        block_size_q=1,
        block_size_k=pool.model.block_size,
        cu_seqlens=bounds,
        seq_lens=batch.seq_lens,
        prefix_lens=batch.seq_lens - rows,
        max_seqlen_q=rows,
        cu_seqblocks_q=bounds,
        max_seqblock_q=rows,
    )
    return [partial(attend, slot_ids=own) for own in batch.table_rows]


def minimax_decode(batch):
    from sglang.kernels.ops.attention.minimax_sparse.decode import topk_sparse

    pool = batch.pool
    attend = partial(
        topk_sparse.flash_decode_with_gqa_share_sparse,
        *(batch.q, None, pool.k, pool.v, pool.table, batch.row_lengths),
        block_size=pool.model.block_size,
        topk_idx=batch.blocks[None],
        page_size=pool.model.page_size,
    )
    return [partial(attend, slot_ids=own) for own in batch.row_requests()]


def qwen_tokens(batch):
    """Stock attends to lists of positions."""
    from sglang.srt.layers.attention.qsa.kernel import expand_qsa_block_indices

    size, selected = batch.pool.model.block_size, batch.pool.model.selected
    arguments = (batch.selection, batch.positions, batch.row_lengths)
    return expand_qsa_block_indices(*arguments, size, size * selected)


def qwen_prefill(batch):
    """Listing the positions is not timed here, since stock's selection does it."""
    from sglang.srt.layers.attention.qsa import sparse_attn

    pool, rows, tokens = batch.pool, len(batch.q), qwen_tokens(batch)
    bounds, tables = ints(0, rows).long(), [pool.table[own] for own in batch.table_rows]
    if rows == batch.length:  # a first chunk reads its own bf16 keys, and not the pool
        slots = tables[0][0, :rows].long()
        fresh = [c.view(torch.uint8)[slots].view(c.dtype).bfloat16() for c in (pool.k, pool.v)]
        attend = sparse_attn.sparse_gqa_fwd_interface_triton
        return [partial(attend, batch.q, *fresh, rows, tokens, bounds, batch.scale)]
    attend = partial(sparse_attn.sparse_gqa_paged_prefill_triton, batch.q, pool.k, pool.v)
    rest = (tokens, bounds, batch.seq_lens, batch.scale)
    return [partial(attend, table, *rest, max_q=rows) for table in tables]


def qwen_decode(batch):
    """FlashAttention 3 reads bf16 KV in place. FP8 KV is first copied to bf16.

    Stock attends to that copy with FlashAttention 2 or 4, for which 3 stands in here.
    """
    from sgl_kernel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
    from sglang.srt.layers.attention.qsa import sparse_attn

    pool, q, lengths = batch.pool, batch.q, batch.row_lengths
    (rows, listed), counts = qwen_tokens(batch).shape, torch.empty_like(lengths)
    cu_q, cu_k = ints(*range(rows + 1)), ints(*range(rows + 1))
    slots = lengths.new_empty(rows, -(-listed // 64) * 64)
    copies = q.new_zeros(2, rows * listed, 1, pool.model.width)

    def in_place(requests):
        tokens = qwen_tokens(batch)
        sparse_attn.qwen_sparse_fa3_page_table_triton(
            pool.table, requests, tokens, lengths, slots, counts
        )
        paged = {"k_cache": pool.k[:, None], "v_cache": pool.v[:, None], "page_table": slots}
        return flash_attn_with_kvcache(
            q=q[:, None], **paged, cache_seqlens=counts, softmax_scale=batch.scale, num_splits=0
        )[:, 0]

    def through_a_copy(requests):
        tokens = qwen_tokens(batch)
        sparse_attn.qwen_sparse_fa2_cu_seqlens_triton(lengths, tokens, counts, cu_k, rows, listed)
        sparse_attn.qwen_sparse_kv_extraction_compact_triton(
            pool.k, pool.v, pool.table, requests, tokens, lengths, cu_k, *copies, rows, listed
        )
        sizes = {"max_seqlen_q": 1, "max_seqlen_k": listed, "num_splits": 0, "pack_gqa": True}
        return flash_attn_varlen_func(q, *copies, cu_q, cu_k, softmax_scale=batch.scale, **sizes)

    attend = in_place if pool.kv == "bf16" else through_a_copy
    return [partial(attend, own) for own in batch.row_requests()]


STOCK = {
    "minimax": {"prefill": minimax_prefill, "decode": minimax_decode},
    "qwen": {"prefill": qwen_prefill, "decode": qwen_decode},
}


def measure(pool, phase, requests, request_rows, length, kind):
    batch = Batch(pool, requests, request_rows, length, kind)
    ours, stock = batch.ours(), STOCK[pool.model.name][phase](batch)
    row = {"model": pool.model.name, "kv": pool.kv, "requests": requests}
    row |= {"request_rows": request_rows, "length": length, "selection": kind}
    row |= {"stock_us": cold_us(stock), "plugin_us": cold_us(ours)}
    if pool.model.name == "minimax":
        row["invariant_us"] = cold_us(batch.ours(invariant=True))
    result, rival = ours[0]().float(), stock[0]().float()
    return row | {"difference": round(relative_error(result, rival), 5)}


def run():
    """Stock tunes MiniMax's prefill on its first batch, which is a whole chunk, as in a server."""
    results = {"prefill": [], "decode": []}
    for model, usual_kv in ((MINIMAX, "bf16"), (QWEN, "fp8")):
        for kv in KV_TYPES:
            pool = Pool(model, kv)
            results["prefill"] += [
                measure(pool, "prefill", 1, rows, length, kind)
                for rows, length in (PREFILL if kv == usual_kv else [])
                for kind in NOISE
            ]
            results["decode"] += [
                measure(pool, "decode", requests, rows, LONGEST, kind)
                for requests, rows, kind in DECODE
            ]
            del pool
    return results
