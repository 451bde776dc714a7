"""Grouped-query attention to the blocks of tokens that each row has selected.

Hopper has three kernels, which differ in who shares the reading of a block:

- by block: all rows that selected it. This is for prefill with MiniMax's blocks of 128 tokens.
- by union: neighbouring rows. This is for prefill with other blocks, such as Qwen's of 4 tokens.
- by row: nobody. This is for decode, and for the rows whose neighbours select other blocks.
"""

from __future__ import annotations

import torch

from nsa_plugin.kernels.block_sparse import (
    attention_batch,
    attention_by_block,
    attention_by_row,
    attention_by_union,
    attention_portable,
)
from nsa_plugin.kernels.block_sparse.attention_inputs import Attending
from nsa_plugin.kernels.common import cuda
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
        tokens, or of as many as its table holds. Later tokens, and pages that it does not own, may
        hold anything, NaN included.
    block_size: the tokens in a block. It divides `page_size`.
    table_rows: [requests], like `seq_lens`: each request's row of `page_table`, if not its own.
    token_table: `page_table` holds the slot of each token, like SGLang's `req_to_token`. Only the
        entry of a block's first token is read. The block is skipped unless that is a multiple of
        `block_size`, and its other tokens must lie in the following slots.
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

    if not out.numel():
        return out
    if cuda.is_hopper(q.device):
        attend_on_hopper(inputs, invariant, gathered, out)
    else:
        attention_portable.attend(inputs, gathered, out)
    return out


def attend_on_hopper(
    inputs: Attending, invariant: bool, gathered: torch.Tensor | None, out: torch.Tensor
) -> None:
    """Choose among the kernels by shapes alone, so that the host never waits for the GPU."""
    batch = attention_batch.pack(inputs, gathered, out)
    if block_plan := attention_by_block.choose_plan(inputs, invariant):
        attention_by_block.run_plan(block_plan, inputs, batch)
        return
    unions = None
    if not invariant and (union_plan := attention_by_union.choose_plan(inputs)):
        unions = attention_by_union.run_plan(union_plan, inputs, batch)
    row_plan = attention_by_row.choose_plan(inputs, invariant)
    attention_by_row.run_plan(row_plan, inputs, batch, unions)


def load_kernels(group: int, width: int, fp8: bool, block_size: int, device: torch.device) -> None:
    """Compile all that a model's batches can need on Hopper, with `group` heads to a KV head."""
    if not cuda.is_hopper(device):
        return
    attention_by_row.load(attention_by_row.choose_variant(width, fp8, group), device)
    if (width, block_size) == (attention_by_block.WIDTH, attention_by_block.BLOCK_SIZE):
        attention_by_block.load(fp8, device)
    attention_by_union.load(width, fp8, device)
