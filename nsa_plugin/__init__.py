"""Fused, verifiable kernels for sparse attention, and the SGLang backend that uses them.

Names load on first use: SGLang imports this package in every process, selected or not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for type checkers alone; a test keeps it in step with `__all__`
    from nsa_plugin.kernels.attention.cache_rows import CacheRows as CacheRows
    from nsa_plugin.kernels.attention.masked import masked_attention as masked_attention
    from nsa_plugin.kernels.attention.paged_decode import SparsePagedDecode as SparsePagedDecode
    from nsa_plugin.kernels.attention.sparse_mla import sparse_mla_attention as sparse_mla_attention
    from nsa_plugin.kernels.attention.store import store_fp8_kv as store_fp8_kv
    from nsa_plugin.kernels.attention.v4_prefill import (
        window_prefill_attention as window_prefill_attention,
    )
    from nsa_plugin.kernels.attention.window import (
        window_sparse_attention as window_sparse_attention,
    )
    from nsa_plugin.kernels.block_sparse.attention import (
        block_sparse_attention as block_sparse_attention,
    )
    from nsa_plugin.kernels.block_sparse.selection import select_blocks as select_blocks
    from nsa_plugin.kernels.block_sparse.selection import (
        select_pooled_blocks as select_pooled_blocks,
    )
    from nsa_plugin.kernels.compress import compress_attention as compress_attention
    from nsa_plugin.kernels.compress.plan import CompressPlan as CompressPlan
    from nsa_plugin.kernels.compress.plan import plan_compress as plan_compress
    from nsa_plugin.kernels.metadata.build import build_metadata as build_metadata
    from nsa_plugin.kernels.metadata.copy import copy_metadata as copy_metadata
    from nsa_plugin.kernels.select.fp4_scores import fp4_index_scores as fp4_index_scores
    from nsa_plugin.kernels.select.pages import gather_kv_pages as gather_kv_pages
    from nsa_plugin.kernels.select.slots import gather_kv_slots as gather_kv_slots
    from nsa_plugin.kernels.select.topk import select_topk as select_topk
    from nsa_plugin.kernels.softmax import log_softmax as log_softmax
    from nsa_plugin.kernels.softmax import softmax as softmax
    from nsa_plugin.kernels.softmax import softmax_and_logsoftmax as softmax_and_logsoftmax
    from nsa_plugin.metadata import Metadata as Metadata
    from nsa_plugin.metadata import Mode as Mode
    from nsa_plugin.verify.metadata import verify_metadata as verify_metadata
    from nsa_plugin.verify.report import VerificationError as VerificationError

_MODULES = {
    "CacheRows": "kernels.attention.cache_rows",
    "masked_attention": "kernels.attention.masked",
    "SparsePagedDecode": "kernels.attention.paged_decode",
    "sparse_mla_attention": "kernels.attention.sparse_mla",
    "store_fp8_kv": "kernels.attention.store",
    "window_sparse_attention": "kernels.attention.window",
    "window_prefill_attention": "kernels.attention.v4_prefill",
    "block_sparse_attention": "kernels.block_sparse.attention",
    "select_blocks": "kernels.block_sparse.selection",
    "select_pooled_blocks": "kernels.block_sparse.selection",
    "compress_attention": "kernels.compress",
    "CompressPlan": "kernels.compress.plan",
    "plan_compress": "kernels.compress.plan",
    "build_metadata": "kernels.metadata.build",
    "copy_metadata": "kernels.metadata.copy",
    "fp4_index_scores": "kernels.select.fp4_scores",
    "gather_kv_pages": "kernels.select.pages",
    "gather_kv_slots": "kernels.select.slots",
    "select_topk": "kernels.select.topk",
    "log_softmax": "kernels.softmax",
    "softmax": "kernels.softmax",
    "softmax_and_logsoftmax": "kernels.softmax",
    "Metadata": "metadata",
    "Mode": "metadata",
    "verify_metadata": "verify.metadata",
    "VerificationError": "verify.report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
