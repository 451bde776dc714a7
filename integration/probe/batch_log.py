"""The probe's record of every prefill batch, from SGLang's scheduler and apart from the plugin."""

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
BATCHES = []
is_mixed = False
"""Whether the batch that is running has both prefill and decode rows."""


def plant(around):
    around(f"{SCHEDULER}.run_batch", note)
    around(f"{SCHEDULER}.get_internal_state", report)


def note(original, scheduler, batch, *args, **kwargs):
    global is_mixed
    is_mixed = batch.forward_mode.is_mixed()
    if not batch.forward_mode.is_extend():
        return original(scheduler, batch, *args, **kwargs)
    facts = {
        "is_mixed": is_mixed,
        "cached": list(map(int, batch.prefix_lens)),
        "new": list(map(int, batch.extend_lens)),
        "has_image": any(request.multimodal_inputs is not None for request in batch.reqs),
        "others_decoding": sum(not request.finished() for request in scheduler.running_batch.reqs),
    }
    result = original(scheduler, batch, *args, **kwargs)
    BATCHES.append(facts | {"in_graph": bool(result.can_run_cuda_graph)})
    return result


def report(original, *args):
    reply = original(*args)
    reply.internal_state["prefill_batches"] = list(BATCHES)
    return reply
