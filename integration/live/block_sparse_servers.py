"""The servers of MiniMax and Qwen that the live tests start."""

import re
from typing import NamedTuple

from integration.cookbook import block_sparse_lines
from integration.live.block_sparse_drafts import DSPARK, EAGLE3, dspark_draft, eagle3_draft
from integration.live.block_sparse_traffic import CHUNK
from integration.live.tiny_lines import shrunk
from integration.live.traffic import accepting
from nsa_plugin.local_server.server import FP8

FOR_THE_HOST = (
    "--skip-server-warmup --skip-tokenizer-init --random-seed 0 --sampling-backend pytorch "
    "--sleep-on-idle --disable-flashinfer-autotune --mem-fraction-static 0.85 "
    f"--max-total-tokens 65536 --max-running-requests 8 --chunked-prefill-size {CHUNK} "
    "--cuda-graph-bs-decode 4 8"
)
FOR_MINIMAX = "--page-size 128"
FOR_QWEN = "--max-mamba-cache-size 64 --linear-attn-backend triton"
"""FlashInfer's kernels for linear attention would need a further library."""
DENSE = "triton"
"""With this backend, the host needs no FlashAttention 3 at the head size of M3's dense layers."""
NO_PREFILL_GRAPHS = "--cuda-graph-backend-prefill disabled"
FEW_PREFILL_GRAPHS = f"--cuda-graph-bs-prefill 64 256 512 1024 {CHUNK}"
EVERY_COUNT_ACCEPTED = accepting(2.5) | {"SGLANG_SIMULATE_ACC_METHOD": "multinomial"}
"""Each round draws its count, nearly always from 1 to 4."""
_DROPPED = ("linear-attn-prefill-backend", "linear-attn-decode-backend", "tokenizer-worker-num")


class Case(NamedTuple):
    tiny: str
    added_flags: str
    cookbook_model: str | None = None
    """The server also gets this model's first line in SGLang's cookbook."""
    backend: str = "nsa_plugin"
    """Beside another backend, NSA_PLUGIN_SELECT turns the plugin on."""

    @property
    def flags(self):
        if not self.cookbook_model:
            return self.added_flags
        line = next(line for line in block_sparse_lines() if line.model == self.cookbook_model)
        return f"{shrunk(line.flags, _DROPPED)} {FEW_PREFILL_GRAPHS} {self.added_flags}"

    @property
    def has_prefill_graphs(self):
        return NO_PREFILL_GRAPHS not in self.flags

    @property
    def is_all_bf16(self):
        """FP8 and Qwen4's FP4 move the output by about as much as a wrong block does, or more."""
        return "fp8" not in self.flags and self.tiny != "qwen4"

    @property
    def has_drafts(self):
        return "--speculative" in self.flags

    @property
    def has_two_ranks(self):
        return "--tp 2" in self.flags

    def common_flags(self):
        return f"{FOR_THE_HOST} {FOR_QWEN if self.tiny.startswith('qwen') else FOR_MINIMAX}"

    def our_flags(self, folder, checkpoint):
        """MiniMax's drafts are checkpoints of their own. This one is written to `folder`."""
        flags = f"{self.flags} {self.common_flags()}"
        if DSPARK in flags:
            return f"{flags} {dspark_draft(folder, checkpoint)}"
        return f"{flags} {eagle3_draft(folder)}" if "EAGLE3" in flags else flags

    def yardstick_flags(self):
        """Stock only shows what rounding costs. It has the same ranks and number formats."""
        formats = " ".join(re.findall(r"--(?:tp|\S+-dtype) \S+", self.flags))
        return f"{formats} {self.common_flags()} {NO_PREFILL_GRAPHS}"


CASES = {
    "m3": Case("minimax-m3", NO_PREFILL_GRAPHS, backend=DENSE),
    "m3.1-line": Case("minimax-m3.1:16", f"{FP8} {EAGLE3}", "MiniMax-M3.1-Flash"),
    "m3.1-dspark": Case(
        "minimax-m3.1", f"{DSPARK} --cuda-graph-backend-prefill breakable {FEW_PREFILL_GRAPHS}"
    ),
    "flash-next": Case("qwen3.8-flash-next", NO_PREFILL_GRAPHS, backend=DENSE),
    "flash-next-line": Case("qwen3.8-flash-next:12::2", "", "Qwen3.8-Flash-Next"),
    "qwen4-line": Case("qwen4", "", "Qwen4-35B-A3B"),
}
"""On two ranks, each has the heads that it has under the cookbook's line, and both select alike."""
