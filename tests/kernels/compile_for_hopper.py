"""Compile every kernel for an H100 without one. The interpreter accepts more than the compiler."""

import os
import re
from types import SimpleNamespace
from unittest.mock import MagicMock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from nsa_plugin.kernels.common import launch as launching

_COMPRESS = (
    "ratio 4, ragged prefill, then decode",
    "ratio 4, indexer head, chunks",
    "ratio 128, prefill, then decode",
    "ratio 128, rollback",
)
VARIANTS = {
    "build_metadata": ("ragged draft-extend", "three backends"),
    "copy_metadata": ("three backends", "no requests"),
    "build_window_metadata": ("decode", "verify", "the draft's steps", "V4.1's verify"),
    "block_maxima": ("long rows",),
    "gather_blocks": ("long rows",),
    "clear_rejected_drafts": ("around the ring's end",),
    "compress_attention": _COMPRESS,
    "compress_into_cache": (*_COMPRESS, *(f"{name}, invariant" for name in _COMPRESS[1:3])),
    "gather_kv_pages": ("K and V tables",),
    "gather_kv_slots": ("3 rows, k = 2048",),
    "invariant_matmul": ("a router, in parts side by side", "many tiles, with the parts in turn"),
    "invariant_fp8_matmul": ("blocks of 32, in two parts",),
    "invariant_fp4_experts": ("blocks of 48, with gains",),
    "invariant_rms_norm": ("with a residual",),
    "invariant_attention": ("decode in a graph", "draft rows, FP8"),
    "softmax": ("bfloat16",),
    "log_softmax": ("bfloat16",),
    "softmax_and_logsoftmax": ("bfloat16",),
    "masked_attention": (
        "strided arguments, and padding rows, V3.2",
        "strided arguments, and padding rows, GLM",
        "sinks, and padding rows, GLM",
    ),
    "sparse_mla_attention": (
        "strided arguments, bf16",
        "strided arguments, FP8",
        "strided arguments, no RoPE",
        "sinks, 4 heads, strided arguments, bf16",
    ),
    "window_sparse_attention": (
        "a request of 3 tokens",
        "one head and one entry",
    ),
    "block_sparse_attention": ("MiniMax, no blocks", "Qwen, draft rows, FP8"),
    "store_fp8_kv": ("int64 slots",),
    "select_topk": ("slots of named rows", "offsets"),
    "fp4_index_scores": ("float32 weights", "one block"),
    "select_blocks": ("decode as served, FP8",),
    "select_pooled_blocks": ("rows with positions of their own",),
    "read_kv": ("13 tokens, bf16", "13 tokens, FP8", "13 tokens, no RoPE"),
    "pack_queries": ("19 rows for 2 ranks", "no RoPE"),
    "cut_rows": ("3 rows of 64 heads", "a row filled up to 3"),
    "merge_parts": ("base 2",),
    "index_queries": ("5 tokens of 64 heads",),
    "store_index_keys": ("slots outside the cache",),
}
"""For each op, the conformance cases whose launches are compiled. An unknown name is an error."""

COMPILED = []


def compile_only(kernel, grid, device, *args, **named):
    COMPILED.append(kernel.warmup(*args, grid=grid, **named))
    if COMPILED[-1].name == "_plan_kernel":
        args[3].zero_()  # the cases use the plan's rows as indices
    return MagicMock(metadata=COMPILED[-1].metadata)


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    launching.launch = compile_only
    launching.pdl_options = lambda device: {"PDL": True, "launch_pdl": True}

    from nsa_plugin.check.cases import (
        block_selection,
        block_sparse_attention,
        blocks,
        compress,
        dense_attention,
        exchange,
        fp4_scores,
        indexer,
        invariant,
        masked,
        metadata,
        parts,
        select,
        softmax,
        sparse_mla,
        topk,
        v4_metadata,
        window,
    )
    from nsa_plugin.kernels.attention import paged_decode
    from nsa_plugin.kernels.registry import OPS

    modules = (compress, exchange, indexer, masked, metadata, select, softmax, sparse_mla, topk)
    modules += (block_selection, block_sparse_attention, blocks, fp4_scores, parts, window)
    for module in (*modules, dense_attention, invariant, v4_metadata):
        for name in dir(module):
            if name.startswith(("expect_", "check_")) or name in ("verify_metadata", "confirm"):
                setattr(module, name, lambda *args: None)  # nothing runs, so nothing is right

    for op, names in VARIANTS.items():
        cases = {case.name: case for case in OPS[op].cases()}
        for name in names:
            cases[name].run(OPS[op].kernel(), "cpu")
    ints, halves = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.bfloat16)
    fold = (ints, ints, halves, ints, ints, ints, halves, 8, 1024, 99, 8, 1, 4096, 64, 4, 512, True)
    merge = (halves, torch.zeros(1), ints, halves, 8, 8, 64, 4, 4, 128, True)
    compile_only(paged_decode._fold_kernel, (1,), None, *fold)
    compile_only(paged_decode._merge_kernel, (1,), None, *merge)
    print(*sorted({kernel.name for kernel in COMPILED if kernel.asm["cubin"]} | cuda_kernels()))


def cuda_kernels():
    from nsa_plugin.kernels.common.cuda import compile_for_hopper
    from tests.kernels.cuda_variants import cuda_variants

    cubins = [compile_for_hopper(source, **constants) for source, constants in cuda_variants()]
    return {name.decode() for cubin in cubins for name in re.findall(rb"\.text\.(\w+)", cubin)}


if __name__ == "__main__":
    main()
