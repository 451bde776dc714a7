"""The buffers that a sparse attention CUDA graph reads, refreshed before each replay."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from nsa_plugin.arithmetic import cdiv

MAX_LENGTH = 2**30
"""Request lengths are clamped to [0, MAX_LENGTH]."""

TABLES = ("page_table", "token_table")

TopkLimits = tuple[tuple[int, int], ...]
"""(threshold, most rows that may be longer), ascending. The lowest that holds is chosen."""

TOPK_LIMITS: TopkLimits = (
    (65536, 30),
    (98304, 48),
    (131072, 60),
    (196608, 80),
    (262144, 112),
    (393216, 128),
)


class Mode(enum.Enum):
    """What a replay does with a request of length L, given D draft tokens."""

    DECODE = "decode"
    """One row, of length L."""
    TARGET_VERIFY = "target_verify"
    """D rows, of lengths L + 1 to L + D."""
    DRAFT_EXTEND = "draft_extend"
    """E <= D rows, of lengths L - E + 1 to L, none below 0."""


@dataclass(eq=False)
class Metadata:
    """One attention backend's buffers, all int32, for `batch_size` requests in `rows` rows.

    Table entries past a request's cache length are unspecified.
    """

    mode: Mode
    page_size: int
    draft_tokens: int

    cache_seqlens: torch.Tensor
    """[batch_size]: the tokens each request has in the KV cache."""
    cu_seqlens_k: torch.Tensor
    """[batch_size + 1]: 0, then their running sum."""
    seqlens_expanded: torch.Tensor
    """[rows]: the tokens each row may attend to."""
    sparse_seqlens: torch.Tensor
    """[rows]: those, at most `index_topk`."""
    sparse_cu_seqlens_k: torch.Tensor
    """[rows + 1]: 0, then their running sum."""
    page_table: torch.Tensor
    """[rows, pages]: the KV page of each `page_size` tokens."""
    token_table: torch.Tensor | None = None
    """[rows, tokens]: the KV slot of each token."""

    indexer_schedule: torch.Tensor | None = None
    """[SMs + 1, 2]: where DeepGEMM's indexer kernel starts on each SM."""
    topk_plan: torch.Tensor | None = None
    """[rows + 1, 2]: (threshold, count), then (row, length) of each row above the threshold."""
    flashmla_metadata: torch.Tensor | None = None
    """[parts, 8]: FlashMLA's schedule. It is copied, never built."""
    flashmla_num_splits: torch.Tensor | None = None
    """[rows + 1]: FlashMLA's split offsets. They are copied, never built."""

    @classmethod
    def allocate(
        cls,
        mode: Mode,
        batch_size: int,
        max_seq_len: int,
        page_size: int = 64,
        draft_tokens: int = 1,
        token_table: bool = False,
        device: torch.device | str | None = None,
    ) -> Metadata:
        """Return zeroed buffers for a `req_to_token` that is `max_seq_len` wide.

        `device` defaults to the GPU where there is one.
        """
        if not isinstance(mode, Mode):
            raise ValueError(f"mode must be a Mode, got {mode!r}")
        for name, value, least in (
            ("batch_size", batch_size, 0),
            ("max_seq_len", max_seq_len, 1),
            ("page_size", page_size, 1),
            ("draft_tokens", draft_tokens, 1),
        ):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        rows = batch_size * (1 if mode is Mode.DECODE else draft_tokens)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        return cls(
            mode,
            page_size,
            draft_tokens,
            cache_seqlens=zeros(batch_size),
            cu_seqlens_k=zeros(batch_size + 1),
            seqlens_expanded=zeros(rows),
            sparse_seqlens=zeros(rows),
            sparse_cu_seqlens_k=zeros(rows + 1),
            page_table=zeros(rows, cdiv(max_seq_len, page_size)),
            token_table=zeros(rows, max_seq_len) if token_table else None,
        )

    @property
    def batch_size(self) -> int:
        return self.cache_seqlens.shape[0]

    @property
    def rows_per_request(self) -> int:
        return 1 if self.mode is Mode.DECODE else self.draft_tokens

    @property
    def rows(self) -> int:
        return self.batch_size * self.rows_per_request

    def without(self, names: Iterable[str]) -> Metadata:
        """Return the same buffers, less some optional ones."""
        absent: dict[str, Any] = dict.fromkeys(names)
        return replace(self, **absent)

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are present, by field name."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
