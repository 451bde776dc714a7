"""Argument checks for `Metadata` and the batch that it describes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nsa_plugin.kernels.common.checks import INDEX, INT32, check_apart, check_int, check_tensor
from nsa_plugin.metadata import Metadata, Mode


def check_metadata(name: str, value: Metadata | Sequence[Metadata]) -> list[Metadata]:
    """Return `value` as a list of well-formed `Metadata` that all have the same layout."""
    group = list(value) if isinstance(value, Sequence) else [value]
    if not group or not all(isinstance(item, Metadata) for item in group):
        raise ValueError(f"{name} must be a Metadata or a non-empty sequence of them")
    for index, item in enumerate(group):
        label = f"{name}[{index}]" if isinstance(value, Sequence) else name
        _check_buffers(label, item)
        check_same_layout(label, item, f"{name}[0]", group[0])
    return group


def check_same_layout(name: str, item: Metadata, model_name: str, model: Metadata) -> None:
    def layout(metadata: Metadata) -> dict[str, object]:
        return {
            "mode": metadata.mode,
            "page_size": metadata.page_size,
            "draft_tokens": metadata.rows_per_request,
            "device": str(metadata.cache_seqlens.device),
        } | {field: list(tensor.shape) for field, tensor in metadata.buffers().items()}

    ours, theirs = layout(item), layout(model)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise ValueError(
                f"{name}.{key} is {ours.get(key)}, but {model_name}.{key} is {theirs.get(key)}"
            )


def _check_buffers(name: str, metadata: Metadata) -> None:
    if not isinstance(metadata.mode, Mode):
        raise ValueError(f"{name}.mode must be a Mode, got {metadata.mode!r}")
    check_int(f"{name}.page_size", metadata.page_size, 1)
    check_int(f"{name}.draft_tokens", metadata.draft_tokens, 1)
    check_tensor(f"{name}.cache_seqlens", metadata.cache_seqlens, [None], INT32)
    rows, device = metadata.rows, metadata.cache_seqlens.device
    shapes: dict[str, list[int | None]] = {
        "cache_seqlens": [None],
        "cu_seqlens_k": [metadata.batch_size + 1],
        "seqlens_expanded": [rows],
        "sparse_seqlens": [rows],
        "sparse_cu_seqlens_k": [rows + 1],
        "page_table": [rows, None],
        "token_table": [rows, None],
        "indexer_schedule": [None, 2],
        "topk_plan": [rows + 1, 2],
        "flashmla_metadata": [None, None],
        "flashmla_num_splits": [rows + 1],
    }
    for field, tensor in metadata.buffers().items():
        check_tensor(f"{name}.{field}", tensor, shapes[field], INT32, device)
    if metadata.indexer_schedule is not None and len(metadata.indexer_schedule) < 2:
        raise ValueError(f"{name}.indexer_schedule must have at least two rows")


def check_outputs_apart(group: Sequence[Metadata], **inputs: torch.Tensor | None) -> None:
    """The kernels' programs read the inputs while others already write."""
    storages = {t.untyped_storage().data_ptr() for t in inputs.values() if t is not None}
    for item in group:
        for field, buffer in item.buffers().items():
            if buffer.untyped_storage().data_ptr() in storages:
                check_apart(f"out.{field}", buffer, **inputs)


def check_batch(
    out: Metadata,
    seq_lens: torch.Tensor,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    index_topk: int,
    extend_lens: torch.Tensor | None,
) -> None:
    """Check the inputs that `out` is to describe."""
    device = out.cache_seqlens.device
    check_tensor("seq_lens", seq_lens, [out.batch_size], INDEX, device)
    check_tensor("req_pool_indices", req_pool_indices, [out.batch_size], INDEX, device)
    check_tensor("req_to_token", req_to_token, [None, None], INT32, device, strided=True)
    check_int("index_topk", index_topk, 1)
    if extend_lens is not None:
        if out.mode is not Mode.DRAFT_EXTEND:
            raise ValueError(f"extend_lens is for Mode.DRAFT_EXTEND, but out is for {out.mode}")
        check_tensor("extend_lens", extend_lens, [out.batch_size], INDEX, device)
    capacity = out.page_table.shape[1] * out.page_size
    if out.token_table is not None:
        capacity = min(capacity, out.token_table.shape[1])
    if capacity < req_to_token.shape[1]:
        raise ValueError(
            f"req_to_token is {req_to_token.shape[1]} wide, but out's tables hold {capacity} "
            "tokens: allocate out with max_seq_len=req_to_token.shape[1]"
        )
