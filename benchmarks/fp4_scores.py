"""V4.1's index scores beside stock's, with tables as wide as a graph's for a context of 1M."""

from functools import partial

import deep_gemm
import torch
from sglang.kernels.ops.attention.dsv4.fp4_indexer import fp4_index_logits_paged
from sglang.kernels.ops.quantization.fp4_fake_quant import fake_quant_fp4

from benchmarks.accuracy import relative_error
from benchmarks.timing import cold_us
from nsa_plugin import fp4_index_scores
from nsa_plugin.reference.fp4_scores import read_fp4_keys

HEADS, PAGE_SIZE, CONTEXT, DRAFT_ROWS, CANDIDATES, MAX_LAYERS = 32, 64, 2**20, 6, 2048, 8
DECODE = [(1, 2**13), (1, 2**17), (1, 2**20), (8, 2**17), (32, 2**11), (32, 2**17)]
DECODE += [(128, 2**17), (128, 2**20)]
AMONG_CANDIDATES = [(1, 2**17), (32, 2**11), (32, 2**17), (128, 2**17)]
PREFILL = [(64, 2**17), (512, 2**17), (8192, 2**13), (8192, 2**17), (512, 2**20)]


def index_cache(pages):
    """Return random keys, with the scales that normalised ones get."""
    cache = torch.empty(pages, 68 * PAGE_SIZE, dtype=torch.uint8, device="cuda").random_()
    cache[:, 64 * PAGE_SIZE :].random_(126, 128)
    return cache


class Batch:
    """Requests whose last row sees `keys` keys. Each of several layers reads other pages."""

    def __init__(self, cache, requests, request_rows, keys, width=CONTEXT):
        rows, pages = requests * request_rows, keys // PAGE_SIZE
        layers = max(1, min(MAX_LAYERS, 2**26 // (rows * keys)))
        self.cache, self.request_rows = cache, request_rows
        self.q = fake_quant_fp4(torch.randn(rows, HEADS, 128, device="cuda").bfloat16())
        self.weights = torch.randn(rows, HEADS, device="cuda").bfloat16()
        self.lengths = torch.arange(keys - request_rows, keys).add(1).repeat(requests).int().cuda()
        self.tables = self.lengths.new_zeros(layers, requests, width // PAGE_SIZE)
        chosen = torch.randperm(len(cache), device="cuda")[: layers * requests * pages]
        self.tables[..., :pages] = chosen.view(layers, requests, pages)

    def candidates(self):
        """Return random blocks for each row, in no order, and then -1 if it has too few."""
        draws = torch.rand(len(self.q), int(self.lengths.max()) // 8, device="cuda")
        blocks = draws.topk(min(CANDIDATES, draws.shape[1])).indices.int()
        return torch.nn.functional.pad(blocks, (0, CANDIDATES - blocks.shape[1]), value=-1)

    def slots(self, table):
        offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device="cuda")
        return (table[..., None] * PAGE_SIZE + offsets).flatten(-2)

    def ours(self, blocks=None):
        score = partial(fp4_index_scores, self.q, self.weights, self.cache, PAGE_SIZE)
        return [partial(score, table, self.lengths, blocks=blocks) for table in self.tables]

    def stock(self, grouped, blocks=None):
        """Stock takes a table of slots, and candidates as a mask."""
        requests, mask = torch.arange(len(self.q), device="cuda") // self.request_rows, None
        if blocks is not None:
            mask = torch.zeros(len(blocks), CONTEXT // 8, 8, dtype=torch.bool, device="cuda")
            mask[torch.arange(len(blocks), device="cuda")[:, None], blocks.clamp(min=0)] = True
            mask = mask.flatten(1)
        score = partial(fp4_index_logits_paged, self.q, self.weights, requests)
        rest = (self.lengths, self.cache, PAGE_SIZE, CONTEXT, 1, mask)
        together = self.request_rows if grouped else 1
        return [
            partial(score, self.slots(t), *rest, rows_per_request=together) for t in self.tables
        ]

    def deep_gemm(self):
        """DeepGEMM's FP8 scorer needs the keys gathered and widened first. That is not timed."""
        score = partial(deep_gemm.fp8_mqa_logits, self.q.to(torch.float8_e4m3fn))
        rest, calls = (self.weights.float(), torch.zeros_like(self.lengths), self.lengths), []
        for table in self.tables:
            keys = read_fp4_keys(self.cache, PAGE_SIZE, self.slots(table)[0]).float()
            widened = (keys.to(torch.float8_e4m3fn), torch.ones_like(keys[:, 0]).contiguous())
            calls.append(partial(score, widened, *rest, clean_logits=False))
        return calls


def difference(ours, rival):
    return round(relative_error(rival, ours), 6)


def decode(cache, requests, request_rows, keys, among_candidates):
    batch = Batch(cache, requests, request_rows, keys)
    blocks = batch.candidates() if among_candidates else None
    rivals = {"plugin_us": batch.ours(blocks), "stock_us": batch.stock(False, blocks)}
    if request_rows > 1:
        rivals["grouped_us"] = batch.stock(True, blocks)
    ours, stock = (rivals[name][0]()[-1] for name in ("plugin_us", "stock_us"))
    if among_candidates:
        listed = blocks[-1] >= 0
        ours, stock = ours.view(-1, 8)[listed], stock.view(-1, 8)[blocks[-1, listed]]
    return {
        "requests": requests,
        "request_rows": request_rows,
        "keys": keys,
        **{name: cold_us(calls) for name, calls in rivals.items()},
        "difference": difference(ours[:keys], stock[:keys]),
    }


def prefill(cache, rows, keys):
    batch = Batch(cache, 1, rows, keys, width=keys)
    ours, rival = batch.ours(), batch.deep_gemm()
    return {
        "rows": rows,
        "keys": keys,
        "pairs": int(batch.lengths.sum()),
        "plugin_us": cold_us(ours),
        "deep_gemm_us": cold_us(rival),
        "candidates_us": cold_us(batch.ours(batch.candidates())),
        "difference": difference(ours[0]()[-1], rival[0]()[-1, :keys]),
    }


def run():
    cache = index_cache(max(requests * keys for requests, keys in DECODE) // PAGE_SIZE)

    def steps(loads, among_candidates):
        return [
            decode(cache, requests, request_rows, keys, among_candidates)
            for request_rows in (1, DRAFT_ROWS)
            for requests, keys in loads
        ]

    return {
        "decode": steps(DECODE, False),
        "candidates": steps(AMONG_CANDIDATES, True),
        "prefill": [prefill(cache, *chunk) for chunk in PREFILL],
    }
