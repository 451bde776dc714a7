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
    launching.chained = lambda device: {"CHAINED": True, "launch_pdl": True}

    from nsa_plugin.kernels.attention import paged_decode
    from nsa_plugin.testing.cases import (
        compress,
        indexer,
        masked,
        metadata,
        select,
        softmax,
        sparse_mla,
        topk,
    )
    from nsa_plugin.testing.registry import OPS

    for module in (compress, indexer, masked, metadata, select, softmax, sparse_mla, topk):
        for name in dir(module):
            if name.startswith(("expect_", "check_")) or name in ("verify_metadata", "confirm"):
                setattr(module, name, lambda *args: None)  # nothing runs, so nothing is right

    every = {case.name: case for case in metadata.CASES if case.op == "build_metadata"}
    cases = [every[name] for name in ("ragged draft-extend", "three backends")]
    cases += [
        c
        for c in metadata.CASES
        if c.op == "copy_metadata" and c.name in ("three backends", "no requests")
    ]
    cases += [
        c for c in compress.CASES if "decode" in c.name or "indexer" in c.name or "128, r" in c.name
    ]
    cases += [c for c in select.CASES + softmax.CASES if c.name.startswith(("K and", "3 r", "bf"))]
    cases += [c for c in masked.CASES + sparse_mla.CASES if c.name.startswith(("strid", "int64"))]
    cases += [c for c in topk.CASES + indexer.CASES if c.name.startswith(("slots o", "off", "5 t"))]
    for case in cases:
        case.run(OPS[case.op].kernel(), "cpu")
    ints, halves = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.bfloat16)
    fold = (ints, ints, halves, ints, ints, ints, halves, 8, 1024, 99, 8, 1, 4096, 64, 4, 512, True)
    merge = (halves, torch.zeros(1), ints, halves, 8, 8, 64, 4, 4, 128, True)
    compile_only(paged_decode._fold_kernel, (1,), None, *fold)
    compile_only(paged_decode._merge_kernel, (1,), None, *merge)
    print(*sorted({kernel.name for kernel in COMPILED if kernel.asm["cubin"]} | cuda_kernels()))


def cuda_kernels():
    from nsa_plugin.kernels.attention import masked, sparse_mla
    from nsa_plugin.kernels.common.cuda import compile_for_hopper
    from nsa_plugin.kernels.select import topk

    builds = [(masked.SOURCE, masked.constants_for(*widths)) for widths in masked.KEYS_PER_TILE]
    builds += [(sparse_mla.SOURCE, {"FP8": f, "HEADS": h}) for f in (0, 1) for h in (8, 16)]
    builds += [(topk.SOURCE, {"THREADS": threads}) for threads in topk.THREADS]
    cubins = [compile_for_hopper(source, **constants) for source, constants in builds]
    return {name.decode() for cubin in cubins for name in re.findall(rb"\.text\.(\w+)", cubin)}


if __name__ == "__main__":
    main()
