"""Index scores for a prefill of few rows, with each row's keys shared among the SMs.

DeepGEMM's prefill scorer gives an SM two or four whole rows, so a short turn leaves most SMs idle.
Its decode scorer deals out stretches of keys instead, and reads them in their pages, so nothing is
gathered first. Both give the same bits.
"""

from __future__ import annotations

import bisect
from itertools import accumulate
from typing import ClassVar

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.layouts import INDEX_FP8
from nsa_plugin.kernels.select.indexer import PAGE_BYTES, PAGE_SIZE
from nsa_plugin.serving.batch import Batch
from nsa_plugin.serving.feature import Feature, M
from nsa_plugin.serving.launch import TWO_BATCH_OVERLAP
from nsa_plugin.serving.selection.costs import MAX_GROUPS, SCORED_HEADS, group_size

_SCHEDULE_STEP = 32
"""DeepGEMM may compile its scheduler anew for every so many groups."""
_SCORE_ALIGNMENT = 256


def score_width(keys: int) -> int:
    """Return the columns that either scorer writes for rows of up to so many keys."""
    return max(1, cdiv(keys, _SCORE_ALIGNMENT)) * _SCORE_ALIGNMENT


class PagedScores:
    """Scores the same rows in every layer of one batch."""

    def __init__(
        self,
        size: int,
        longest: int,
        lengths: torch.Tensor,
        requests: torch.Tensor,
        page_table: torch.Tensor,
    ) -> None:
        """Row i sees `lengths[i]` keys of `page_table[requests[i]]`. The tensors are int32."""
        import deep_gemm

        self._score, self._width = deep_gemm.fp8_paged_mqa_logits, score_width(longest)
        self._lengths = lengths.clamp(min=1).view(-1, size)  # V4's first rows see no key
        self._tables = page_table.index_select(0, requests[::size])
        self._schedule = deep_gemm.get_paged_mqa_logits_metadata(
            self._lengths, PAGE_SIZE, deep_gemm.get_num_sms()
        )

    def __call__(
        self, queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor
    ) -> torch.Tensor:
        """Return [rows, width] float32. A row's scores past its length are unspecified.

        queries: [rows, heads, 128] FP8, weights: [rows, heads] float32, cache: [pages, bytes].
        """
        return self._score(
            queries.unflatten(0, self._lengths.shape),
            cache.view(-1, PAGE_SIZE, 1, INDEX_FP8.token_bytes),
            weights,
            self._lengths,
            self._tables,
            self._schedule,
            self._width,
            clean_logits=False,
        )


class PagedScoring(Feature[M]):
    """A family supplies `heads`, and calls `plan` once for each set of rows."""

    name, switch = "a short prefill's index keys shared among the SMs", "indexer"
    conflicts = (TWO_BATCH_OVERLAP,)
    tokens_per_key: ClassVar[int] = 1

    @property
    def heads(self) -> int:
        raise NotImplementedError

    def obstacle(self) -> str | None:
        return None if self.heads in SCORED_HEADS else f"an indexer of {self.heads} heads"

    def warm_up(self) -> None:
        cache = torch.zeros(1, PAGE_BYTES, dtype=torch.uint8, device=self.model.device)
        for size in (1, 2):
            for groups in range(_SCHEDULE_STEP, MAX_GROUPS + 1, _SCHEDULE_STEP):
                zeros = cache.new_zeros(groups * size, dtype=torch.int32)
                queries = cache.new_zeros(len(zeros), self.heads, INDEX_FP8.channels)
                weights = cache.new_zeros(len(zeros), self.heads, dtype=torch.float32)
                scores = PagedScores(size, 1, zeros, zeros, zeros.new_zeros(1, 4))
                scores(queries.view(torch.float8_e4m3fn), weights, cache)

    def plan(
        self,
        batch: Batch,
        places: torch.Tensor,
        lengths: torch.Tensor,
        requests: torch.Tensor,
        page_table: torch.Tensor,
    ) -> PagedScores | None:
        """Return a scorer for the batch's rows at `places`, on the host, if it is the faster one.

        Since no bit changes, ranks need not choose alike.
        """
        if len(places) > 2 * MAX_GROUPS:
            return None
        ends, keys = list(accumulate(batch.new)), [n // self.tokens_per_key for n in batch.total]
        on_host = [bisect.bisect_right(ends, row) for row in places.tolist()]
        size = group_size(on_host, keys, self.heads, self.model.gpu)
        if not size:
            return None
        batch.count("scores", "paged")
        longest = max(keys[request] for request in on_host)
        return PagedScores(size, longest, lengths, requests, page_table)
