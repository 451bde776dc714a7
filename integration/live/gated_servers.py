"""The cookbook's lines for Hy4, Hy4-flash and GigaChat4, on tiny models."""

import re
from pathlib import Path
from typing import NamedTuple

from integration.cookbook import hopper_lines
from integration.live.tiny_lines import FOR_THE_HOST, shrunk
from nsa_plugin.local_server.server import eagle

CHUNK, LARGE_GRAPH = 3072, 2560
"""A whole chunk is too large for that graph, and runs eagerly."""
_FOR_ALL = (
    f"{FOR_THE_HOST} --skip-tokenizer-init --sampling-backend pytorch --context-length 16384 "
    f"--max-total-tokens 65536 --chunked-prefill-size {CHUNK} --disable-flashinfer-autotune "
    # Hy4 has this anyway. Logits in bf16 would round log-probabilities by more than we measure.
    "--enable-fp32-lm-head"
)
_NO_PREFILL_GRAPHS = "--cuda-graph-backend-prefill disabled"
_GIGACHAT = "GigaChat4-708B-A41B"
_LINEAR_LAYERS = "--max-mamba-cache-size 64 --linear-attn-backend triton"
DFLASH_DRAFT = (
    f"--speculative-draft-model-path {Path(__file__).with_name('dflash_draft')} "
    "--speculative-draft-load-format dummy --speculative-draft-attention-backend triton"
)
"""The draft runs on a backend of SGLang's, so its plainest one stands for GigaChat4's own."""


def gated_lines():
    return list(hopper_lines(("Hy4", "GigaChat4")))


class Case(NamedTuple):
    tiny: str
    """Each rank gets the heads that one has under the line."""
    model: str
    part: str
    """The model's first line that has this is served."""
    added_flags: str = ""
    ranks: int = 2

    @property
    def kind(self):
        return self.tiny.partition(":")[0]

    def our_flags(self):
        lines = (line for line in gated_lines() if line.model == self.model)
        line = next(line for line in lines if self.part in line.flags)
        has_graphs = _NO_PREFILL_GRAPHS not in line.flags
        graphs = f"--cuda-graph-bs-prefill 64 {LARGE_GRAPH}" if has_graphs else ""
        flags = shrunk(line.flags).replace("--tp 2", f"--tp {self.ranks}")
        return f"{flags} {graphs} {self.added_flags} {_FOR_ALL}"

    def stock_flags(self):
        """Stock only shows what rounding costs, so it is spared the draft and prefill graphs."""
        spared = r"--speculative-\S+ \S+|--cuda-graph-bs-prefill[ \d]+"
        return f"{re.sub(spared, '', self.our_flags())} {_NO_PREFILL_GRAPHS}"


CASES = {
    # SGLang 1.0.1 has no DFLY draft for this architecture, so it gets Hy4-preview's.
    "hy4": Case("hy4:16", "Hy4-FP8", "auto --served-model-name", eagle(3)),
    "hy4-flash": Case("hy4-flash:16", "Hy4-flash-FP8", "--tp 4"),
    "gigachat4": Case("gigachat4:16::2", _GIGACHAT, "EAGLE", _LINEAR_LAYERS),
    "gigachat4-dflash": Case(
        "gigachat4:8", _GIGACHAT, "DFLASH", f"{_LINEAR_LAYERS} {DFLASH_DRAFT}", 1
    ),
}
