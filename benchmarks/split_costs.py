"""The costs by which the server decides to split a prefill across ranks. They need SGLang."""

from functools import partial

import deep_gemm
import torch

from benchmarks import stock_attention, topk
from benchmarks.tune import CHUNK, CONTEXT, RANKS, SCALE, TOP_K, integers, nanoseconds, normal
from nsa_plugin.kernels.attention.exchange import pack_queries
from nsa_plugin.kernels.attention.layout import LATENT, ROPE
from nsa_plugin.kernels.attention.parts import FLASHMLA_HEADS

GROUP = 8
SHARE = CHUNK // GROUP
INDEX_HEADS = {"V3.2": 64, "GLM": 32}


def flashmla_row_ns(heads):
    """A rank gets its queries with heads before rows."""
    q, cache = normal(GROUP * heads, SHARE, LATENT + ROPE), normal(CONTEXT, 1, LATENT + ROPE)
    slots = torch.rand(SHARE, CONTEXT, device="cuda").topk(TOP_K).indices.sort().values.int()
    attend = stock_attention.backend(heads, fp8=False)._forward_flashmla_sparse
    call = partial(
        attend, q.transpose(0, 1), cache, LATENT, slots, SCALE, integers([TOP_K] * SHARE)
    )
    return nanoseconds(call, SHARE * len(q) / FLASHMLA_HEADS)


def copied_byte_ns(heads):
    q_nope, q_rope = normal(heads, CHUNK, LATENT).transpose(0, 1), normal(CHUNK, heads, ROPE)
    return nanoseconds(partial(pack_queries, q_nope, q_rope, GROUP), q_nope.nbytes + q_rope.nbytes)


def score_head_ns(heads):
    q, keys = (normal(*shape, 128).to(torch.float8_e4m3fn) for shape in ([SHARE, heads], [CONTEXT]))
    scales, weights = normal(CONTEXT).float(), normal(SHARE, heads).float()
    bounds = integers([0] * SHARE), integers([CONTEXT] * SHARE)
    call = partial(deep_gemm.fp8_mqa_logits, q, (keys, scales), weights, *bounds, False)
    return nanoseconds(call, SHARE * CONTEXT * heads)


def print_split_costs():
    for measure in (flashmla_row_ns, copied_byte_ns):
        print(measure.__name__.upper(), "=", {name: measure(r[0]) for name, r in RANKS.items()})
    print("SCORE_HEAD_NS =", {name: score_head_ns(n) for name, n in INDEX_HEADS.items()})
    print("# Top-k's nanoseconds for a score, which give TOPK_SCORE_NS and MAX_TOPK_ROW:")
    for length in (4096, 8192, 16384, 24576, 32768, 65536, 131072):
        times = topk.prefill(SHARE, length)
        each = {who: 1000 * times[f"{who}_us"] / (SHARE * length) for who in ("plugin", "stock")}
        print(f"# rows of {length:,}: ours {each['plugin']:.2e}, stock's {each['stock']:.2e}")
