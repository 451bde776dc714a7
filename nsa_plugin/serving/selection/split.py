"""A prefill's selection with its rows split across ranks.

Every rank holds the indexer's weights and keys, and would compute the same scores. Instead each
selects for a share of the rows, and the result is all-gathered. A row's scores do not depend on its
neighbours, so that is the unsplit selection.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from nsa_plugin.serving.batch import Batch
from nsa_plugin.serving.feature import Feature, M
from nsa_plugin.serving.launch import TWO_BATCH_OVERLAP, Conflict
from nsa_plugin.serving.ranks.group import Group
from nsa_plugin.serving.ranks.shares import Rows, Stripes
from nsa_plugin.serving.selection.checksum import SlotChecksum
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.verifier.checks import SAMPLED_ROWS
from nsa_plugin.verify.comparison import Comparison, compare

SelectRows = Callable[[Rows, Any], torch.Tensor]
"""It takes some of the batch's rows and what `cut` made for them, and returns their selection."""


@dataclass
class RowSplit:
    """The first layer that selects works this out for all."""

    checksum: SlotChecksum | None
    stripes: Stripes | None = None
    own: Any = None
    """What `cut` made for this rank's rows."""


class SplitSelection(Feature[M]):
    """A family supplies `wins` and `cut`, and its own sample or comparison where those differ."""

    name, switch = "indexer rows split across ranks", "split"
    conflicts: ClassVar[tuple[Conflict, ...]] = (TWO_BATCH_OVERLAP,)
    exchanges_slots: ClassVar[bool] = True
    """Whether a selection names KV slots, which then must be the same on all ranks."""

    def applies(self) -> bool:
        return self.model.group is not None

    @property
    def sharers(self) -> int:
        """How many neighbouring ranks would each make the same selection."""
        return self.group.size

    def wins(self, batch: Any) -> bool:
        """Whether the split saves more than the link costs. Every rank must answer alike."""
        raise NotImplementedError

    def cut(self, batch: Any, rows: Rows) -> Any:
        """Return the metadata that selecting for only these rows needs."""
        raise NotImplementedError

    def sample(self, stripes: Stripes, layer_id: int) -> tuple[torch.Tensor, slice]:
        """Return rows of other ranks for the verifier to select for, and which it compares."""
        return torch.tensor(stripes.others_rows(SAMPLED_ROWS), device="cpu"), slice(None)

    def compare(
        self,
        batch: Any,
        name: str,
        cut: Any,
        select: Callable[[], torch.Tensor],
        actual: torch.Tensor,
    ) -> Comparison:
        """Compare other ranks' selections with those that `select` makes here."""
        return compare(batch.place, name, select(), actual)

    def can_recheck(self, layer_id: int) -> bool:
        """Whether this rank has what it takes to select for other ranks' rows in a layer."""
        return True

    def route(self, batch: Batch, forward_batch: ForwardBatch) -> None:
        """Have the batch's rows split, if that wins."""
        if not self.wins(batch):
            return
        checksum = None
        if self.exchanges_slots and not self.model.launch.is_draft:  # it has the target's slots
            checksum = SlotChecksum(self.model.backend.req_to_token, forward_batch, batch.longest)
        batch.split = RowSplit(checksum)

    def select(
        self,
        batch: Batch,
        layer_id: int,
        select_rows: SelectRows,
        rows: int,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the selection of the batch's `rows` real rows."""
        split = batch.split
        assert split is not None, "the batch was routed here"
        if split.stripes is None:
            split.stripes = Stripes(rows, self.group, self.model.device, self.sharers)
            split.own = self.cut(batch, split.stripes.own)
            if split.checksum:
                split.checksum.exchange(self.group)
        # Ranks with less free memory slice their scores more, so the collective follows them all.
        stripes = split.stripes
        result = stripes.gather(select_rows(stripes.own, split.own), out)
        batch.count("scores", "split")
        self.confirm(batch, layer_id)

        def recheck() -> tuple[list[int], Comparison]:
            places, compared = self.sample(stripes, layer_id)
            others = Rows.at(places, self.model.device)
            cut, name = self.cut(batch, others), f"layer {layer_id} selection of another rank"
            actual = result[others.on_device[compared]]
            found = self.compare(
                batch, name, cut, lambda: select_rows(others, cut)[compared], actual
            )
            return places[compared].tolist(), found

        if stripes.has_others and self.can_recheck(layer_id):
            self.model.selection_checks.rows("other ranks' selection", layer_id, rows, recheck)
        return result

    def confirm(self, batch: Batch, layer_id: int) -> None:
        """After the last layer that selects, raise if ranks with other pages exchanged slots."""
        split = batch.split
        if (
            split
            and split.stripes
            and split.checksum
            and layer_id == self.model.selecting_layers[-1]
        ):
            split.checksum.confirm()

    @property
    def group(self) -> Group:
        assert self.model.group is not None, "the feature applies only then"
        return self.model.group
