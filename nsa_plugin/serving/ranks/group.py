"""The ranks that share a batch under tensor parallelism: their collectives, and their agreement."""

from __future__ import annotations

import functools
import json
import math
import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from nsa_plugin.serving.ranks.links import NVLINK

AGREEMENT_TIMEOUT = timedelta(seconds=120)
"""SGLang's ranks have waited for each other's weights by then, so they come close together."""
PROBE_BYTES = 2**25
Facts = Mapping[str, str]


class Group:
    """Its collectives take equal shares, and run on the caller's stream."""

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

    def agree(self, topic: str, facts: Mapping[str, str], depends_on_others: bool) -> None:
        """Publish this rank's `facts`, and if it depends on the others, require theirs to be equal.

        This goes through the group's store, because a collective would hang if one rank did not
        join it.
        """
        store = self._cpu_group.get_group_store()
        store.set(f"nsa_plugin/{topic}/{self.rank}", json.dumps(facts))
        for rank in range(self.size) if depends_on_others else ():
            key = f"nsa_plugin/{topic}/{rank}"
            try:
                store.wait([key], AGREEMENT_TIMEOUT)
            except RuntimeError as error:
                raise RuntimeError(
                    f"nsa_plugin splits rows across ranks, but rank {rank} did not report its "
                    f"settings within {AGREEMENT_TIMEOUT.seconds} s: is the plugin selected there?"
                ) from error
            theirs = json.loads(store.get(key))
            for name, own in facts.items():
                if theirs.get(name) != own:
                    raise ValueError(
                        f"nsa_plugin splits rows across ranks, so they must agree, but {name} is "
                        f"{own!r} on rank {self.rank} and {theirs.get(name)!r} on rank {rank}"
                    )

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


class LocalCopies(Group):
    """For `nsa-plugin bench` on one GPU: rank 0's true work, with made-up rows from the others."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self.slowdown, self._totals = 0, size, 1, Counter()

    def agree(self, topic: str, facts: Mapping[str, str], depends_on_others: bool) -> None:
        """There is nobody to disagree with."""

    def _all_gather(self, whole: torch.Tensor, share: torch.Tensor) -> None:
        """Each rank's share is ours rotated. Plain copies would let attention's reads hit in L2."""
        torch.index_select(share, 0, _rotations(len(share), self.size, share.device), out=whole)

    def _all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        received.copy_(sent)


@functools.lru_cache(maxsize=16)
def _rotations(rows: int, ranks: int, device: torch.device) -> torch.Tensor:
    shifts = torch.arange(ranks, device=device)[:, None] * math.ceil(rows / ranks)
    return ((torch.arange(rows, device=device) + shifts) % rows).flatten()
