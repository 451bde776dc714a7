"""Our exact top-k, its check, and the long rows that it leaves to stock's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from nsa_plugin.kernels.select import topk as kernel
from nsa_plugin.kernels.select.topk import select_topk
from nsa_plugin.serving.batch import Batch
from nsa_plugin.serving.feature import Feature, M, Report
from nsa_plugin.serving.verifier.checks import Op
from nsa_plugin.verify.attention import compare_topk
from nsa_plugin.verify.comparison import Comparison
from nsa_plugin.verify.report import Place

STOCK_IS_FASTER = "stock's is faster"


def _compare(
    place: Place,
    name: str,
    page_size: int,
    names: list[str],
    shared: Mapping[str, torch.Tensor],
    *samples: torch.Tensor,
) -> list[Comparison]:
    return compare_topk(place, name, page_size, names, *samples, **shared)


_OP = Op("top-k", "top-k", _compare)
_OP_IN_PLACE = _OP._replace(may_hold=False)
"""Where the caller gives the result's place, the next layer may write there too."""


class ExactTopk(Feature[M]):
    switch = "indexer"

    def warm_up(self) -> None:
        for threads in kernel.THREADS:
            kernel.load(threads, self.model.device)

    def select(
        self,
        batch: Batch,
        layer_id: int,
        by_row: Mapping[str, torch.Tensor],
        shared: Mapping[str, torch.Tensor],
        in_batch: Callable[[int], int] = int,
        **options: Any,
    ) -> torch.Tensor:
        """Call `select_topk`. Of its tensors, `by_row` have a row for each row of the scores.

        If those are only some of the batch's rows, `in_batch` gives a row's place in it.
        """
        batch.count("top-k", "exact")
        picked = select_topk(**by_row, **shared, **options)  # type: ignore[arg-type]
        self.model.selection_checks.call(
            _OP if options.get("out") is None else _OP_IN_PLACE,
            batch.place,
            layer_id,
            (options["page_size"], list(by_row), shared),
            (picked, *by_row.values()),
            in_batch,
        )
        return picked


class PrefillTopk(ExactTopk[M]):
    name = "exact top-k in prefill"
    max_tokens: ClassVar[int]
    """For a longer request, stock's top-k is faster if the release has its kernel for long rows."""

    def stock_has_long_row_kernel(self, backend: Any) -> bool:
        raise NotImplementedError

    def serves(self, batch: Batch, backend: Any) -> bool:
        return batch.longest <= self.max_tokens or not self._leaves_long_rows(backend)

    def reports(self) -> list[Report]:
        reports = super().reports()
        if self._leaves_long_rows(self.model.backend):
            longer = f"top-k in prefill past {self.max_tokens:,} tokens"
            reports.append(Report.left(longer, STOCK_IS_FASTER))
        return reports

    def _leaves_long_rows(self, backend: Any) -> bool:
        """Stock's breaks ties by chance, so neither a rerun nor the verifier could repeat it."""
        must_repeat = self.model.deterministic or self.model.watcher
        return not must_repeat and self.stock_has_long_row_kernel(backend)
