"""How many ranks SGLang's flags ask for, read without importing SGLang."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Parallelism:
    tensor: int
    pipeline: int
    replicas: int
    """Whole copies of the model. Data-parallel attention makes none: it regroups the TP ranks."""
    attention_groups: int
    """The groups of data-parallel attention, each with a scheduler and a KV cache of its own."""

    @classmethod
    def from_flags(cls, flags: Sequence[str]) -> Parallelism:
        """Read the flags as SGLang does, abbreviations such as `--tp` included."""
        parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
        parser.add_argument("--tp-size", "--tensor-parallel-size", type=int, default=1)
        parser.add_argument("--pp-size", "--pipeline-parallel-size", type=int, default=1)
        parser.add_argument("--dp-size", "--data-parallel-size", type=int, default=1)
        parser.add_argument("--attn-dp-size", "--attention-data-parallel-size", type=int, default=1)
        parser.add_argument("--enable-dp-attention", action="store_true")
        try:
            given, _others = parser.parse_known_args(flags)
        except argparse.ArgumentError as error:
            raise ValueError(f"SGLang's flags are not understood: {error}") from error
        if min(given.tp_size, given.pp_size, given.dp_size, given.attn_dp_size) < 1:
            raise ValueError("SGLang's parallel sizes must be at least 1")
        if given.enable_dp_attention:
            return cls(given.tp_size, given.pp_size, 1, max(given.dp_size, given.attn_dp_size))
        return cls(given.tp_size, given.pp_size, given.dp_size, given.attn_dp_size)

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.replicas

    def must_share_a_gpu(self) -> bool:
        """Say whether there are several ranks, and more of them than this host has GPUs."""
        if self.ranks == 1:
            return False
        import torch

        return self.ranks > torch.cuda.device_count()
