"""Stock's compressor for V4.1 crashes on a batch that is smaller than its prefill graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.launch import Launch
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import overrides, writes
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import BACKEND, MODULE

_SLOTS = tuple(
    writes(f"{MODULE}.DSV4AttnMetadata.{name}", "V4.1's compressor sees no padding.", since="1.0.1")
    for name in ("raw_out_loc", "c1_out_loc", "c2_out_loc")
)


class PaddingInGraphs(Feature[V4Model]):
    """It follows the graphs, whoever attends in them."""

    name, switch = "padding in prefill graphs", None
    seams = (
        overrides(
            f"{BACKEND}._low_ratio_compress_fused",
            "layer, x, req, pos, ...",
            "On Hopper it would fail in a padded prefill graph, with more slots than rows.",
            since="1.0.1",
        ),
        *_SLOTS,
    )

    @classmethod
    def applies_to(cls, launch: Launch) -> bool:
        return not launch.is_draft and launch.has_prefill_graphs

    @contextlib.contextmanager
    def live_slots(self, tables: Any, rows: int) -> Iterator[None]:
        """Stock's break cuts the rows to the live ones, but not their slots."""
        with contextlib.ExitStack() as stack:
            for seam in _SLOTS:
                slots = getattr(tables, seam.name)
                if slots is not None and len(slots) > rows:
                    stack.enter_context(changes.written(tables, seam, slots[:rows]))
            yield
