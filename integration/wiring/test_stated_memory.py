"""The manual's figure for the memory of V4's selection, against what the code plans."""

from pathlib import Path

import torch

from nsa_plugin.serving.v4.indexer.rows import plan_rows

DOCS = Path(__file__).parents[2] / "docs"


def test_v4s_selection_plans_the_memory_that_the_manual_states():
    """A key has 132 bytes and a score 4. Each row also has a table of its pages of 256 tokens."""
    rows, tokens = 8192, 2**20
    (piece,) = plan_rows([rows], [tokens], torch.arange(rows), 132, torch.device("cpu")).pieces
    scores = max(each.stop - each.start for each in piece.slices) * piece.longest * 4
    total = scores + piece.keys * 132 + rows * tokens // 256 * 4
    assert f"that is {total / 2**20:.0f} MiB" in (DOCS / "usage.md").read_text(encoding="utf-8")
