"""For Hy4 and GigaChat4: faults that reach the decode graphs too, and a top-k for Hy4-flash.

Each fault is on while its word is among the probe's switches.
"slot": each row's second selected token is its first one again.
"sink": each head gets its neighbour's sink.
"exact" is no fault: stock's sparse attention then runs in float64, outside graphs.
"""

import torch

ATTENTION = "nsa_plugin.serving.dsa.attention"
BACKEND = "sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend"


def plant(around, switches):
    # Graphs read these at each replay.
    is_on = {word: torch.zeros((), dtype=torch.bool, device="cuda") for word in ("slot", "sink")}

    def run_batch(original, *args, **kwargs):
        with torch.inference_mode():
            for word, flag in is_on.items():
                flag.fill_(word in switches())
        return original(*args, **kwargs)

    def attend(original, *args, sinks, **options):
        """Both ops take the selection as their fourth argument."""
        selection = args[3].clone()
        selection[:, 1] = torch.where(is_on["slot"], selection[:, 0], selection[:, 1])
        if sinks is not None:
            sinks = torch.where(is_on["sink"], sinks.roll(1), sinks)
        return original(*args[:3], selection, *args[4:], sinks=sinks, **options)

    def attend_in_stock(original, backend, **call):
        return exact_attention(**call) if "exact" in switches() else original(backend, **call)

    around(f"{BACKEND}._forward_flashmla_sparse", attend_in_stock)
    around("sglang.srt.managers.scheduler.Scheduler.run_batch", run_batch)
    around(f"{ATTENTION}.gathered.sparse_mla_attention", attend)
    around(f"{ATTENTION}.masked.masked_attention", attend)
    around("flashinfer.top_k", lambda _, scores, count: scores.topk(count))
    around("flashinfer.topk.top_k_ragged_transform", top_k_within_lengths)


def exact_attention(q_all, kv_cache, page_table_1, sm_scale, attn_sink, **_):
    from nsa_plugin.reference.attention import sparse_mla_attention

    inputs = *q_all.split(512, 2), kv_cache.flatten(1), page_table_1, sm_scale
    return sparse_mla_attention(*inputs, sinks=attn_sink).to(q_all.dtype)


def top_k_within_lengths(_, scores, offsets, lengths, count, **__):
    """Hy4-flash's indexer calls FlashInfer's top-k, which each new host would have to compile."""
    is_past = torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]
    picked = scores.masked_fill(is_past, -torch.inf).topk(count).indices.int()
    return torch.where(picked < lengths[:, None], picked + offsets[:, None], -1)
