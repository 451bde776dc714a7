"""The indexer in a verify step, beside stock's: V3.2's projections, and the scores."""

import copy
from functools import partial
from types import SimpleNamespace

import deep_gemm
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.runtime_context import get_parallel

from benchmarks.timing import cold_us
from nsa_plugin.bench.weights import fill_weights
from nsa_plugin.check.standin import model_runner
from nsa_plugin.serving.dsa.indexer.fused_indexer import FusedIndexer
from nsa_plugin.serving.verifier.checks import Checks

HIDDEN, RANK, CONTEXT, LAYERS, DRAFT_TOKENS = 7168, 1536, 163_840, 8, 4
PROJECTED_ROWS = (4, 32, 128)
SCORED = [(1, 8192), (1, 131072), (8, 1024), (8, 16384), (8, 131072), (32, 8192), (32, 32768)]


def stock_layers():
    """Indexers with FP8 weights of their own, which stop before the scores."""
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    named = {"quant_config": fp8, "alt_stream": torch.cuda.Stream()}
    sizes = (HIDDEN, 64, 128, 64, 2048, RANK, CONTEXT, 10_000)
    with torch.device("cuda"):
        layers = [stock.Indexer(*sizes, layer, "ue8m0", **named) for layer in range(LAYERS)]
    fill_weights(torch.nn.ModuleList(layers))
    for layer in layers:
        for projection in (layer.wq_b, layer.wk):
            projection.quant_method.process_weights_after_loading(projection)
        layer._get_topk_paged = lambda *_: None
    return layers


def fused(layer):
    layer = copy.copy(layer)
    layer.__class__ = FusedIndexer
    layer.setup(Checks())
    return layer


def projections(layers, rows):
    x, q_lora = (torch.randn(rows, width, device="cuda").bfloat16() for width in (HIDDEN, RANK))
    slots = torch.arange(rows, device="cuda")
    batch = SimpleNamespace(
        forward_mode=ForwardMode.TARGET_VERIFY,
        out_cache_loc=slots,
        seq_lens=slots,
        attn_cp_metadata=None,
    )

    def time(indexers):
        return cold_us([partial(i.forward_cuda, x, q_lora, slots, batch, 0) for i in indexers])

    return {"rows": rows, "stock_us": time(layers), "plugin_us": time(map(fused, layers))}


def all_projections():
    cache = torch.zeros(max(PROJECTED_ROWS) // 64, 8448, dtype=torch.uint8, device="cuda")
    pool = SimpleNamespace(
        page_size=64, index_page_size=64, get_index_k_with_scale_buffer=lambda layer_id: cache
    )
    backend = SimpleNamespace(token_to_kv_pool=pool, get_indexer_metadata=lambda *_: object())
    with (
        model_runner(cache.int(), device="cuda"),
        get_parallel().override(tp_size=1, tp_rank=0),
        forward_context(ForwardContext(backend)),
        model_capture_mode(),
        torch.no_grad(),
    ):
        layers = stock_layers()
        return [projections(layers, rows) for rows in PROJECTED_ROWS]


def index_keys(pages=40_000):
    keys = torch.randn(pages, 8448, device="cuda", dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    keys[:, 8192:] = (torch.rand(pages, 64, device="cuda") + 0.5).view(keys.dtype)
    return keys.view(torch.uint8).view(pages, 64, 1, 132)


def scores(keys, heads, requests, length):
    """DeepGEMM's kernel, given a request's rows singly as stock does, and in pairs."""
    rows = requests * DRAFT_TOKENS
    queries = torch.randn(rows, heads, 128, device="cuda").to(torch.float8_e4m3fn)
    weights = torch.randn(rows, heads, device="cuda")
    tables = torch.randint(len(keys), (LAYERS, requests, CONTEXT // 64), device="cuda")
    tables = tables.int().repeat_interleave(DRAFT_TOKENS, 1)
    row, results = {"heads": heads, "requests": requests, "length": length}, []
    for name, together in (("stock_us", 1), ("plugin_us", 2)):
        lengths = tables.new_full((rows // together, together), length)
        schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
        inputs = (queries.unflatten(0, lengths.shape), keys, weights, lengths)
        score = partial(deep_gemm.fp8_paged_mqa_logits, *inputs, clean_logits=False)
        calls = [partial(score, table[::together], schedule, CONTEXT) for table in tables]
        row[name] = cold_us(calls)
        results.append(calls[0]()[:, :length])
    return row | {"same_bits": torch.equal(*results)}


def run():
    keys = index_keys()
    return {
        "front": all_projections(),
        "scores": [scores(keys, heads, *load) for heads in (64, 32) for load in SCORED],
    }
