"""Every op, once. `nsa-plugin check` and the tests read this list. It imports no kernel."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nsa_plugin.check.cases.case import Case


@dataclass(frozen=True)
class Op:
    name: str
    module: str
    """Where it is defined, under `nsa_plugin.kernels`."""
    cases_module: str
    """Where its cases are, under `nsa_plugin.check.cases`."""
    device_kernels: tuple[str, ...]
    """What it launches, for the compile test and the sanitizer."""
    stock: str | None = None
    """The function of `nsa_plugin.check.standin` that does the same by SGLang's kernels."""
    needs_flashinfer: bool = False
    """FlashInfer also needs a GPU."""

    def kernel(self) -> Callable:
        return pkgutil.resolve_name(f"nsa_plugin.kernels.{self.module}:{self.name}")

    def has_hopper_kernels(self) -> bool:
        """Triton's kernels are private functions, and those in CUDA C++ are not."""
        return any(not name.startswith("_") for name in self.device_kernels)

    def stock_kernel(self) -> Callable:
        return pkgutil.resolve_name(f"nsa_plugin.check.standin:{self.stock}")

    def cases(self) -> list[Case]:
        cases = import_module(f"nsa_plugin.check.cases.{self.cases_module}").CASES
        return [case for case in cases if case.op == self.name]


_SOFTMAX_KERNELS = ("_reduce_kernel", "_write_kernel")
_PRODUCT_KERNELS = ("_product_kernel", "_add_parts_kernel")
_SELECTION_KERNELS = ("block_scores_kernel", "best_blocks_kernel", "_portable_block_scores_kernel")
_OPS = (
    Op(
        "build_metadata",
        "metadata.build",
        "metadata",
        ("_build_kernel",),
        stock="stock_build_metadata",
    ),
    Op("copy_metadata", "metadata.copy", "metadata", ("_copy_kernel",)),
    Op(
        "build_window_metadata",
        "metadata.v4_metadata",
        "v4_metadata",
        ("_v4_metadata_kernel",),
    ),
    Op(
        "clear_rejected_drafts",
        "metadata.rejected",
        "v4_metadata",
        ("_clear_rejected_kernel",),
    ),
    Op("compress_attention", "compress.ops", "compress", ("_plan_kernel", "_compress_kernel")),
    Op(
        "compress_into_cache",
        "compress.ops",
        "compress",
        ("_compress_kernel",),
        stock="stock_compress_into_cache",
    ),
    Op("block_maxima", "select.blocks", "blocks", ("_block_maxima_kernel",)),
    Op("gather_blocks", "select.blocks", "blocks", ("_gather_blocks_kernel",)),
    Op("gather_kv_pages", "select.pages", "select", ("_gather_kernel",)),
    Op("gather_kv_slots", "select.slots", "select", ("_slots_kernel",)),
    Op("select_topk", "select.topk", "topk", ("topk_kernel", "_portable_topk_kernel")),
    Op(
        "fp4_index_scores",
        "select.fp4_scores",
        "fp4_scores",
        ("fp4_scores_kernel", "_portable_fp4_scores_kernel"),
    ),
    Op("select_blocks", "block_sparse.selection", "block_selection", _SELECTION_KERNELS),
    Op("select_pooled_blocks", "block_sparse.selection", "block_selection", _SELECTION_KERNELS),
    Op("index_queries", "select.indexer", "indexer", ("_index_queries_kernel",)),
    Op("store_index_keys", "select.indexer", "indexer", ("_index_keys_kernel",)),
    Op(
        "SparsePagedDecode",
        "attention.paged_decode",
        "paged_decode",
        ("_fold_kernel", "_merge_kernel"),
        needs_flashinfer=True,
    ),
    Op(
        "sparse_mla_attention",
        "attention.sparse_mla",
        "sparse_mla",
        ("sparse_mla_kernel", "_portable_sparse_kernel"),
    ),
    Op(
        "window_sparse_attention",
        "attention.window",
        "window",
        ("window_kernel", "_portable_window_kernel"),
    ),
    Op(
        "window_prefill_attention",
        "attention.v4_prefill",
        "window",
        ("union_kernel", "band_kernel", "_portable_window_kernel"),
    ),
    Op(
        "block_sparse_attention",
        "block_sparse.attention",
        "block_sparse_attention",
        (
            *("gather_pairs_kernel", "count_pairs_kernel", "place_bins_kernel"),
            *("list_pairs_kernel", "by_block_kernel", "merge_blocks_kernel"),
            *("list_union_kernel", "by_union_kernel", "by_row_kernel"),
            "_portable_block_sparse_kernel",
        ),
    ),
    Op("store_fp8_kv", "attention.store", "sparse_mla", ("_store_kernel",)),
    Op(
        "masked_attention",
        "attention.masked",
        "masked",
        ("mask_kernel", "masked_kernel", "_portable_masked_kernel"),
    ),
    Op("read_kv", "attention.read", "exchange", ("_read_kernel",)),
    Op("pack_queries", "attention.exchange", "exchange", ("_pack_kernel",)),
    Op("cut_rows", "attention.parts", "parts", ("_cut_kernel",)),
    Op("merge_parts", "attention.parts", "parts", ("_merge_parts_kernel",)),
    Op("invariant_matmul", "invariant.matmul", "invariant", _PRODUCT_KERNELS),
    Op("invariant_fp8_matmul", "invariant.matmul", "invariant", _PRODUCT_KERNELS),
    Op(
        "invariant_fp4_experts",
        "invariant.fp4_experts",
        "invariant",
        ("fp4_experts_kernel", "_portable_fp4_experts_kernel"),
    ),
    Op("invariant_rms_norm", "invariant.norm", "invariant", ("_rms_norm_kernel",)),
    Op(
        "invariant_attention",
        "invariant.attention",
        "dense_attention",
        ("_dense_parts_kernel", "_merge_dense_parts_kernel"),
    ),
    Op("softmax", "softmax", "softmax", _SOFTMAX_KERNELS),
    Op("log_softmax", "softmax", "softmax", _SOFTMAX_KERNELS),
    Op("softmax_and_logsoftmax", "softmax", "softmax", _SOFTMAX_KERNELS),
)
OPS = {op.name: op for op in _OPS}


def all_cases() -> list[Case]:
    return [case for op in OPS.values() for case in op.cases()]


def device_kernels() -> list[str]:
    return sorted({name for op in OPS.values() for name in op.device_kernels})
