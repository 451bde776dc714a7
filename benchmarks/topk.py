"""Exact top-k beside stock's, on normal scores that are in the L2 cache where they fit."""

from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention import dsv4
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

from benchmarks.timing import gpu_us
from nsa_plugin import select_topk

TOP_K, CONTEXT, ROWS_PER_REQUEST = 2048, 163_840, 4
DECODE = [(1, 8192), (1, 32768), (1, 131072), (8, 16384), (8, 131072), (32, 8192), (32, 32768)]
PREFILL = [(8192, 8192), (8192, 32768), (2048, 131072)]
V4 = [(rows, keys, 2**18) for rows in (4, 32, 128) for keys in (2048, 32768)]
V4 += [
    (rows, keys, keys) for rows, keys in ((2048, 2048), (2048, 8192), (2048, 32768), (528, 2**17))
]
STOCK = DSATopKBackend.SGL_KERNEL


def integers(values):
    return torch.as_tensor(values, device="cuda").int()


def decode(requests, length):
    rows = requests * ROWS_PER_REQUEST
    scores, lengths = torch.randn(rows, CONTEXT, device="cuda"), integers([length] * rows)
    table = integers(torch.randperm(rows * CONTEXT // 64).view(rows, -1))
    backend = SimpleNamespace(dsa_topk_backend=STOCK)
    plan = DeepseekSparseAttnBackend._build_topk_v2_plan(backend, lengths)
    metadata = SimpleNamespace(real_page_table=table, page_size=64, topk_v2_plan=plan)
    paged = TopkTransformMethod.PAGED
    return {
        "requests": requests,
        "length": length,
        "stock_us": gpu_us(lambda: STOCK.topk_transform(scores, lengths, TOP_K, paged, metadata)),
        "plugin_us": gpu_us(lambda: select_topk(scores, lengths, TOP_K, page_table=table)),
    }


def prefill(new, total):
    scores, zeros = torch.randn(new, total, device="cuda"), integers([0] * new)
    lengths, table = integers(range(total - new + 1, total + 1)), integers([range(total // 64)])
    metadata = SimpleNamespace(real_page_table=table, page_table_1=integers([range(total)]))
    metadata.topk_v2_plan, bounds = None, integers([0, new])
    vars(metadata).update(page_size=64, token_to_batch_idx=zeros, prefill_cp_sharded=False)
    named = {"starts": zeros, "page_table": table, "table_rows": zeros, "usual_length": total}

    def stock():
        paged = TopkTransformMethod.PAGED
        STOCK.topk_transform(scores, lengths, TOP_K, paged, metadata, bounds, row_starts=zeros)

    return {
        "new": new,
        "total": total,
        "stock_us": gpu_us(stock, calls=2, repeats=5),
        "plugin_us": gpu_us(lambda: select_topk(scores, lengths, TOP_K, **named), 2, 5),
    }


def v4(rows, keys, width):
    """V4 selects 512 keys of ratio 4. In a decode graph, the scores have the limit's `width`."""
    scores, lengths = torch.randn(rows, width, device="cuda"), integers([keys] * rows)
    table = integers([range(width // 64)]).repeat(rows, 1)
    out, plan = lengths.new_empty(rows, 512), dsv4.plan_topk_v2(lengths)
    stock = getattr(dsv4, "topk_transform_paged_v2", None) or dsv4.topk_transform_512_v2
    named = {"page_table": table, "usual_length": keys if keys == width else None, "out": out}
    return {
        "rows": rows,
        "keys": keys,
        "stock_us": gpu_us(lambda: stock(scores, lengths, table, out, 64, plan), 4, 5),
        "plugin_us": gpu_us(lambda: select_topk(scores, lengths, 512, **named), 4, 5),
    }


def run():
    return {
        "v4": [v4(*shape) for shape in V4],
        "decode": [decode(*load) for load in DECODE],
        "prefill": [prefill(*chunk) for chunk in PREFILL],
    }
