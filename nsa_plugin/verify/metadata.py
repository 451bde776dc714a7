"""Compare metadata buffers, exactly, with what the reference makes of the raw batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.metadata.checks import check_batch, check_metadata
from nsa_plugin.metadata import TABLES, TOPK_LIMITS, Metadata, TopkLimits
from nsa_plugin.reference import metadata as reference
from nsa_plugin.verify.comparison import Comparison, confirm
from nsa_plugin.verify.report import (
    Evidence,
    EvidenceKind,
    Place,
    VerificationError,
    first_difference,
)

SCHEDULES = ("indexer_schedule", "topk_plan", "flashmla_metadata", "flashmla_num_splits")


def meaningful(name: str, buffer: torch.Tensor) -> torch.Tensor:
    """Drop what a schedule leaves undefined: padding, and the order and tail of the top-k plan."""
    if name == "flashmla_metadata":
        # Columns 0 and 1 are a part's first and last request, and 5 and 6 say if they are split.
        is_idle = buffer[:, :1] > buffer[:, 1:2]
        return torch.cat([buffer[:, :5], buffer[:, 5:7].masked_fill(is_idle, 0)], 1)
    if name == "topk_plan":
        listed = torch.arange(len(buffer) - 1, device=buffer.device) < buffer[0, 1]
        order = torch.where(listed, buffer[1:, 0], 2**31 - 1).argsort()
        return torch.cat([buffer[:1], torch.where(listed[:, None], buffer[1:], -1)[order]])
    return buffer


def _with_spare_rows(table: torch.Tensor) -> torch.Tensor:
    """Extend a table over the rest of its allocation, which larger batches use."""
    width = max(table.shape[1], 1)
    rows = (table.untyped_storage().nbytes() // 4 - table.storage_offset()) // width
    return table.as_strided((rows, table.shape[1]), (width, 1))


class ExpectedMetadata:
    """What `actual` must hold for a batch. Only `check` waits for the device.

    Outside their live region, the tables are expected to stay as they are now. Made before the
    buffers are refreshed, with `spare_rows`, this therefore also catches stray writes.
    """

    def __init__(
        self,
        actual: Metadata,
        seq_lens: torch.Tensor,
        req_pool_indices: torch.Tensor,
        req_to_token: torch.Tensor,
        index_topk: int,
        extend_lens: torch.Tensor | None = None,
        *,
        length_offset: int = 0,
        draft_step: int | None = None,
        spare_rows: bool = False,
    ) -> None:
        self._place = Place(actual.mode.value, actual.batch_size, draft_step)
        self._actual = actual.buffers()
        self._expected = {}
        for name, buffer in self._actual.items():
            if name in TABLES and spare_rows:
                buffer = self._actual[name] = _with_spare_rows(buffer)
            if name not in SCHEDULES:
                self._expected[name] = (
                    buffer.clone() if name in TABLES else torch.empty_like(buffer)
                )
        own_rows: dict = {
            name: tensor[: actual.rows] if name in TABLES else tensor
            for name, tensor in self._expected.items()
        }
        self.metadata = replace(actual.without(SCHEDULES), **own_rows)
        reference.build_metadata(
            self.metadata,
            seq_lens,
            req_pool_indices,
            req_to_token,
            index_topk,
            extend_lens,
            length_offset=length_offset,
        )
        self._inputs = {"seq_lens": seq_lens.clone()}
        if extend_lens is not None:
            self._inputs["extend_lens"] = extend_lens.clone()
        self._slots = reference.request_slots(req_to_token, req_pool_indices, actual.page_size)
        self._settings = {
            "page_size": actual.page_size,
            "draft_tokens": actual.draft_tokens,
            "index_topk": index_topk,
            "length_offset": length_offset,
        }

    def expect_schedules(self, schedules: Mapping[str, torch.Tensor]) -> None:
        self._expected.update(schedules)

    def check(self) -> None:
        confirm(self.comparisons())

    def comparisons(self) -> list[Comparison]:
        """Compare the buffers as they are now."""
        found = []
        for name, buffer in self._expected.items():
            expected = meaningful(name, buffer)
            actual = meaningful(name, self._actual[name]).clone()
            explain = partial(self._explain, name, expected, actual)
            found.append(Comparison((expected != actual).any(), explain))
        return found

    def _explain(
        self, name: str, expected: torch.Tensor, actual: torch.Tensor
    ) -> VerificationError | None:
        if error := first_difference(self._place, name, expected, actual):
            if name in TABLES:
                self._explain_row(error, expected[error.row], actual[error.row])
            else:
                tensors = self._inputs | {"expected": expected, "actual": actual}
                error.evidence = Evidence(self._settings, tensors, EvidenceKind.DSA_METADATA)
        return error

    def _explain_row(
        self, error: VerificationError, expected: torch.Tensor, actual: torch.Tensor
    ) -> None:
        """Attach the first wrong row of a table and its request, as far as they matter."""
        width = self.metadata.rows_per_request
        counts = self._inputs.get("extend_lens", torch.full((self._place.batch_size,), width))
        request = int((counts.clamp(0, width).cumsum(0) <= error.row).sum())
        every = self.metadata.page_size if error.field == "page_table" else 1
        live = cdiv(int(self.metadata.cache_seqlens[request : request + 1].sum()), every)
        if error.column >= live:
            error.note = "a write outside the live region"
        keep = max(live, int((expected != actual).nonzero().max()) + 1)
        tensors = {name: tensor[request : request + 1] for name, tensor in self._inputs.items()}
        # A token table's live entries are the request's slots themselves.
        slots = self._slots[request : request + 1] if every > 1 else expected[None]
        tensors |= {"slots": slots[:, :keep], "expected": expected[:keep], "actual": actual[:keep]}
        error.evidence = Evidence(self._settings, tensors, EvidenceKind.DSA_METADATA)


def reference_schedules(
    metadata: Metadata, lengths: torch.Tensor, topk_limits: TopkLimits = TOPK_LIMITS
) -> dict[str, torch.Tensor]:
    """Return the reference's version of each schedule that `build_metadata` fills in `metadata`."""
    schedules = reference.schedules(metadata, lengths, topk_limits)
    if (plan := schedules.get("topk_plan")) is not None:
        tail = plan.new_full((len(lengths) + 1 - len(plan), 2), -1)
        schedules["topk_plan"] = torch.cat([plan, tail])
    return schedules


def verify_metadata(
    out: Metadata | Sequence[Metadata],
    seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    index_topk: int = 2048,
    extend_lens: torch.Tensor | None = None,
    *,
    length_offset: int = 0,
    topk_limits: TopkLimits = TOPK_LIMITS,
) -> None:
    """Raise `VerificationError` unless `out` holds what `build_metadata` should have written.

    The arguments are `build_metadata`'s. In a sequence, a `Metadata`'s index is its draft step.
    This waits for the device, so it cannot be captured in a graph.
    """
    group = check_metadata("out", out)
    batch = (seq_lens, req_pool_indices, req_to_token, index_topk, extend_lens)
    check_batch(group[0], *batch)
    for index, item in enumerate(group):
        step = None if isinstance(out, Metadata) else index
        expected = ExpectedMetadata(item, *batch, length_offset=length_offset, draft_step=step)
        lengths = expected.metadata.seqlens_expanded
        expected.expect_schedules(reference_schedules(item, lengths, topk_limits))
        expected.check()
