"""Grouped-query attention to the blocks of tokens that each row has selected."""

from __future__ import annotations

import torch

from nsa_plugin.kernels.block_sparse import attention_portable
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common.checks import (
    BF16,
    INT32,
    check_aligned,
    check_tensor,
    claim_outputs,
)
from nsa_plugin.kernels.common.operators import operator


@operator(lambda q, **_: q.new_empty(q.shape), mutates=("gathered",))
def block_sparse_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    blocks: torch.Tensor,
    page_table: torch.Tensor,
    cu_rows: torch.Tensor | None,
    seq_lens: torch.Tensor,
    scale: float,
    *,
    block_size: int,
    page_size: int,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    table_rows: torch.Tensor | None = None,
    token_table: bool = False,
    invariant: bool = False,
    gathered: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each row's attention to the tokens of its blocks, up to its own position.

    q, out: [rows, heads, 128 or 256] bf16, with rows and heads strided, and aligned to 16 bytes.
    k_cache, v_cache: [slots, kv_heads, width] bf16 or e4m3, strided and aligned likewise. Their
        values are multiplied by `k_scale` and `v_scale`. Neighbouring heads share a KV head.
    blocks: [kv_heads, rows, n] int32, with heads and rows strided. These are distinct block
        numbers within the row's request, in any order. One that is negative, that starts after the
        row's position, or that does not lie within the caches is skipped.
    page_table: [requests, pages] int32, with any row stride.
    cu_rows: [requests + 1] int32 or int64, ascending. Request r owns the rows from `cu_rows[r]` up
        to `cu_rows[r + 1]`. With None, each request has `rows / requests` consecutive rows.
    seq_lens: [requests] int32 or int64, with any stride. A request's rows are the last of so many
        tokens. Later tokens, and pages that it does not own, may hold anything, NaN included.
    block_size: the tokens in a block. It divides `page_size`.
    table_rows: [requests], like `seq_lens`: each request's row of `page_table`, if not its own.
    token_table: `page_table` holds the slot of each token, like SGLang's `req_to_token`. A block's
        slots must be consecutive, since only the entry of its first token is read.
    invariant: a row's bits then depend only on its query, its list of blocks and their tokens, and
        not on the batch or on the row's place in it. That can cost time.
    gathered: [kv_heads, rows, n] int32. It receives the first slot of each block, as the kernel
        gathered it from `page_table`, or -1 for a block that it skipped.

    A row with nothing to attend to gives zeros, as does one that no request owns.
    """
    inputs = Attending(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        blocks=blocks,
        page_table=page_table,
        cu_rows=cu_rows,
        seq_lens=seq_lens,
        table_rows=table_rows,
        scale=scale,
        k_scale=k_scale,
        v_scale=v_scale,
        block_size=block_size,
        page_size=page_size,
        token_table=token_table,
    )
    inputs.check()
    outputs = {}
    if gathered is not None:
        check_tensor("gathered", gathered, blocks.shape, INT32, q.device)
        outputs["gathered"] = gathered
    if out is None:
        out = q.new_empty(q.shape)
    else:
        check_tensor("out", out, q.shape, BF16, q.device, strided=True)
        check_aligned("out", out, 16)
        outputs["out"] = out
    if outputs:
        claim_outputs(outputs, inputs.tensors())

    if out.numel():
        attention_portable.attend(inputs, gathered, out)
    return out
