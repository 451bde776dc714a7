"""Selecting the blocks that each row attends to, straight from an indexer's paged keys."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.block_sparse import selection_hopper, selection_portable
from nsa_plugin.kernels.block_sparse.selection_inputs import Selecting
from nsa_plugin.kernels.common import cuda
from nsa_plugin.kernels.common.checks import INT32, check_tensor, claim_outputs
from nsa_plugin.kernels.common.operators import operator


@operator(lambda q, k, **_: q.new_empty(q.shape[1], q.shape[0], k, dtype=torch.int32))
def select_blocks(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    k: int,
    *,
    page_size: int,
    first_blocks: int = 0,
    last_blocks: int = 1,
    positions: torch.Tensor | None = None,
    table_rows: torch.Tensor | None = None,
    token_table: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return k blocks of 128 tokens for each head and row, by MiniMax-M3's rule.

    A block scores the largest product of the query with one of its keys. Of the blocks up to the
    row's own, the first `first_blocks` and the last `last_blocks` are always selected, and the
    best of the others make up the k. The row's own block is among the last, so at least 1.

    q: [rows, heads, 128] bf16, with rows and heads strided, and aligned to 16 bytes.
    keys: [slots, 1, 128] bf16 or e4m3, strided and aligned likewise. A key that does not lie
        within them counts as zeros. Keys that a row does not see may hold anything, NaN included.
    page_table, cu_rows, seq_lens, table_rows: as for `block_sparse_attention`. The scratch memory
        follows the table's width, so leave out columns that no request reaches.
    page_size: the tokens in a page, a multiple of 128.
    positions: [rows] int32 or int64. Each row's position, if the rows are not their request's last
        tokens. One past the request's length counts as its last.
    token_table: `page_table` holds the slot of each token, like SGLang's `req_to_token`. A page's
        slots must be consecutive, since only the entry of its first token is read.
    out: [heads, rows, k] int32, with heads and rows strided.

    Blocks come in ascending order, and then -1. A row with a negative position has none, nor has
    one that no request owns. Ties go to the lower block, and a product that is NaN counts as -inf.
    A row's selection depends only on its query, its position and its keys.
    """
    inputs = Selecting(
        *(q, keys, page_table, cu_rows, seq_lens, positions, table_rows, k, page_size, token_table),
        pooled=False,
        first_blocks=first_blocks,
        last_blocks=last_blocks,
    )
    return _select(inputs, out)


@operator(lambda q, k, **_: q.new_empty(1, q.shape[0], k + 1, dtype=torch.int32))
def select_pooled_blocks(
    q: torch.Tensor,
    keys: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    k: int,
    *,
    page_size: int,
    block_size: int = 4,
    positions: torch.Tensor | None = None,
    table_rows: torch.Tensor | None = None,
    token_table: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each row's k best complete blocks and its unfinished one, by Qwen's rule.

    A block has one pooled key, and scores the sum over the heads of max(0, q · key). It competes
    if its last token is not after the row's position.

    q: [rows, 4, 128] bf16 or e4m3, with rows and heads strided, and aligned to 16 bytes.
    keys: [slots / block_size, 1, 128], of the same type. A block's key lies at its first token's
        slot divided by `block_size`.
    page_size: the tokens in a page, a multiple of 8 blocks.
    block_size: the tokens in a block, at least 4.
    out: [1, rows, k + 1] int32, with rows strided. Expand it to the number of KV heads.

    The first k columns hold complete blocks in ascending order, and then -1. The last holds the
    row's own block, or -1 if that is complete. All else is as for `select_blocks`.
    """
    inputs = Selecting(
        *(q, keys, page_table, cu_rows, seq_lens, positions, table_rows, k, page_size, token_table),
        pooled=True,
        block_size=block_size,
    )
    return _select(inputs, out)


def _select(inputs: Selecting, out: torch.Tensor | None) -> torch.Tensor:
    inputs.check()
    q = inputs.q
    shape = (inputs.selections, q.shape[0], inputs.k + inputs.pooled)
    if out is None:
        out = q.new_empty(shape, dtype=torch.int32)
    else:
        check_tensor("out", out, shape, INT32, q.device, strided=True)
        claim_outputs({"out": out}, inputs.tensors())

    if not (out.numel() and inputs.seq_lens.numel() and inputs.page_table.numel()):
        return out.fill_(-1)
    if cuda.is_hopper(q.device):
        selection_hopper.select(inputs, out)
    else:
        selection_portable.select(inputs, out)
    return out
