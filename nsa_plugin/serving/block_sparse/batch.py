"""One batch of a block-sparse model, and the tables by which all of its layers find their keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from nsa_plugin.serving.batch import Batch

if TYPE_CHECKING:
    from nsa_plugin.serving.block_sparse.own_keys import OwnKeys
    from nsa_plugin.serving.block_sparse.sparse import BlockSparse
    from nsa_plugin.verify.block_rows import RawBatch


class Requests(NamedTuple):
    """Those of a batch that is no prefill, as stock holds them."""

    pool_rows: torch.Tensor
    """Their rows of `req_to_token`."""
    lengths: torch.Tensor
    rows_each: int = 1
    uncounted: int = 0
    """Each has so many tokens more than `lengths` says."""


class Tables(NamedTuple):
    """They are int32, and the ops take them as they are."""

    pages: torch.Tensor
    """[requests, pages]."""
    seq_lens: torch.Tensor
    cu_rows: torch.Tensor | None = None
    """With None, all requests have equally many rows."""
    positions: torch.Tensor | None = None
    """Each row's, if a request's rows are not simply its last."""


class BlockBatch(Batch):
    feature: BlockSparse | None = None
    """With None, stock serves the batch."""
    tables: Tables
    raw: RawBatch
    """What the verifier goes by. A graph's is taken anew before each replay."""
    own_keys: OwnKeys | None = None
    """It is set if the rows attend to the batch's own keys, and not to the cache."""
