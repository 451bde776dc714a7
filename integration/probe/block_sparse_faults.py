"""Hazards for MiniMax's and Qwen's servers, each on while its word is among the probe's switches.

"block": each row that leaves out any block gets one of those in the place of its first.
"nan": emptying the prefix cache fills the sparse layers' keys, values and index keys with NaN.
"pause": the scheduler stops after its next batch, and creates the file `<switches>.paused`.
"scores": ranks that make the same selection split its rows.
"""

import os
import time
from pathlib import Path

import torch

SERVING = "nsa_plugin.serving.block_sparse"
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def plant(around, switches):
    is_wrong = torch.zeros((), dtype=torch.bool, device="cuda")  # graphs read it at each replay

    def run_batch(original, *args, **kwargs):
        with torch.inference_mode():
            is_wrong.fill_("block" in switches())
        result = original(*args, **kwargs)
        while "pause" in switches():
            Path(os.environ["PROBE_SWITCHES"] + ".paused").touch()
            time.sleep(0.02)
        return result

    def flush_cache(original, scheduler, *args, **kwargs):
        was_idle = original(scheduler, *args, **kwargs)
        if was_idle and "nan" in switches():
            fill_with_nan(scheduler.tp_worker.model_runner.token_to_kv_pool)
        return was_idle

    def select_rows(original, *args, **kwargs):
        blocks = original(*args, **kwargs)
        blocks[..., 0] = torch.where(is_wrong, another_block(blocks), blocks[..., 0])
        return blocks

    around(f"{SCHEDULER}.run_batch", run_batch)
    around(f"{SCHEDULER}.flush_cache", flush_cache)
    around(f"{SERVING}.sparse.BlockSparse.select_rows", select_rows)
    around(f"{SERVING}.split.SplitBlocks.wins", lambda *_, **__: "scores" in switches())


def another_block(blocks):
    """Return the lowest block that each row leaves out, or its first if it leaves out none."""
    ordered = blocks.masked_fill(blocks < 0, 2**30).sort().values
    columns = torch.arange(blocks.shape[-1], device=blocks.device)
    lowest = (ordered == columns).sum(-1).to(blocks.dtype)
    return torch.where(lowest < blocks.amax(-1), lowest, blocks[..., 0])


@torch.inference_mode()
def fill_with_nan(pool):
    """Bytes of 255 are NaN in bf16 and in FP8."""
    torch.cuda.synchronize()
    for buffer in sparse_buffers(pool):
        buffer.view(torch.uint8).fill_(255)
    torch.cuda.synchronize()
    print("the probe filled the caches with NaN", flush=True)


def sparse_buffers(pool):
    if hasattr(pool, "qsa_compressed_k_buffer_pool"):
        main = pool.full_kv_pool
        return [*main.k_buffer, *main.v_buffer, *pool.qsa_compressed_k_buffer_pool]
    main, layers = pool.main_pool, pool.sparse_layer_id_mapping
    values = [buffers[layer] for layer in layers for buffers in (main.k_buffer, main.v_buffer)]
    return [*values, *pool.index_k_pool.k_buffer]
