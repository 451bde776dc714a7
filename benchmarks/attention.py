"""Sparse attention beside stock's kernels: time, and error against float64.

Selections are uniformly random, and in no order unless they are ascending, as our top-k gives them.
"""

from functools import partial

import torch
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

from benchmarks import stock_attention
from benchmarks.accuracy import relative_error
from benchmarks.timing import cold_us
from nsa_plugin import masked_attention, sparse_mla_attention, store_fp8_kv
from nsa_plugin.kernels.attention import layout
from nsa_plugin.reference import attention as reference
from nsa_plugin.serving.dsa.attention.gathered import INVARIANT_SPLITS
from nsa_plugin.serving.dsa.attention.parts import attend_in_parts
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.stock.flashmla import UnsplitAttention

TOP_K, SCALE = 2048, 0.135
DECODE = [(16, n) for n in (1, 4, 6, 16, 32, 48, 64, 80, 128, 160, 256, 512)]
DECODE += [(8, n) for n in (1, 6, 48, 192)]
DECODE += [(16, 4, 300), (16, 128, 300)]
PREFILL = [(16, 8192, total) for total in (8192, 16384, 32768, 131072)]
PREFILL += [(8, 8192, 8192), (8, 8192, 131072)]
HEAD_WIDTHS = {16: (128, 128), 8: (192, 256)}
"""A key's channels without RoPE, and a value's, on a rank of V3.2 and of GLM."""
FLASH_DECODE = (1, 6, 48, 192)
FLASH_PREFILL = (8192, 16384, 32768, 131072)
"""A rank of GLM-5.3-Flash, with 8 heads and no RoPE: rows in decode, and tokens in prefill."""
FLASH_COLUMNS, FLASH_WIDTHS = TOP_K + 3, (256, 256)


def normal(*shape, deviation=1.0):
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, deviation)


def caches(slots):
    bf16 = normal(slots, 576)
    fp8 = torch.empty(slots, 656, device="cuda", dtype=torch.float8_e4m3fn)
    store_fp8_kv(bf16[:, :512], bf16[:, 512:], fp8, torch.arange(slots, device="cuda"))
    return {"bf16": bf16, "fp8": fp8}


def error(actual, expected):
    return round(relative_error(actual.reshape(expected.shape), expected), 5)


def invariant_forms(q_nope, q_rope, cache):
    """Return the deterministic kernels for few heads and for many. They take the slots."""
    inputs = (q_nope, q_rope, cache)
    forms = {
        "invariant": partial(sparse_mla_attention, *inputs, scale=SCALE, splits=INVARIANT_SPLITS)
    }
    if q_nope.shape[1] > 16:
        flashmla = UnsplitAttention(cache.dtype != torch.bfloat16, Gpu.of(cache.device).sms)
        forms["parts"] = partial(attend_in_parts, flashmla, *inputs, scale=SCALE)
    return forms


def decode(kind, cache, heads, rows, selected=TOP_K):
    q_nope = normal(heads, rows, 512, deviation=0.5).transpose(0, 1)
    q_rope = normal(rows, heads, 192, deviation=0.5)[..., 128:]
    q_rope = q_rope if layout.has_rotary(cache) else q_rope[..., :0]
    columns = max(selected, TOP_K)
    picks = torch.randint(len(cache), (20, rows, columns), device="cuda", dtype=torch.int32)
    picks[..., selected:] = -1
    lengths = torch.full((rows,), selected, device="cuda", dtype=torch.int32)
    kernels = stock_attention.rivals("decode", q_nope, q_rope, cache, lengths, SCALE)
    kernels["plugin"] = partial(sparse_mla_attention, q_nope, q_rope, cache, scale=SCALE)
    kernels |= invariant_forms(q_nope, q_rope, cache)
    expected = reference.sparse_mla_attention(q_nope[:4], q_rope[:4], cache, picks[0, :4], SCALE)
    return {
        "kv": kind,
        "heads": heads,
        "rows": rows,
        "selected": selected,
        "default": stock_attention.default("decode", kind, q_rope),
        "us": {name: cold_us([partial(run, p) for p in picks]) for name, run in kernels.items()},
        "error": {name: error(run(picks[0])[:4], expected) for name, run in kernels.items()},
    }


class Chunk:
    """The last `new` of a request's `total` tokens, in both forms of attention."""

    def __init__(self, heads, new, total, rope=64):
        widths = HEAD_WIDTHS.get(heads, HEAD_WIDTHS[16]) if rope else FLASH_WIDTHS
        (self.plain, self.value), columns = widths, TOP_K if rope else FLASH_COLUMNS
        self.caches, self.total = caches(total) if rope else {"bf16": normal(total, 512)}, total
        self.up = normal(heads, self.plain + self.value, 512, deviation=512**-0.5)
        self.q = normal(new, heads, self.plain + rope)
        self.q_rope, self.q_nope = self.q[..., self.plain :], self.absorb()
        seen = torch.arange(total - new, total, device="cuda", dtype=torch.int32) + 1
        future = torch.arange(total, device="cuda") >= seen[:, None]
        noise, picks = torch.rand(new, total, device="cuda").masked_fill_(future, -1).topk(columns)
        self.picks, self.lengths = picks.masked_fill(noise < 0, -1).int(), seen.clamp(max=columns)
        self.ascending = self.picks.masked_fill(noise < 0, total).sort().values
        self.ascending[self.ascending == total] = -1
        self.bounds = [seen.new_tensor([0, count]) for count in (new, total)]
        self.sampled = list(range(new - 1, 0, -(new // 8)))

    def absorb(self):
        return (self.q[..., : self.plain].transpose(0, 1) @ self.up[:, : self.plain]).transpose(
            0, 1
        )

    def expand(self):
        """As the model does for the multi-head form."""
        latent, rope = self.caches["bf16"].tensor_split([512], 1)
        both = (latent @ self.up.flatten(0, 1).T).view(self.total, len(self.up), -1)
        plain, v = both.split([self.plain, self.value], 2)
        if not rope.numel():
            return plain, v
        k = plain.new_empty(self.total, *self.q.shape[1:])
        if self.plain == 128:
            forward_mha.concat_and_cast_mha_k_triton(k, plain, rope[:, None])
        else:
            k[..., : self.plain], k[..., self.plain :] = plain, rope[:, None]
        return k, v

    def masked(self):
        return masked_attention(self.q, *self.expand(), self.picks, *self.bounds, SCALE)

    def masked_error(self):
        inputs = (self.q, *self.expand(), self.picks, *self.bounds, SCALE)
        expected = reference.masked_attention(*inputs, rows=self.sampled)
        return error(self.masked()[self.sampled], expected)

    def measure(self, kind):
        queries, cache, rows = (self.q_nope, self.q_rope), self.caches[kind], self.sampled
        kernels = stock_attention.rivals("prefill", *queries, cache, self.lengths, SCALE)
        kernels["gathered"] = partial(sparse_mla_attention, *queries, cache, scale=SCALE)
        sampled = (self.q_nope[rows], self.q_rope[rows], cache, self.picks[rows])
        expected = reference.sparse_mla_attention(*sampled, SCALE)
        times = {
            name: cold_us([partial(run, self.picks)], 5, name not in stock_attention.READS_BACK)
            for name, run in kernels.items()
        }
        errors = {name: error(run(self.picks)[rows], expected) for name, run in kernels.items()}
        times["gathered_ascending"] = cold_us([partial(kernels["gathered"], self.ascending)], 5)
        return {
            "kv": kind,
            "heads": len(self.up),
            "new": len(self.q),
            "total": self.total,
            "default": stock_attention.default("prefill", kind, self.q_rope),
            "us": times | {"masked": cold_us([self.masked], 5)},
            "error": errors | {"masked": self.masked_error()},
        }


def glm_flash():
    cache = normal(2**21, 512)
    return {
        "decode": [decode("bf16", cache, 8, rows, FLASH_COLUMNS) for rows in FLASH_DECODE],
        "prefill": [Chunk(8, 8192, total, rope=0).measure("bf16") for total in FLASH_PREFILL],
    }


def run():
    flash = {"glm_flash": glm_flash()} if stock_attention.SERVES_GLM_FLASH else {}
    pools = caches(2**21)
    return flash | {
        "decode": [decode(kind, pools[kind], *shape) for kind in pools for shape in DECODE],
        "prefill": [
            c.measure(kind) for c in (Chunk(*shape) for shape in PREFILL) for kind in pools
        ],
    }
