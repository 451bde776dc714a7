"""What one run of bench serves and times, and the flags that follow from it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.models import Config
from nsa_plugin.serving.links import NVLINK, Link
from nsa_plugin.settings import verify_every
from nsa_plugin.testing.parallelism import Parallelism
from nsa_plugin.testing.server import eagle


@dataclass(frozen=True)
class Plan:
    rank: Config
    """The config that is served: one rank's share, or the whole model's if `real`."""
    first_tokens: Sequence[Load]
    rounds: Sequence[Load]
    runs: int
    draft_steps: int
    kernels: bool
    extra_flags: Sequence[str]
    tp: int = 1
    real: bool = False
    """Whether every rank is served. Otherwise one worker stands for one of `tp`."""
    checkpoint: Path | None = None
    """The directory with the model's own weights. Without one, they are random."""
    prompt_tokens: Sequence[int] = ()
    """What prompts are cut from. Without any, they are random."""
    stock_flags: Sequence[str] = ()
    """What the stock server gets besides."""

    def loads(self) -> tuple[Load, ...]:
        return (*self.first_tokens, *self.rounds)

    def parallelism(self) -> Parallelism:
        """Return the ranks that are really started."""
        return Parallelism.from_flags(
            [f"--tp-size={self.tp if self.real else 1}", *self.extra_flags]
        )

    def kv_tokens(self) -> int:
        """Return what one scheduler's cache must hold, if requests are spread evenly."""
        parallelism = self.parallelism()
        schedulers = parallelism.attention_groups * parallelism.replicas
        return max(Load(-(-n // schedulers), tokens).kv_tokens() for n, tokens in self.loads())

    def imitated_ranks(self) -> int:
        """Return among how many ranks a lone worker pretends to split rows, or 0.

        The other ranks' rows are then made up, which a verifier would rightly report.
        """
        return 0 if self.real or self.tp == 1 or verify_every() else self.tp

    def link(self) -> Link | None:
        """Return the link whose published times fit the ranks that are left out."""
        return NVLINK if not self.real and self.tp == NVLINK.ranks else None

    def flags(self) -> str:
        """Return what every server gets."""
        flags = [] if self.checkpoint else ["--load-format dummy"]
        flags.append(
            "--skip-tokenizer-init --skip-server-warmup --random-seed 0 --watchdog-timeout 1800"
        )
        if self.real:  # batch sizes stay the deployment's
            flags.append(f"--tp-size {self.tp}")
            if self.parallelism().must_share_a_gpu():
                flags.append(f"--max-total-tokens {max(2 * self.kv_tokens(), 65536)}")
        else:  # decode graphs are captured for the loads alone
            sizes = sorted({1, *(load.requests for load in self.loads())})
            flags.append(f"--max-running-requests {max(sizes)}")
            flags.append(f"--cuda-graph-bs-decode {' '.join(map(str, sizes))}")
        if self.draft_steps:
            flags.append(eagle(self.draft_steps))
        return " ".join([*flags, *map(shlex.quote, self.extra_flags)])
