"""Block selection beside stock's, at the shapes of one rank of MiniMax-M3 and of Qwen."""

from functools import partial
from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention.minimax_sparse.decode.flash_with_topk_idx import (
    flash_decode_with_topk_idx,
)
from sglang.kernels.ops.attention.minimax_sparse.prefill.flash_with_topk_idx import (
    flash_prefill_with_topk_index,
)
from sglang.srt.layers.attention.qsa.mqa import HAS_TILELANG
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer

from benchmarks.timing import cold_us
from nsa_plugin.kernels.block_sparse.selection import select_blocks, select_pooled_blocks

CONTEXT, POOL_TOKENS, MAX_LAYERS, DRAFT_ROWS = 2**18, 2**23, 8, 4
"""Decode has tables as wide as a graph's for that context."""
PREFILL = [(8192, 2**17), (8192, 2**15), (8192, 2**13), (2048, 2**17), (512, 2**17)]
"""Stock tunes its kernels on the first."""
DECODE = [(1, 2**10), (1, 2**13), (1, 2**17), (8, 2**13), (8, 2**17), (64, 2**13), (64, 2**17)]


def normal(count, heads, dtype):
    return torch.randn(count, heads, 128, device="cuda", dtype=torch.bfloat16).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Batch:
    """Requests of `tokens` tokens each. Each of several layers reads other pages."""

    def __init__(self, model, requests, request_rows, tokens, width):
        self.request_rows, self.tokens = request_rows, tokens
        rows, pages = requests * request_rows, tokens // model.page_size
        layers = max(
            1, min(MAX_LAYERS, POOL_TOKENS // (requests * tokens), 2**28 // (rows * tokens))
        )
        self.q = normal(rows, model.heads, model.query_type)
        self.seq_lens = torch.full((requests,), tokens, device="cuda")
        self.row_lengths = (tokens - torch.arange(request_rows).flip(0)).repeat(requests).cuda()
        self.row_requests = torch.arange(rows, device="cuda") // request_rows
        self.tables = ints(0).repeat(layers, requests, width // model.page_size)
        chosen = torch.randperm(POOL_TOKENS // model.page_size, device="cuda")
        self.tables[..., :pages] = chosen[: layers * requests * pages].view(layers, requests, pages)


def slots_of(table, page_keys):
    return (table[..., None] * page_keys + torch.arange(page_keys, device="cuda")).flatten(-2).int()


class MiniMax:
    page_size, heads, k, query_type = 128, 1, 16, torch.bfloat16

    def __init__(self, dtype):
        self.keys = normal(POOL_TOKENS, 1, dtype)

    def ours(self, batch, table, cu_rows):
        requests = torch.arange(len(table), device="cuda")
        inputs = (batch.q, self.keys, slots_of(table, 128), cu_rows, batch.seq_lens, self.k)
        return partial(select_blocks, *inputs, page_size=128, table_rows=requests, token_table=True)

    def stock_prefill(self, batch, table):
        rows, tokens = len(batch.q), batch.tokens
        select = partial(
            flash_prefill_with_topk_index,
            *(batch.q, self.keys, None, None, slots_of(table, 128), ints(0).long(), ints(0, rows)),
            *(batch.seq_lens.int(), ints(tokens - rows), rows, tokens, 1, 128, self.k, 0, 1),
            disable_index_value=True,
            cu_seqblocks_q=ints(0, rows),
            max_seqblock_q=rows,
            all_seqblock_q=rows,
            page_size=128,
        )
        return lambda: select()[1][0]

    def stock_decode(self, batch, table):
        select = partial(
            flash_decode_with_topk_idx,
            *(batch.q, None, self.keys, None, slots_of(table, 128), batch.row_lengths, CONTEXT),
            *(batch.row_requests, 128, self.k, 0, 1),
            disable_index_value=True,
            page_size=128,
        )
        return lambda: select()[1][0]


class Qwen:
    """Stock's times leave out gathering a prefill's keys, and expanding blocks to tokens."""

    page_size, heads, k = 64, 4, 512
    indexer = SimpleNamespace(block_topk=512, token_topk=2048, compress_ratio=4, index_n_heads=4)

    def __init__(self, dtype):
        if not HAS_TILELANG:
            raise RuntimeError("stock's scorer for Qwen needs TileLang")
        self.keys, self.query_type = normal(POOL_TOKENS // 4, 1, dtype), dtype

    def ours(self, batch, table, cu_rows):
        inputs = (batch.q, self.keys, table, cu_rows, batch.seq_lens, self.k)
        return partial(select_pooled_blocks, *inputs, page_size=64)

    def stock_prefill(self, batch, table):
        packed = self.keys.view(torch.uint8)[slots_of(table[0], 16)].view(self.keys.dtype)
        ends = batch.row_lengths.int() // 4
        inputs = (batch.q, packed, torch.zeros_like(ends), ends, None, None, len(packed))
        return partial(
            QSAIndexer.select_prefill_tokens, self.indexer, *inputs, defer_expansion=True
        )

    def stock_decode(self, batch, table):
        padded = torch.nn.functional.pad(batch.q.view(torch.uint8), (0, 0, 0, 4))
        return partial(
            QSAIndexer.select_decode_tokens,
            *(self.indexer, padded.view(batch.q.dtype), self.keys.view(-1, 16, 1, 128)),
            *(table[batch.row_requests], batch.row_lengths.int() // 4, CONTEXT // 4, None, None),
            defer_expansion=True,
            rows_per_request=batch.request_rows,
        )


def shared_blocks(ours, stock):
    """Return the share of our blocks that stock selects too, in the last rows."""
    ours, stock = ours[0, -64:, : stock.shape[1]], stock[-64:]
    return round(float((ours[:, :, None] == stock[:, None]).any(2).float().mean()), 4)


def compare(model, batch, cu_rows, stock_call):
    ours = [model.ours(batch, table, cu_rows) for table in batch.tables]
    stock = [stock_call(batch, table) for table in batch.tables]
    return {
        "requests": len(batch.seq_lens),
        "request_rows": batch.request_rows,
        "tokens": batch.tokens,
        "plugin_us": cold_us(ours),
        "stock_us": cold_us(stock),
        "shared_blocks": shared_blocks(ours[0](), stock[0]()),
    }


def prefill(model):
    return [
        compare(model, Batch(model, 1, rows, tokens, tokens), ints(0, rows), model.stock_prefill)
        for rows, tokens in PREFILL
    ]


def decode(model):
    return [
        compare(model, Batch(model, requests, rows, tokens, CONTEXT), None, model.stock_decode)
        for rows in (1, DRAFT_ROWS)
        for requests, tokens in DECODE
    ]


MODELS = {
    "MiniMax-M3": partial(MiniMax, torch.bfloat16),
    "MiniMax-M3, FP8 keys": partial(MiniMax, torch.float8_e4m3fn),
    "Qwen, FP8 keys": partial(Qwen, torch.float8_e4m3fn),
}


def run():
    results = {}
    for name, build in MODELS.items():
        model = build()
        results[name] = {"prefill": prefill(model), "decode": decode(model)}
    return results
