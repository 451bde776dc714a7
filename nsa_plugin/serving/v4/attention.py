"""DeepSeek-V4's attention on a rank's own heads, straight from its two FP8 caches.

Stock pads the heads to 64, and in prefill it first dequantises the whole prefix in every layer.
"""

from __future__ import annotations

from typing import Any

import torch

from nsa_plugin.kernels.attention import gathered, v4_prefill, window
from nsa_plugin.kernels.attention.cache_rows import CacheRows
from nsa_plugin.kernels.attention.v4_prefill import window_prefill_attention
from nsa_plugin.kernels.attention.window import window_sparse_attention
from nsa_plugin.serving.feature import Feature, Report
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import context
from nsa_plugin.serving.stock.seam import calls, overrides
from nsa_plugin.serving.v4 import costs
from nsa_plugin.serving.v4.batch import V4Batch
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND, POOL, has_rings
from nsa_plugin.serving.verifier.checks import Checks, Op
from nsa_plugin.verify.window import compare_window

ATTENTION = overrides(
    f"{BACKEND}._forward_attention|forward",
    "q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink, cos_sin_cache?, _",
    "Our kernels attend with a rank's own heads.",
    mirrored=True,
)
_SEAMS = (
    ATTENTION,
    context.IN_BREAKABLE_GRAPH,
    calls(f"{BACKEND}.store_cache", "layer_id, swa_k, forward_batch", "It stores new tokens."),
    *(
        calls(f"{POOL}.{name}", "layer_id", "It gives a layer's caches.")
        for name in ("get_swa_key_buffer_radix", "get_extra_key_buffer", "get_extra_key_page_size")
    ),
)
WORKSPACE = overrides(
    f"{BACKEND}._use_sparse_prefill",
    "forward_batch, num_qo_tokens",
    "Stock prepares no bf16 workspace for our prefill, and has V4.1's top-k write slots.",
    optional=True,
)
INVARIANT_SPLITS = 2
"""Deterministic inference needs one count for every batch. More would slow a prefill down."""
# The model rotates the result in place, and later layers rewrite the compressed slots.
_OPS = {
    kernel: Op(f"{kernel} attention", "attention", compare_window, may_hold=False)
    for kernel in ("union", "gathered")
}


def _many_heads(launch: Launch) -> str | None:
    if launch.heads > costs.MAX_HEADS and not launch.deterministic:
        return f"a rank has {launch.heads} heads, and our kernels are for up to {costs.MAX_HEADS}"
    return None


class WindowAttention(Feature[V4Model]):
    conflicts = (_many_heads,)

    def obstacle(self) -> str | None:
        self._sinks = self.model.sinks  # if stock's fields have moved, this fails before `install`
        return None

    def warm_up(self) -> None:
        for heads in gathered.head_shares(self.model.heads):
            window.load(heads, self.model.device)

    def install(self) -> None:
        self._has_rings = has_rings(self.model.backend.token_to_kv_pool)
        self._checks = Checks() if self._has_rings else self.model.checks

    def reports(self) -> list[Report]:
        reports = super().reports()
        if self.model.watcher and self._has_rings:
            reason = "a layer overwrites its requests' windows before a check could read them"
            reports.append(Report.left(f"checking {self.name}", reason))
        return reports

    def attend(
        self,
        batch: V4Batch,
        tables: Any,
        layer_id: int,
        ratio: int,
        q: torch.Tensor,
        sinks: torch.Tensor,
    ) -> torch.Tensor:
        """`q` may have padded heads. Rows that `tables` lacks are padding, and get zeros."""
        heads, (rows, padded_heads, width) = self.model.heads, q.shape
        # Stock's break in a graph copies the result into a buffer with the padded heads.
        result = q.new_empty(rows, padded_heads if context.IN_BREAKABLE_GRAPH() else heads, width)
        out, real = own_heads(result, heads), min(rows, tables.swa_page_indices.shape[0])
        if real < rows:
            out[real:].zero_()
        self.attend_into(out, batch, tables, layer_id, ratio, own_heads(q, heads), sinks, real)
        return result

    def attend_into(
        self,
        out: torch.Tensor,
        batch: V4Batch,
        tables: Any,
        layer_id: int,
        ratio: int,
        q: torch.Tensor,
        sinks: torch.Tensor,
        rows: int,
    ) -> None:
        """Write the first `rows` of `out`. It and `q` have only the rank's own heads."""
        model, q, out = self.model, _first(q, rows), _first(out, rows)
        recent, compressed = self._caches(tables, layer_id, ratio, rows)
        scale = model.backend.softmax_scale
        sinks = self._sinks[layer_id] if layer_id in self._sinks else sinks[: model.heads]
        # Under V4.1's bounded replay, the later layers have fewer rows than the batch.
        if ratio in batch.route.union_ratios and rows >= costs.MIN_UNION_ROWS:
            kernel = "union"
            window_prefill_attention(q, recent, compressed, sinks, scale, out=out)
        else:
            kernel, splits = "gathered", INVARIANT_SPLITS if model.deterministic else None
            window_sparse_attention(q, recent, compressed, sinks, scale, splits=splits, out=out)
        batch.count("attention", kernel)

        caches = (recent, compressed) if compressed else (recent,)
        pages: list[Any] = [cache[:2] for cache in caches]
        by_row: list[Any] = [q, out, *(table for cache in caches for table in cache[2:])]
        self._checks.call(_OPS[kernel], batch.place, layer_id, (pages, sinks, scale), by_row)

    def _caches(
        self, tables: Any, layer_id: int, ratio: int, rows: int
    ) -> tuple[CacheRows, CacheRows | None]:
        """Return the window's cache and the compressed one, with tables for `rows` rows."""
        pool = self.model.backend.token_to_kv_pool
        page_size = (pool.request_window if self._has_rings else pool.swa_kv_pool).page_size
        slots, lengths = (
            _first(tables.swa_page_indices, rows),
            _first(tables.swa_topk_lengths, rows),
        )
        recent = CacheRows(pool.get_swa_key_buffer_radix(layer_id), page_size, slots, lengths)
        if not ratio:
            return recent, None
        if ratio == 128:
            slots, lengths = tables.c128_page_indices, tables.c128_topk_lengths_clamp1
        else:
            slots = getattr(tables, f"c{ratio}_sparse_page_indices")
            lengths = getattr(tables, f"c{ratio}_sparse_topk_lengths")
        cache, page_size = (
            pool.get_extra_key_buffer(layer_id),
            pool.get_extra_key_page_size(layer_id),
        )
        return recent, CacheRows(cache, page_size, _first(slots, rows), _first(lengths, rows))


class WindowDecode(WindowAttention):
    name, switch, seams = "decode attention", "decode", _SEAMS


class WindowPrefill(WindowAttention):
    name, switch, seams = "prefill attention", "prefill", (*_SEAMS, WORKSPACE)

    def obstacle(self) -> str | None:
        if getattr(self.model.backend, "is_dsv41", False) and not WORKSPACE.exists():
            return "this SGLang's top-k for V4.1 may not write slots in prefill"
        return super().obstacle()

    def warm_up(self) -> None:
        super().warm_up()
        if not self.model.deterministic:
            v4_prefill.load(v4_prefill.head_share(self.model.heads), self.model.device)


def own_heads(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    return tensor if tensor.shape[1] == heads else tensor[:, :heads]


def _first(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """A short prefill waits for the host, which pays even for a view of the whole."""
    return tensor if tensor.shape[0] <= rows else tensor[:rows]
