"""V4's indexer on a prefill of few rows. `selection/paged.py` says how they are scored."""

from __future__ import annotations

from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.selection.paged import PagedScoring
from nsa_plugin.serving.stock.seam import calls
from nsa_plugin.serving.v4.costs import INDEXED_RATIO
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import POOL


class PagedIndexer(PagedScoring[V4Model]):
    needs, tokens_per_key = (PrefillSelection,), INDEXED_RATIO
    seams = (
        calls(
            f"{POOL}.get_index_k_with_scale_buffer", "layer_id", "It gives the pages of index keys."
        ),
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft

    @property
    def heads(self) -> int:
        return self.model.indexers[0].n_heads

    def install(self) -> None:
        selection = self.model.get(PrefillSelection)
        assert selection is not None, "we need it"
        selection.paged = self
