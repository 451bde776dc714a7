"""Our compressor beside stock's pooling plus norm-RoPE-store, on the same plans and caches."""

import statistics

import torch

from benchmarks.timing import gpu_us, share_of_copy
from nsa_plugin import plan_compress
from nsa_plugin.check.arena import Arena
from nsa_plugin.check.cases.compress import cache_shape, paged_plan, random_weights
from nsa_plugin.check.standin import stock_compress_into_cache
from nsa_plugin.kernels.compress import TOKEN_BYTES, compress_into_cache

MIXED = list(range(3009, 3073))
"""A quarter of these lengths close a 4-token group, and one a 128-token group."""
SHAPES = {
    "decode, batch 1": ([3072], 1),
    "decode, batch 64": ([3072] * 64, 1),
    "decode, batch 1, no group closes": ([3073], 1),
    "decode, batch 64, mixed positions": (MIXED, 1),
    "verify 4 tokens, batch 64, mixed positions": (MIXED, 4),
    "prefill, 8,192 tokens": ([8192], 8192),
    "prefill, 65,536 tokens": ([65_536], 65_536),
}
BETWEEN = {f"prefill, {tokens:,} tokens": ([tokens], tokens) for tokens in (16_384, 32_768)}
"""At ratio 128, these show where the server should hand over to stock."""


def prepare(ratio, head, shape):
    """Return a function that runs a kernel on this shape, and the fewest bytes it must move."""
    lengths, new = (SHAPES | BETWEEN)[shape]
    tokens, ring = len(lengths) * new, 16 if ratio == 4 else 256
    weights = random_weights(Arena("cuda"), ratio, head, max(lengths))
    width = 2 * weights[0].shape[1]
    kv_score = torch.randn(tokens, width, device="cuda")
    state = torch.randn(len(lengths) * ring, width, device="cuda")
    seq_lens, bases = torch.tensor([lengths, range(0, len(state), ring)], device="cuda")
    plan = plan_compress(seq_lens, new, bases, ratio, ring_size=ring)
    groups, writes = paged_plan(plan, decode=new == 1)
    closing = int((plan.compress[:, 2] >= 0).sum())
    if new > 4:  # as SGLang plans a prefill: no padding, and only the tokens a later step needs
        groups, writes = groups[:closing], writes[len(writes) - 4 * (ratio == 4) :]
    elif new > 1:  # as it plans a verify step: padded to a row for each token
        groups = torch.cat([groups, groups.new_full((tokens - len(groups), 16), 255)])
    *cache_size, page_size = cache_shape(ratio, head, tokens)
    cache = torch.zeros(cache_size, dtype=torch.uint8, device="cuda")
    arguments = (kv_score, state, groups, writes, *weights, torch.arange(tokens).cuda(), cache)
    mailbox = torch.zeros(len(groups) * head, dtype=torch.int32, device="cuda")
    options = {"ratio": ratio, "page_size": page_size, "disjoint": new <= 4, "mailbox": mailbox}
    moved = closing * (ratio * width * 4 + TOKEN_BYTES[head]) + 2 * kv_score.nbytes * (new <= 4)
    return lambda kernel: kernel(*arguments, **options), moved


def measure(ratio, head, shape):
    call, moved = prepare(ratio, head, shape)
    row = {"ratio": ratio, "head": head, "shape": shape}
    for name, kernel in (("stock", stock_compress_into_cache), ("plugin", compress_into_cache)):
        row[f"{name}_us"] = gpu_us(lambda kernel=kernel: call(kernel))
        row[f"{name}_share"] = share_of_copy(moved, row[f"{name}_us"])
    return row


def run():
    rows = [measure(*kind, shape) for kind in ((4, 512), (128, 512), (4, 128)) for shape in SHAPES]
    speedup = statistics.geometric_mean(row["stock_us"] / row["plugin_us"] for row in rows)
    between = [measure(128, 512, shape) for shape in BETWEEN]
    return {"shapes": rows, "between": between, "geometric_mean": round(speedup, 2)}
