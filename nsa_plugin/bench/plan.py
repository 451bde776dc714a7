"""What one run of bench serves and times, and the flags that follow from it."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.families.family import Config, Family
from nsa_plugin.bench.loads import Load
from nsa_plugin.local_server.parallelism import Parallelism
from nsa_plugin.local_server.server import eagle
from nsa_plugin.serving.ranks.links import NVLINK, Link
from nsa_plugin.settings import Settings


@dataclass(frozen=True)
class Plan:
    rank: Config
    """The config that is served: one rank's share, or the whole model's if `real`."""
    first_tokens: Sequence[Load]
    rounds: Sequence[Load]
    runs: int
    draft_steps: int
    """These are EAGLE's steps, or the size of DSPARK's block."""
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
    gpu_time: bool = False
    """Whether each load is traced once more, for the time that the GPU worked."""
    min_seconds: int = 0
    """A load gets more than `runs` until they have taken this long."""
    turns: Sequence[Load] = ()
    real_prefills: bool = False
    """Whether the model prefills every cached prefix, though its weights are random."""

    backend: str | None = None
    """The backend that every server gets for its dense layers, in a family that has none of its
    own. Without one, SGLang chooses."""
    ranks_with_one_selection: int | None = None
    """So many of the `tp` ranks select alike, unless all of them do."""

    def family(self) -> Family:
        return family_of(self.rank)

    def draft(self) -> str | None:
        return self.family().draft(self.rank) if self.draft_steps else None

    def loads(self) -> tuple[Load, ...]:
        return (*self.first_tokens, *self.turns, *self.rounds)

    def fills(self) -> bool:
        """Say whether prefixes are cached without running the model over all of them."""
        return not (self.real or self.real_prefills)

    def parallelism(self) -> Parallelism:
        """Return the ranks that are really started."""
        return Parallelism.from_flags(
            [f"--tp-size={self.tp if self.real else 1}", *self.extra_flags]
        )

    def kv_tokens(self) -> int:
        return max(map(self.kv_tokens_of, self.loads()))

    def kv_tokens_of(self, load: Load) -> int:
        """Return what one scheduler's cache must hold, if requests are spread evenly."""
        parallelism = self.parallelism()
        schedulers = parallelism.attention_groups * parallelism.replicas
        return load._replace(requests=-(-load.requests // schedulers)).kv_tokens()

    def has_fp8_kv(self) -> bool:
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("--kv-cache-dtype", nargs="?", default="auto", const="auto")
        return parser.parse_known_args(self.extra_flags)[0].kv_cache_dtype.startswith("fp8")

    def imitated_ranks(self) -> int:
        """Return among how many ranks the fast path in a lone worker splits rows, or 0."""
        parts = Settings.from_env().fast  # if there are none, the fast column has them all
        splits = not parts or "split" in parts
        ranks = self.ranks_with_one_selection or self.tp
        return ranks if splits and not self.real and ranks > 1 else 0

    def pads_heads(self) -> bool:
        """Say whether the launcher must pad the heads, as stock would on a real rank."""
        return self.family().pads_heads and not self.real and self.tp > 1

    def link(self) -> Link | None:
        """Return the link whose published times fit the ranks that are left out."""
        fits = not self.real and self.tp == NVLINK.ranks and self.family().models_links
        return NVLINK if fits else None

    def flags(self) -> str:
        """Return what every server gets."""
        flags = [] if self.checkpoint else ["--load-format dummy"]
        flags.append(
            "--skip-tokenizer-init --skip-server-warmup --random-seed 0 --watchdog-timeout 1800"
        )
        flags += self.family().flags(self.rank)
        if self.backend:
            flags.append(f"--attention-backend {shlex.quote(self.backend)}")
        pool_tokens = self.family().pool_tokens(self.kv_tokens())
        if self.real:  # batch sizes stay the deployment's
            flags.append(f"--tp-size {self.tp}")
            if self.parallelism().must_share_a_gpu():
                pool_tokens = pool_tokens or max(2 * self.kv_tokens(), 65536)
                flags.append(f"--max-total-tokens {pool_tokens}")
        else:  # decode graphs are captured for the loads alone
            sizes = sorted({1, *(load.requests for load in self.loads())})
            flags.append(f"--max-running-requests {max(sizes)}")
            flags.append(f"--cuda-graph-bs-decode {' '.join(map(str, sizes))}")
            if pool_tokens:
                flags.append(f"--max-total-tokens {pool_tokens}")
            flags += self.family().prefix_flags([*self.turns, *self.rounds])
        if self.draft() == "DSPARK":
            flags.append("--speculative-algorithm DSPARK")
            flags.append(f"--speculative-dspark-block-size {self.draft_steps}")
        elif self.draft_steps:
            flags.append(eagle(self.draft_steps))
        return " ".join([*flags, *map(shlex.quote, self.extra_flags)])
