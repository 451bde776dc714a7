"""DeepSeek-V4's attention on a rank's own heads, straight from its two FP8 caches.

Stock pads the heads to 64, and in prefill it first dequantises the whole prefix in every layer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    is_in_breakable_cuda_graph,
)

from nsa_plugin.kernels.attention import gathered, v4_prefill, window
from nsa_plugin.kernels.attention.cache_rows import CacheRows
from nsa_plugin.kernels.attention.v4_prefill import window_prefill_attention
from nsa_plugin.kernels.attention.window import window_sparse_attention
from nsa_plugin.serving.feature import FastFeature, Report
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.batches import MODES, place_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.stock.seam import calls, wraps
from nsa_plugin.serving.v4 import costs, route
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.route import FAST, ROUTE, launched
from nsa_plugin.serving.v4.stock import BACKEND, POOL
from nsa_plugin.verify.report import Place
from nsa_plugin.verify.window import compare_window

_ATTENTION = wraps(
    f"{BACKEND}._forward_attention|forward",
    "q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink, cos_sin_cache?, _",
    "Our kernels attend with a rank's own heads, in the draft's backends too.",
    mirrored=True,
)
_WORKSPACE = wraps(
    f"{BACKEND}._use_sparse_prefill",
    "forward_batch, num_qo_tokens",
    "Stock prepares no bf16 workspace for our prefill, and has V4.1's top-k write slots.",
    optional=True,
)
_SEAMS = (
    _ATTENTION,
    calls(f"{BACKEND}.store_cache", "layer_id, swa_k, forward_batch", "It stores new tokens."),
    *(
        calls(f"{POOL}.{name}", "layer_id", "It gives a layer's caches.")
        for name in ("get_swa_key_buffer_radix", "get_extra_key_buffer", "get_extra_key_page_size")
    ),
)
INVARIANT_SPLITS = 2
"""Deterministic inference needs one count for every batch. More would slow a prefill down."""


class _WindowAttention(FastFeature[V4Model]):
    def obstacle(self) -> str | None:
        if self.model.heads > costs.MAX_HEADS and not self.model.deterministic:
            return f"a rank has {self.model.heads} heads, and stock pads few"
        return None

    def install(self) -> None:
        changes.wrap(_ATTENTION, _attend)

    def warm_up(self) -> None:
        for heads in gathered.head_shares(self.model.heads):
            window.load(heads, self.model.device)

    def reports(self) -> list[Report]:
        reports = super().reports()
        if self.model.checks and has_rings(self.model.backend.token_to_kv_pool):
            reason = "a layer overwrites its requests' windows before a check could read them"
            reports.append(Report.left(f"checking {self.name}", reason))
        return reports


class WindowDecode(_WindowAttention):
    name, part, seams = "decode attention", "decode", _SEAMS


class WindowPrefill(_WindowAttention):
    name, part, seams = "prefill attention", "prefill", (*_SEAMS, _WORKSPACE, route.ROUTING)

    def obstacle(self) -> str | None:
        if getattr(self.model.backend, "is_dsv41", False) and not _WORKSPACE.exists():
            return "this SGLang's top-k for V4.1 may not write slots in prefill"
        return super().obstacle()

    def install(self) -> None:
        super().install()
        route.install()
        if _WORKSPACE.exists():
            changes.wrap(_WORKSPACE, _needs_workspace)

    def warm_up(self) -> None:
        super().warm_up()
        if not self.model.deterministic:
            v4_prefill.load(v4_prefill.head_share(self.model.heads), self.model.device)


def _needs_workspace(stock: Callable[..., bool], backend: Any, *args: Any, **kwargs: Any) -> bool:
    fast = FAST.of(backend.model_runner)
    return not (fast and fast.get(WindowPrefill)) and stock(backend, *args, **kwargs)


def _attend(
    stock: Callable[..., torch.Tensor],
    backend: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Any,
    forward_batch: ForwardBatch,
    compress_ratio: int,
    save_kv_cache: bool = True,
    attn_sink: Any = None,
    **others: object,
) -> torch.Tensor:
    """`others` are for kernels that also rotate their result, which Hopper's do not."""
    fast, is_decode = FAST.of(backend.model_runner), forward_batch.forward_mode in MODES
    is_ours = fast and fast.get(WindowDecode if is_decode else WindowPrefill)
    is_plain = not forward_batch.forward_mode.is_idle() and set(others.values()) <= {None}
    if not (fast and is_ours and is_plain):
        launched(backend, "attention", "stock")
        arguments = (q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink)
        return stock(backend, *arguments, **others)
    if save_kv_cache:
        backend.store_cache(layer.layer_id, k, forward_batch)
    # Stock's pause in a graph copies the result into a buffer with the padded heads.
    heads = q.shape[1] if is_in_breakable_cuda_graph() else fast.model.heads
    result, place = q.new_empty(len(q), heads, q.shape[2]), place_of(forward_batch)
    attend_into(result, fast.model, backend, place, layer.layer_id, compress_ratio, q, attn_sink)
    return result


def attend_into(
    result: torch.Tensor,
    model: V4Model,
    backend: Any,
    place: Place,
    layer_id: int,
    ratio: int,
    q: torch.Tensor,
    sinks: torch.Tensor,
) -> None:
    """Write the rank's own heads of `result`. Rows without a query or without tables get zeros."""
    recent, compressed = _caches(backend, layer_id, ratio, len(q))
    rows, heads, scale = len(recent.slots), model.heads, backend.softmax_scale
    if rows < len(result):
        result[rows:, :heads].zero_()
    q, out = _corner(q, rows, heads), _corner(result, rows, heads)
    sinks = model.sinks[layer_id] if layer_id in model.sinks else sinks[:heads]
    batch = ROUTE.of(backend) if place.mode == "prefill" else None
    # Under V4.1's bounded replay, the later layers have fewer rows than the batch.
    if batch and ratio in batch.union and rows >= costs.MIN_UNION_ROWS:
        kernel = "union"
        window_prefill_attention(q, recent, compressed, sinks, scale, out=out)
    else:
        kernel, splits = "gathered", INVARIANT_SPLITS if model.deterministic else None
        window_sparse_attention(q, recent, compressed, sinks, scale, splits=splits, out=out)
    launched(backend, "attention", kernel)

    checks = model.checks
    if checks and checks.covers(layer_id, rows) and not has_rings(backend.token_to_kv_pool):
        caches = [recent, *filter(None, [compressed])]
        name, pages = f"layer {layer_id} attention", [cache[:2] for cache in caches]
        compare = partial(compare_window, place, name, pages, sinks, scale)
        tables: list[Any] = [table for cache in caches for table in cache[2:]]
        # The model rotates `out` in place, and later layers rewrite the compressed slots.
        checks.add(f"{kernel} attention", place, layer_id, compare, q, out, *tables, may_hold=False)


def _caches(
    backend: Any, layer_id: int, ratio: int, rows: int
) -> tuple[CacheRows, CacheRows | None]:
    """Return both caches, with tables for at most `rows` rows. Rows without one are padding."""
    pool, tables = backend.token_to_kv_pool, backend.forward_metadata.core_attn_metadata
    page_size = (pool.request_window if has_rings(pool) else pool.swa_kv_pool).page_size
    slots, lengths = _first(tables.swa_page_indices, rows), _first(tables.swa_topk_lengths, rows)
    recent = CacheRows(pool.get_swa_key_buffer_radix(layer_id), page_size, slots, lengths)
    if not ratio:
        return recent, None
    if ratio == 128:
        slots, lengths = tables.c128_page_indices, tables.c128_topk_lengths_clamp1
    else:
        slots = getattr(tables, f"c{ratio}_sparse_page_indices")
        lengths = getattr(tables, f"c{ratio}_sparse_topk_lengths")
    cache, page_size = pool.get_extra_key_buffer(layer_id), pool.get_extra_key_page_size(layer_id)
    rows = len(recent.slots)
    return recent, CacheRows(cache, page_size, _first(slots, rows), _first(lengths, rows))


def _first(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """An eager prefill waits for the host, which pays even for a view of the whole."""
    return tensor if tensor.shape[0] <= rows else tensor[:rows]


def _corner(tensor: torch.Tensor, rows: int, heads: int) -> torch.Tensor:
    tensor = _first(tensor, rows)
    return tensor if tensor.shape[1] == heads else tensor[:, :heads]


def has_rings(pool: object) -> bool:
    """Whether each request keeps its window apart, as under V4.1's encoder replay."""
    return getattr(pool, "request_window", None) is not None
