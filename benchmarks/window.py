"""DeepSeek-V4's attention beside stock's FlashMLA call: time, and error against float64.

Stock pads the heads to 64. Its schedule is made before the clock starts, since layers share it.
In prefill, its dequantising and its joining of the tables are left out too.
Selections are uniformly random, and real ones overlap more.
This needs SGLang 0.5.23 or newer.
"""

import functools
from functools import partial

import torch
from sglang.kernels.ops.attention import flash_mla_interface as flash_mla

from benchmarks.accuracy import relative_error
from benchmarks.timing import cold_us
from nsa_plugin import CacheRows, window_prefill_attention, window_sparse_attention
from nsa_plugin.kernels.attention.gathered import SPLITS, Plan
from nsa_plugin.kernels.attention.window import run_plan
from nsa_plugin.reference import window as reference

SCALE, WINDOW, PADDED_HEADS = 512**-0.5, 128, 64
WINDOW_PAGE, PAGE_SIZES = 256, {4: 64, 128: 2}
CACHE_SLOTS, CALLS = 2**19, 12
"""Each of the timed calls selects anew among so many tokens, so that reads miss the L2 cache."""
LAYERS = {
    "window alone": (0, 0, 0),
    "ratio 128, 8K": (128, 64, 8256),
    "ratio 128, 128K": (128, 1024, 8256),
    "ratio 4, k 512": (4, 512, 512),
    "ratio 4, k 1024": (4, 1024, 1024),
}
"""Each has a ratio, a row's compressed entries, and the width of their table in a CUDA graph."""
DECODE_ROWS = (1, 4, 16, 32, 64, 128, 256)
CHUNK, CONTEXTS = 8192, (8192, 32768, 131072)
"""Prefill is of a request's last CHUNK tokens."""
PREFILL_LAYERS = ((128, None), (4, 512), (4, 1024))
"""Each has a ratio and a k."""


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@functools.cache
def filled_cache(page_size):
    shape = (CACHE_SLOTS // page_size, -(-page_size * 584 // 576) * 576)
    cache = torch.zeros(shape, device="cuda", dtype=torch.uint8)
    slots = torch.arange(CACHE_SLOTS, device="cuda")
    reference.write_tokens(cache, page_size, slots, normal(CACHE_SLOTS, 512))
    return cache


def decode_selection(rows, layer):
    """Return (window, compressed), for rows that are each another request's."""
    ratio, count, width = LAYERS[layer]
    integers = partial(torch.randint, device="cuda", dtype=torch.int32)
    recent = integers(WINDOW, CACHE_SLOTS, (rows, 1)) - torch.arange(WINDOW, device="cuda").int()
    lengths = partial(recent.new_full, (rows,))
    window = CacheRows(filled_cache(WINDOW_PAGE), WINDOW_PAGE, recent, lengths(WINDOW))
    if not ratio:
        return window, None
    slots, page_size = integers(CACHE_SLOTS, (rows, width)), PAGE_SIZES[ratio]
    slots[:, count:] = -1
    return window, CacheRows(filled_cache(page_size), page_size, slots, lengths(count))


def stock_decode(q, sinks, schedule, window, compressed):
    def paged(rows):
        return rows.cache[:, : rows.page_size * 584].view(-1, rows.page_size, 1, 584)

    extra = compressed and {
        "extra_k_cache": paged(compressed),
        "extra_indices_in_kvcache": compressed.slots[:, None],
        "extra_topk_length": compressed.lengths,
    }
    return flash_mla.flash_mla_with_kvcache(
        q=q[:, None],
        k_cache=paged(window),
        head_dim_v=512,
        block_table=None,
        cache_seqlens=None,
        tile_scheduler_metadata=schedule,
        softmax_scale=SCALE,
        is_fp8_kvcache=True,
        indices=window.slots[:, None],
        topk_length=window.lengths,
        attn_sink=sinks,
        **(extra or {}),
    )[0][:, 0]


def errors(results, q, sources, sinks, rows):
    """Return each result's error on these rows, relative to the norm of the float64 result."""
    own = [s and s._replace(slots=s.slots[rows], lengths=s.lengths[rows]) for s in sources]
    expected = reference.window_sparse_attention(q[rows], *own, sinks, SCALE)
    return {
        name: round(relative_error(result[rows, : len(sinks)], expected), 5)
        for name, result in results.items()
    }


def split_times(heads):
    """Return the microseconds of one layer at each ratio, by the rows and then by the splits."""
    times = {}
    for rows in (1, 4, 7, 8, 15, 16, 24, 32, 40, 48, 66, 80, 100, 132, 198, 264):
        q, sinks = normal(rows, heads, 512), normal(heads).float()
        layers = ("ratio 128, 8K", "ratio 4, k 512") * (CALLS // 2)
        calls = [(q, *decode_selection(rows, x), sinks, SCALE, torch.empty_like(q)) for x in layers]
        times[rows] = {
            n: 2 * cold_us([partial(run_plan, Plan(heads, n), *call) for call in calls])
            for n in SPLITS
        }
    return times


def decode(layer, heads, rows):
    padded, padded_sinks = normal(rows, PADDED_HEADS, 512), normal(PADDED_HEADS).float()
    q, sinks = padded[:, :heads], padded_sinks[:heads]
    selections = [decode_selection(rows, layer) for _ in range(CALLS)]
    kernels = {
        "stock": partial(stock_decode, padded, padded_sinks, flash_mla.get_mla_metadata()[0]),
        "plugin": partial(window_sparse_attention, q, sinks=sinks, scale=SCALE),
    }
    results = {name: run(*selections[0]) for name, run in kernels.items()}
    return {
        "layer": layer,
        "heads": heads,
        "rows": rows,
        "us": {n: cold_us([partial(run, *s) for s in selections]) for n, run in kernels.items()},
        "error": errors(results, q, selections[0], sinks, slice(4)),
    }


class Chunk:
    """A request's last tokens, on pages that lie anywhere in the caches."""

    def __init__(self, ratio, k, context):
        self.shape = {"ratio": ratio, "k": k, "context": context}
        position = torch.arange(context - CHUNK, context, device="cuda")[:, None]
        recent = position - torch.arange(WINDOW, device="cuda")
        groups = torch.arange(context // ratio, device="cuda").expand(CHUNK, -1)
        future = groups >= (position + 1) // ratio
        if k:
            noise = torch.rand(groups.shape, device="cuda").masked_fill_(future, -1)
            groups = noise.topk(k, sorted=False).indices.sort().values
            future = groups >= (position + 1) // ratio
        groups = groups.masked_fill(future, -1)
        window, window_tokens = self._place(recent, context, WINDOW_PAGE)
        compressed, compressed_tokens = self._place(groups, context // ratio, PAGE_SIZES[ratio])
        self.sources = window, compressed
        self.workspace = torch.cat([compressed_tokens, window_tokens]).bfloat16()[:, None]
        joined = torch.cat([groups, (recent + context // ratio).masked_fill(recent < 0, -1)], 1)
        joined = joined.gather(1, (joined < 0).byte().argsort(dim=1, stable=True))
        self.joined = torch.nn.functional.pad(joined, (0, -joined.shape[1] % 128), value=-1).int()
        self.lengths = window.lengths + compressed.lengths

    @staticmethod
    def _place(positions, count, page_size):
        """Return the positions as `CacheRows`, and the values of all `count` tokens."""
        cache, every = filled_cache(page_size), torch.arange(count, device="cuda")
        pages = torch.randperm(len(cache), device="cuda")
        slots = pages[every // page_size] * page_size + every % page_size
        selected = slots[positions.clamp(min=0)].masked_fill(positions < 0, -1).int()
        rows = CacheRows(cache, page_size, selected, (positions >= 0).sum(1).int())
        return rows, reference.read_tokens(cache, page_size, slots)

    def stock(self, q, sinks):
        inputs = (q, self.workspace, self.joined[:, None], SCALE)
        return flash_mla.flash_mla_sparse_fwd(*inputs, 512, sinks, self.lengths)[0]

    def measure(self, heads):
        padded, padded_sinks = normal(CHUNK, PADDED_HEADS, 512), normal(PADDED_HEADS).float()
        q, sinks = padded[:, :heads], padded_sinks[:heads]
        kernels = {
            "stock": partial(self.stock, padded, padded_sinks),
            "bands": partial(window_prefill_attention, q, *self.sources, sinks, SCALE),
            "gathered": partial(window_sparse_attention, q, *self.sources, sinks, SCALE),
        }
        results = {name: run() for name, run in kernels.items()}
        return self.shape | {
            "heads": heads,
            "us": {name: cold_us([run], 5) for name, run in kernels.items()},
            "error": errors(results, q, self.sources, sinks, slice(0, CHUNK, 333)),
        }


def run():
    shapes = [(layer, heads, n) for layer in LAYERS for heads in (16, 8) for n in DECODE_ROWS]
    chunks = (Chunk(*layer, context) for layer in PREFILL_LAYERS for context in CONTEXTS)
    return {
        "decode": [decode(*shape) for shape in shapes],
        "prefill": [chunk.measure(heads) for chunk in chunks for heads in (16, 8)],
    }
