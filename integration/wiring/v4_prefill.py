"""Prefills through stock's real metadata and index cache for V4, with torch in DeepGEMM's place."""

import sys

import pytest
import torch
from sglang.srt.layers.attention import deepseek_v4_backend as stock
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

from integration.wiring.paged_scorer import PagedScorer, fill_index_cache
from integration.wiring.scoring import scores
from integration.wiring.served_v4 import TOKENS, TOP_K
from nsa_plugin.reference import select

PAGE = 256


class V4Prefill:
    """Keys and queries are small integers, so every score is exact, and many tie."""

    def __init__(self, served, arena):
        self.served, self.backend, self.arena = served, served.backend, arena
        self.backend.forward_indexer_compressor = lambda *call: self.stored.append(len(call[0]))
        self.stored, self.slices = [], []
        pool, self.table = self.backend.token_to_kv_pool, self.backend.req_to_token
        pool.full_to_swa_index_mapping = torch.arange(TOKENS + PAGE, device=arena.device) % TOKENS
        cache = pool.get_index_k_with_scale_buffer(served.indexer.layer_id)
        self.keys = self._integers(len(cache) * 64, 128)
        fill_index_cache(cache, self.keys)
        for row in self.table:
            pages = arena.permutation(TOKENS // PAGE)[:, None]
            row.copy_((pages * PAGE + torch.arange(PAGE)).flatten())

    def _integers(self, *shape):
        return self.arena.normal(*shape).round().clamp(-2, 2).to(self.arena.device)

    def batch(self, new, total, padded=None):
        """Return a batch, with the inputs of the indexer as its attributes."""
        rows, integers = padded or sum(new), self.table.new_tensor
        positions = [p for n, t in zip(new, total, strict=True) for p in range(t - n, t)]
        requests = integers(range(len(new))).long()
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=len(new),
            input_ids=integers([0] * rows),
            req_pool_indices=requests,
            seq_lens=integers(total).long(),
            out_cache_loc=integers([0] * rows).long(),
            seq_lens_sum=sum(total),
            seq_lens_cpu=torch.tensor(total),
            positions=integers(positions + [0] * (rows - sum(new))).long(),
            extend_num_tokens=sum(new),
            extend_seq_lens=integers(new),
            extend_seq_lens_cpu=new,
            extend_start_loc=integers(new).cumsum(0).int() - integers(new),
        )
        batch.q_lora, batch.x = self._integers(rows, 256), self._integers(rows, 2)
        return batch

    def index(self, batch):
        """Call the indexer as its layer does."""
        self.served.indexer(batch.x, batch.q_lora, batch, self.backend)

    def selected(self, batch):
        tables = self.backend.forward_metadata.core_attn_metadata
        return tables.c4_sparse_page_indices[: batch.extend_num_tokens]

    def select(self, batch):
        self.backend.init_forward_metadata(batch)
        self.index(batch)
        return self.selected(batch)

    def expected(self, batch):
        """Select for each request by itself, from the slots of its tokens."""
        queries, _ = self.served.indexer.compute_q(batch.q_lora, batch.positions, batch.x)
        results, first = [], 0
        for request, new in enumerate(batch.extend_seq_lens_cpu):
            rows, slots = slice(first, first + new), self.table[request, 3::4] // 4
            own = scores(queries[rows], self.keys[slots], batch.x[rows])
            picked = select.select_topk(own, (batch.positions[rows].int() + 1) // 4, TOP_K)
            results.append(slots[picked.long()].where(picked >= 0, -1))
            first += new
        return torch.cat(results)

    def fp8_mqa_logits(self, queries, keys, weights, starts, ends, clean_logits, max_seqlen_k):
        """A row's scores begin at column 0, and the others are the worst that memory could hold."""
        self.slices.append((len(queries), len(keys[0])))
        every = scores(queries, keys[0], weights) * keys[1]
        result = every.new_full((len(queries), max_seqlen_k), torch.inf)
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            result[row, : end - start] = every[row, start:end]
        return result


@pytest.fixture
def v4_prefill(arena, monkeypatch):
    """Return a function from a served model to its `V4Prefill`. Stock's planners are CUDA."""
    monkeypatch.setattr(stock, "create_paged_compressor_data", lambda **_: None)
    monkeypatch.setattr(stock, "PagedIndexerMetadata", lambda **_: "stock's plans")
    monkeypatch.setattr(stock, "_create_flashmla_metadata", lambda: None)

    def v4_prefill(served):
        prefill = V4Prefill(served, arena)
        prefill.paged = PagedScorer(scores)
        prefill.paged.fp8_mqa_logits = prefill.fp8_mqa_logits
        monkeypatch.setitem(sys.modules, "deep_gemm", prefill.paged)
        return prefill

    return v4_prefill
