"""Deterministic inference's attention beside stock's default, from 16 heads a rank to 64."""

from functools import partial

from benchmarks import stock_attention
from benchmarks.attention import SCALE, Chunk, caches, decode, invariant_forms
from benchmarks.timing import cold_us

DECODE = [(heads, rows) for heads in (16, 32, 64) for rows in (1, 4, 16, 32, 64, 256)]
NEW, TOTAL = 8192, 32768


def prefill(kind, chunk):
    """Each side gets the selection in the order that its own top-k gives."""
    inputs = (chunk.q_nope, chunk.q_rope, chunk.caches[kind])
    default = stock_attention.default("prefill", kind, chunk.q_rope)
    stock = stock_attention.rivals("prefill", *inputs, chunk.lengths, SCALE)[default]
    times = {default: cold_us([partial(stock, chunk.picks)], 5)}
    for name, ours in invariant_forms(*inputs).items():
        times[name] = cold_us([partial(ours, chunk.ascending)], 5)
    shape = {"kv": kind, "heads": len(chunk.up), "new": NEW, "total": TOTAL}
    return shape | {"default": default, "us": times}


def run():
    pools, chunks = caches(2**21), (Chunk(heads, NEW, TOTAL) for heads in (16, 64))
    return {
        "decode": [decode(kind, pools[kind], *shape) for kind in pools for shape in DECODE],
        "prefill": [prefill(kind, chunk) for chunk in chunks for kind in pools],
    }
