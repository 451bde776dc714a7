"""The indexer's prefill with its rows split across ranks.

Every rank holds the indexer's weights and keys, and would compute the same scores. Instead each
scores a share of the rows, and the selection is all-gathered. A row's scores do not depend on its
neighbours, so the result is the unsplit one.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import torch

from nsa_plugin.serving.dsa.indexer.topk import RoutedMetadata, Select
from nsa_plugin.serving.ranks.shares import Stripes
from nsa_plugin.serving.stock.changes import Mark
from nsa_plugin.serving.verifier.spot_checks import SAMPLED_ROWS
from nsa_plugin.verify.comparison import Comparison, compare

ROW_FIELDS = ("dsa_seqlens_expanded", "token_to_batch_idx", "topk_indices_offset")
"""With the pair in `indexer_k_start_end`, the row-wise metadata that scores and top-k read."""


class _Share(NamedTuple):
    stripes: Stripes
    metadata: object


_SHARE: Mark[_Share] = Mark("nsa_plugin_share")


def select_on_share(
    select: Select,
    queries: torch.Tensor,
    weights: torch.Tensor,
    metadata: RoutedMetadata,
    result: torch.Tensor,
) -> None:
    """Fill the real rows of `result` in place: a graph's next segment reads that address."""
    backend, _, layer_id, _, checks = metadata.selecting
    stripes, own_metadata = _share_of(metadata)
    own = metadata.changed(attn_metadata=own_metadata, batch_rows=stripes.own)
    # Ranks with less free memory slice their scores more, so the collective comes after them all.
    stripes.gather(_select_rows(select, queries, weights, own, result), result[: stripes.rows])
    backend.launched("scores", "split")
    if not (checks and checks.covers(layer_id, stripes.rows)):
        return
    if rows := stripes.others_rows(SAMPLED_ROWS):
        rescore = partial(_rescore, select, queries, weights, metadata, result, rows)
        checks.add_rows("other ranks' selection", layer_id, rows, rescore)


def _share_of(metadata: RoutedMetadata) -> _Share:
    batch = metadata.attn_metadata
    share = _SHARE.of(batch)
    if share is None:  # the first layer cuts it for all
        lengths, group = batch.dsa_seqlens_expanded, metadata.selecting.backend.fast.model.group
        assert group is not None
        stripes = Stripes(len(lengths), group, lengths.device)
        share = _Share(stripes, _cut(batch, stripes.own))
        _SHARE.put(batch, share)
    return share


def _cut(batch: Any, rows: torch.Tensor) -> object:
    """Return stock's metadata for some of its rows.

    Stock's older top-k kernels find a row's request by its place, which would now be wrong. They
    are never chosen for a share, and without their inputs they could only fail.
    """
    whole = {field: getattr(batch, field) for field in ROW_FIELDS}
    return dataclasses.replace(
        batch,
        **{field: tensor[rows] for field, tensor in whole.items() if tensor is not None},
        indexer_k_start_end=tuple(bounds[rows] for bounds in batch.indexer_k_start_end),
        cu_seqlens_q=None,
        page_table_1=None,
    )


def _select_rows(
    select: Select,
    queries: torch.Tensor,
    weights: torch.Tensor,
    own: RoutedMetadata,
    like: torch.Tensor,
) -> torch.Tensor:
    """Return the selection of the rows that `own` was cut to."""
    rows = own.batch_rows
    assert rows is not None
    own_queries = queries.view(torch.uint8).index_select(0, rows).view(queries.dtype)
    selection = like.new_empty(len(rows), like.shape[1])
    select(own_queries, weights.index_select(0, rows), own, selection)
    return selection


def _rescore(
    select: Select,
    queries: torch.Tensor,
    weights: torch.Tensor,
    metadata: RoutedMetadata,
    result: torch.Tensor,
    rows: list[int],
) -> list[Comparison]:
    """Select here for rows that came from other ranks. This also shows that their slots agree."""
    index = torch.tensor(rows, device=result.device)
    sample = metadata.changed(
        attn_metadata=_cut(metadata.attn_metadata, index),
        batch_rows=index,
        selecting=metadata.selecting._replace(checks=None),
    )
    expected = _select_rows(select, queries, weights, sample, result)
    name = f"layer {metadata.selecting.layer_id} selection of another rank"
    return [compare(metadata.selecting.place, name, expected, result[index])]
