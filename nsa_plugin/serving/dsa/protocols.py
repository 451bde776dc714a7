"""What we read from stock's DSA backend and its metadata."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from nsa_plugin.serving.stock.protocols import ForwardMode


class FlashMlaSchedule(Protocol):
    flashmla_metadata: torch.Tensor
    num_splits: torch.Tensor


class StockMetadata(Protocol):
    """`DSAMetadata`. We also read the fields in `stock.FIELD_NAMES`."""

    page_size: int
    max_seq_len_k: int
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    dsa_seqlens_expanded: torch.Tensor
    """Each real row's visible tokens. Rows that pad the batch have no entry."""
    dsa_cache_seqlens_int32: torch.Tensor
    indexer_k_start_end: tuple[torch.Tensor, torch.Tensor]
    indexer_seq_lens_cpu: torch.Tensor
    topk_indices_offset: torch.Tensor | None
    page_table_1_flattened: torch.Tensor | None
    real_page_table: torch.Tensor
    token_to_batch_idx: torch.Tensor | None
    paged_mqa_ctx_lens_2d: torch.Tensor | None
    flashmla_metadata: FlashMlaSchedule | None


class Backend(Protocol):
    """`DeepseekSparseAttnBackend`."""

    req_to_token: torch.Tensor
    dsa_index_topk: int
    real_page_size: int
    speculative_num_draft_tokens: int | None
    forward_metadata: StockMetadata
    decode_cuda_graph_metadata: dict[int | str, Any]
    """Each graph's `StockMetadata` by batch size, and the tensors that they share by name."""

    def _build_topk_v2_plan(self, lengths: torch.Tensor) -> torch.Tensor | None: ...
    def _refresh_paged_mqa_schedule_metadata(self, into: object, lengths: torch.Tensor) -> None: ...
    def _build_paged_mqa_schedule_2d_ctx_lens(
        self, mode: ForwardMode, cache: torch.Tensor, rows: torch.Tensor, batch_size: int
    ) -> torch.Tensor: ...
    def _compute_flashmla_metadata(
        self, cache_seqlens: torch.Tensor, seq_len_q: int
    ) -> FlashMlaSchedule: ...
