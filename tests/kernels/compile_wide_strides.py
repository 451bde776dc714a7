"""Compile for rows that are 2**32 elements apart, and print the type that each stride gets."""

import json
import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from nsa_plugin.kernels.common import launch as launching

TYPES = {}


def compile_only(kernel, grid, device, **named):
    signature = kernel.warmup(grid=grid, **named).src.signature
    TYPES[kernel.__name__] = {name: signature[name] for name in named if name.endswith("_stride")}


def far_apart(*shape, dtype=torch.bfloat16):
    """A single row needs no memory for its stride."""
    row = torch.zeros(1, *shape, dtype=dtype)
    return row.as_strided(row.shape, (2**32, *row.stride()[1:]))


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    launching.launch = compile_only

    from nsa_plugin import select_topk, sparse_mla_attention, store_fp8_kv

    one, cache = torch.ones(1, dtype=torch.int32), torch.zeros(2, 656, dtype=torch.uint8)
    store_fp8_kv(far_apart(512), far_apart(64), cache, one)
    slots, out = far_apart(4, dtype=torch.int32), far_apart(2, dtype=torch.int32)
    sparse_mla_attention(far_apart(1, 512), far_apart(1, 64), cache, slots, 0.1)
    select_topk(far_apart(8, dtype=torch.float32), one, 2, page_table=slots, out=out)
    print(json.dumps(TYPES))


if __name__ == "__main__":
    main()
