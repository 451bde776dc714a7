"""For Hy4 and GigaChat4: faults that reach the decode graphs too, and a top-k for Hy4-flash.

Each fault is on while its word is among the probe's switches.
"slot": each row's second selected token is its first one again.
"sink": each head gets its neighbour's sink.
"""

import torch

ATTENTION = "nsa_plugin.serving.dsa.attention"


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

    around("sglang.srt.managers.scheduler.Scheduler.run_batch", run_batch)
    around(f"{ATTENTION}.gathered.sparse_mla_attention", attend)
    around(f"{ATTENTION}.masked.masked_attention", attend)
    around("flashinfer.top_k", lambda _, scores, count: scores.topk(count))
    around("flashinfer.topk.top_k_ragged_transform", top_k_within_lengths)


def top_k_within_lengths(_, scores, offsets, lengths, count, **__):
    """Hy4-flash's indexer calls FlashInfer's top-k, which each new host would have to compile."""
    is_past = torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]
    picked = scores.masked_fill(is_past, -torch.inf).topk(count).indices.int()
    return torch.where(picked < lengths[:, None], picked + offsets[:, None], -1)
