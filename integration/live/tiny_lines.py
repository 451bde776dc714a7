"""SGLang's launch lines, changed only as far as a tiny model on a test's host needs."""

import re

from integration.cookbook import hopper_lines

PUBLISHED = {
    "glm-5.3": ("GLM-5.3", "--speculative-num-steps 5", "glm-5.3:16"),
    "v4-flash": ("DeepSeek-V4-Flash", "--tp 8 --moe-runner-backend marlin --spec", "v4-flash:16"),
    "v4-pro": ("DeepSeek-V4-Pro", "--speculative-num-steps 1", "v4-pro:32"),
    "v4.1": ("DeepSeek-V4.1-Flash-1214", "--enable-decoder-swa-bounded-replay", "v4.1-flash:16"),
}
"""A model, a part of its line, and the tiny model that gives each of two ranks as many heads."""

_DROPPED = (
    # The tiny tokenizer has no chat format.
    "reasoning-parser",
    "tool-call-parser",
    # `FOR_THE_HOST` and `for_the_model` replace these.
    "max-running-requests",
    "cuda-graph-max-bs-decode",
    "moe-runner-backend",
    "flashinfer-mxfp4-moe-precision",
)
FOR_THE_HOST = (
    # Ranks that share a GPU take seconds to capture each graph.
    "--max-running-requests 8 --cuda-graph-bs-decode 8 "
    # DeepGEMM would take minutes to compile the tiny shapes.
    "--fp8-gemm-backend triton "
    # Several servers share the cores, and the warm-up would send V4.1 a chat.
    "--sleep-on-idle --skip-server-warmup --random-seed 0"
)


def for_the_model(tiny):
    """Cap the KV pool, since the GPU is shared, and pick kernels that need no further library."""
    if tiny.startswith("glm"):
        return "--max-total-tokens 131072 --moe-runner-backend triton"
    flags = "--max-total-tokens 524288 --moe-runner-backend marlin"
    images = " --image-processor-backend pil --mm-attention-backend sdpa"
    return flags + images if tiny.startswith("v4.1") else flags


def shrunk(flags, dropped=()):
    """Return a line's flags for at most two ranks, without those that a tiny model cannot take."""
    flags = re.sub(rf"--({'|'.join((*_DROPPED, *dropped))}) \S+", "", flags)
    flags = re.sub(r"(--(tp|tp-size|ep-size|attn-dp-size)) (?!1\b)\d+", r"\1 2", flags)
    return " ".join(flags.split())


def on_two_ranks(model, part, dropped=()):
    """Return the flags and the variables of a model's first line that has `part`."""
    line = next(line for line in hopper_lines() if line.model == model and part in line.flags)
    return shrunk(line.flags, dropped), line.env


def published_line(kind):
    """Return the flags, the variables and the tiny model of one of `PUBLISHED`."""
    model, part, tiny = PUBLISHED[kind]
    flags, env = on_two_ranks(model, part)
    return f"{flags} {FOR_THE_HOST} {for_the_model(tiny)}", env, tiny
