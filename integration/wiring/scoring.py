"""Stock's real selection in prefill, with torch in DeepGEMM's place, and what is expected."""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer as stock

from integration.wiring.paged_scorer import PagedScorer, fill_index_cache
from integration.wiring.served_fast import INDEX_HEADS, TOP_K
from nsa_plugin.reference import select
from nsa_plugin.serving.dsa.indexer.in_graphs import call_selection


class OnADevice(torch.Tensor):
    """Stock asks for the index of its queries' device, which a CPU's tensors lack."""

    @property
    def device(self):
        with torch._C.DisableTorchFunctionSubclass():
            return torch.device(super().device.type, 0)


def scores(queries, keys, weights):
    """Small integers, so every sum is exact, and many scores tie."""
    return ((queries.float() @ keys.float().T).relu() * weights[..., None]).sum(1)


class Scoring:
    def __init__(self, served, arena):
        self.served, self.arena, self.indexer = served, arena, served.layer.indexer
        pool = served.runner.token_to_kv_pool
        self.keys = self._codes(len(pool.keys), 128)
        pool.get_index_k_scale_buffer = self._gather_keys
        fill_index_cache(pool.get_index_k_with_scale_buffer(0)[: len(self.keys) // 64], self.keys)

    def _codes(self, *shape):
        values = self.arena.normal(*shape).round().clamp(-2, 2)
        return values.to(self.arena.device, torch.float8_e4m3fn)

    def _gather_keys(self, layer_id, lengths, page_table, total, longest):
        pages = page_table[:, :, None] * 64 + torch.arange(64, device=page_table.device)
        slots = torch.cat([own.flatten()[:n] for own, n in zip(pages, lengths, strict=True)])
        ones = torch.ones(total, 1, device=slots.device)
        return self.keys.view(torch.uint8)[slots], ones.view(torch.uint8)

    def inputs(self, rows):
        weights = self.arena.normal(rows, INDEX_HEADS, 1).round().to(self.arena.device)
        return self._codes(rows, INDEX_HEADS, 128).as_subclass(OnADevice), weights

    def select(self, backend, batch, queries, weights, result=None):
        """Call the indexer as an eager prefill does, or with a `result` as a graph does."""
        metadata = backend.get_indexer_metadata(0, batch)
        if result is not None:
            return call_selection(self.indexer, batch, 0, queries, weights, metadata, result)
        parameters = inspect.signature(stock.Indexer._get_topk_ragged).parameters
        flag = [False] if "enable_dual_stream" in parameters else []
        return self.indexer._get_topk_ragged(*flag, batch, 0, queries, weights, metadata)

    def expected(self, batch, queries, weights, as_slots=True):
        """Select for each request by itself: its slots, or else rows of the batch's keys."""
        results, first_row, first_key = [], 0, 0
        lengths = zip(batch.extend_seq_lens_cpu, batch.seq_lens_cpu.tolist(), strict=True)
        for request, (new, total) in enumerate(lengths, 1):
            rows, slots = slice(first_row, first_row + new), self.served.pool[request, :total]
            keys = self.keys.view(torch.uint8)[slots].view(self.keys.dtype)
            own = scores(queries[rows].as_subclass(torch.Tensor), keys, weights[rows, :, 0])
            seen = torch.arange(total - new + 1, total + 1, dtype=torch.int32, device=own.device)
            positions = select.select_topk(own, seen, TOP_K)
            named = slots[positions.long()] if as_slots else positions + first_key
            results.append(named.where(positions >= 0, -1))
            first_row, first_key = first_row + new, first_key + total
        return torch.cat(results)


@pytest.fixture
def scoring(arena, monkeypatch):
    """Return a function from a served layer to its `Scoring`.

    That has `slices`, the rows of each call of DeepGEMM's prefill scorer, and `paged`, its
    decode scorer. `budget` is the memory for scores.
    """
    slices = []

    def fp8_mqa_logits(queries, keys, weights, starts, ends, clean_logits):
        slices.append(len(queries))
        return scores(queries.as_subclass(torch.Tensor), keys[0], weights)

    library = SimpleNamespace(fp8_mqa_logits=fp8_mqa_logits)
    monkeypatch.setattr(stock, "deep_gemm", library, raising=False)
    monkeypatch.setattr(stock, "resolve_fp8_mqa_logits_fn", lambda: fp8_mqa_logits, raising=False)
    # Each release keeps the size below which it never slices in a place of its own.
    monkeypatch.setattr(stock.Indexer, "_MQA_LOGITS_STATIC_SKIP_ELEMS", 0, raising=False)
    if should_chunk := getattr(stock, "mqa_logits_should_chunk", None):
        monkeypatch.setitem(should_chunk.__globals__, "MQA_LOGITS_STATIC_SKIP_ELEMS", 0)

    def scoring(served, budget=2**30):
        monkeypatch.setattr(stock.Indexer, "_mqa_logits_budget_bytes", {0: budget})
        result = Scoring(served, arena)
        result.slices, result.paged = slices, PagedScorer(scores)
        monkeypatch.setitem(sys.modules, "deep_gemm", result.paged)
        return result

    return scoring
