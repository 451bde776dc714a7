"""`nsa-plugin demo`: speculative decoding through the plugin's kernels, every replay verified."""

from __future__ import annotations

import importlib.util
import random
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from nsa_plugin.check.arena import Arena
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.kernels.metadata.build import build_metadata
from nsa_plugin.local_server.server import FP8, Server, eagle
from nsa_plugin.local_server.tiny_model import write_tiny_model
from nsa_plugin.metadata import Metadata, Mode
from nsa_plugin.verify.metadata import ExpectedMetadata, verify_metadata
from nsa_plugin.verify.replays import ReplayVerifier
from nsa_plugin.verify.report import VerificationError

STEPS = 3


def run() -> int:
    with tempfile.TemporaryDirectory(prefix="nsa-plugin-demo-") as scratch:
        if not torch.cuda.is_available():
            print("No GPU: running the same kernels and verifier in Triton's interpreter,")
            print("on a speculative decoding trace. No model is served.\n")
            return _trace(Path(scratch), "cpu")
        if importlib.util.find_spec("sglang") is None:
            print("SGLang is not installed (it is this package's sglang extra): running the")
            print("kernels and verifier on a speculative decoding trace. No model is served.\n")
            return _trace(Path(scratch), "cuda")
        return _serve(Path(scratch))


def _summarise(replays: int, verified: Mapping[str, int]) -> int:
    kinds = ", ".join(f"{count} {kind}" for kind, count in verified.items())
    print(f"\nVerified {sum(verified.values())} of {replays} replays: {kinds}.")
    return 0 if 0 < replays == sum(verified.values()) else 1


def _serve(scratch: Path) -> int:
    print(f"Starting SGLang on {torch.cuda.get_device_name()}: a tiny random DeepSeek-V3.2,")
    print("with the fast kernels, EAGLE and the verifier.")
    print("A first start compiles kernels for some minutes.", flush=True)
    model = write_tiny_model(scratch / "model", heads=16)
    flags = f"--attention-backend nsa_plugin {FP8} {eagle(STEPS)}"
    with Server(model, scratch / "server.log", flags, {"NSA_PLUGIN_VERIFY": "1"}) as server:
        prompts = ["Sparse attention", "Every replay is", "A longer prompt. " * 300]
        sampling = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}
        replies = server.request("/generate", {"text": prompts, "sampling_params": sampling})
        print(*re.findall(r"nsa_plugin active.*(?:\n  .*)*", server.output()))
        print("The weights are random, and so is the text:")
        for prompt, reply in zip(prompts, replies, strict=True):
            print(f"  {prompt[:16]!r} -> {reply['text']!r}")
        status = server.state()["nsa_plugin"]
    return _summarise(status["replays"], status["verified"])


def _trace(scratch: Path, device: str) -> int:
    """Three requests in graphs for four, through EAGLE rounds that accept varying drafts."""
    width, draft_tokens, dice = 4096, STEPS + 1, random.Random(0)
    req_to_token = shuffled_pool(Arena(device), 4, width)
    requests = torch.tensor([3, 1, 2, 0], device=device)
    graphs = {
        kind: [Metadata.allocate(mode, 4, width, 64, draft_tokens, device=device) for _ in backends]
        for kind, mode, backends in (
            ("draft", Mode.DECODE, range(STEPS - 1)),
            ("target_verify", Mode.TARGET_VERIFY, range(1)),
            ("draft_extend", Mode.DRAFT_EXTEND, range(1)),
        )
    }
    verifier = ReplayVerifier(1, scratch)
    lengths = [58, 2040, 3000]
    for turn in range(1, 7):
        for kind, group in graphs.items():
            added = draft_tokens if kind == "draft_extend" else 0
            seq_lens = torch.tensor([length + added for length in lengths] + [1], device=device)
            batch = (seq_lens, requests, req_to_token, 2048)
            checks = [ExpectedMetadata(out, *batch, spare_rows=True).comparisons for out in group]
            build_metadata(group, *batch)
            verifier.expect(kind, kind, checks)
            verifier.after_replay()
        accepted = [dice.randint(1, draft_tokens) for _ in lengths]
        print(f"Round {turn}: lengths {lengths}, accepted {accepted}")
        lengths = [length + count for length, count in zip(lengths, accepted, strict=True)]

    group[0].page_table[5, 17] += 1
    try:
        verify_metadata(group[0], *batch)
    except VerificationError as error:
        print(f"\nWith one page-table entry corrupted on purpose, the verifier says:\n  {error}")
        return _summarise(verifier.replays, verifier.verified)
    print("The verifier missed a corrupted entry.")
    return 1
