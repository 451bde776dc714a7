"""The ranks that share a batch under tensor parallelism: their collectives, and their agreement."""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from nsa_plugin.serving.ranks.links import NVLINK

AGREEMENT_TIMEOUT = timedelta(seconds=300)
"""SGLang's ranks have waited for each other's weights by then, but each has kernels to compile."""
PROBE_BYTES = 2**25
Facts = Mapping[str, str]


class Group:
    """Its collectives take equal shares, and run on the caller's stream."""

    difference: str | None = None
    """How the ranks' settings differ, once one of their models has shown that they do."""

    def __init__(self, device_group: dist.ProcessGroup, cpu_group: dist.ProcessGroup) -> None:
        self._device_group, self._cpu_group = device_group, cpu_group
        self.rank, self.size = dist.get_rank(cpu_group), dist.get_world_size(cpu_group)
        self.slowdown: int | None = None
        """How many times slower than NVLink the link is, once `connect` has timed it."""
        self._totals: Counter[str] = Counter()

    def all_gather(self, whole: torch.Tensor, share: torch.Tensor) -> None:
        """Fill `whole` with every rank's `share`, in the order of the ranks."""
        self._totals.update(all_gathers=1, all_gather_bytes=whole.nbytes)
        self._all_gather(whole, share)

    def all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        """Give rank r `sent[r]`, and put what rank r gives in `received[r]`."""
        self._totals.update(all_to_alls=1, all_to_all_bytes=sent.nbytes)
        self._all_to_all(received, sent)

    def report(self) -> dict[str, int]:
        names = ("all_gathers", "all_gather_bytes", "all_to_alls", "all_to_all_bytes")
        totals = {name: self._totals[name] for name in names}
        return {"rank": self.rank, "size": self.size, "slowdown": self.slowdown or 1} | totals

    def gather_checksums(self, own: torch.Tensor) -> torch.Tensor:
        """Return a row for each rank, with its vector. These few bytes are not counted."""
        whole = own.new_empty(self.size, len(own))
        self._all_gather(whole, own[None])
        return whole

    def publish(self, topic: str, facts: Facts) -> None:
        """This goes through the group's store: a collective would hang if one rank did not join."""
        self._cpu_group.get_group_store().set(f"nsa_plugin/{topic}/{self.rank}", json.dumps(facts))

    def facts_of_others(self, topic: str) -> dict[int, Facts]:
        """Wait for what each other rank publishes."""
        store, facts = self._cpu_group.get_group_store(), {}
        for rank in sorted(set(range(self.size)) - {self.rank}):
            key = f"nsa_plugin/{topic}/{rank}"
            try:
                store.wait([key], AGREEMENT_TIMEOUT)
            except RuntimeError as error:
                raise RuntimeError(
                    f"nsa_plugin splits rows across ranks, but rank {rank} did not report its "
                    f"settings within {AGREEMENT_TIMEOUT.seconds} s: is the plugin selected there?"
                ) from error
            facts[rank] = json.loads(store.get(key))
        return facts

    def connect(self, device: torch.device) -> None:
        """Run each collective, since NCCL connects and allocates on first use, and time the link.

        The slowdown is the slowest rank's, rounded down to a power of two, so that noise does not
        change routes between starts.
        """
        if self.slowdown is not None:
            return
        share = torch.zeros(PROBE_BYTES // self.size, dtype=torch.uint8, device=device)
        whole = share.repeat(self.size)
        self._all_to_all(torch.empty_like(whole), whole)
        fastest = min(self._time_all_gather(whole, share) for _ in range(4))
        slowest_rank = torch.tensor(fastest, device="cpu")
        dist.all_reduce(slowest_rank, dist.ReduceOp.MAX, self._cpu_group)
        on_nvlink = NVLINK.all_gather_seconds(PROBE_BYTES)
        self.slowdown = 2 ** max(0, math.floor(math.log2(float(slowest_rank) / on_nvlink)))

    def _time_all_gather(self, whole: torch.Tensor, share: torch.Tensor, times: int = 4) -> float:
        whole[0].item()  # waits for the device
        start = time.perf_counter()
        for _ in range(times):
            self._all_gather(whole, share)
        whole[0].item()
        return (time.perf_counter() - start) / times

    def _all_gather(self, whole: torch.Tensor, share: torch.Tensor) -> None:
        dist.all_gather_into_tensor(whole, share, self._device_group)

    def _all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        dist.all_to_all_single(received, sent, group=self._device_group)
