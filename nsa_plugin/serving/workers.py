"""Let any worker speak for all. SGLang answers /server_info from only one rank of each group.

Each worker posts a short record in the ranks' key-value store, at start-up and after each finding
of its verifier. A collective would hang if one rank did not join, and the store cannot.
"""

from __future__ import annotations

import json
import os
import socket
from typing import Any

import torch.distributed as dist

from nsa_plugin import counters
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.status import VERSION, Summary
from nsa_plugin.verify import origin
from nsa_plugin.verify.replays import ReplayVerifier

Record = dict[str, Any]


class Workers:
    def __init__(self, summary: Summary, verifier: ReplayVerifier | None) -> None:
        self._verifier, place = verifier, origin.worker()
        self._facts: Record = {
            "rank": int(place["rank"]),
            "device": place["device"],
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "version": VERSION,
            "selected": summary.is_selected,
            "fast": summary.is_fast,
            "verifier": summary.verifier,
        }
        counters.MISMATCHES.after_add = counters.BROKEN_CHECKS.after_add = self._post
        self._post()

    def status(self) -> dict[str, object]:
        """Return every rank's record, and the ranks that have posted none."""
        ranks = range(dist.get_world_size() if dist.is_initialized() else 1)
        records = {rank: self._read(rank) for rank in ranks}
        return {
            "workers": [record for record in records.values() if record],
            "silent_ranks": [rank for rank, record in records.items() if not record],
        }

    def _own(self) -> Record:
        counts = ("mismatches", "broken_checks")
        return self._facts | {name: getattr(self._verifier, name, 0) for name in counts}

    def _post(self) -> None:
        record = self._own()
        counters.VERIFIER_FINDINGS.set(record["mismatches"] + record["broken_checks"])
        if not dist.is_initialized():
            return
        try:
            _store().set(_key(record["rank"]), json.dumps(record))
        except RuntimeError as error:
            warn_once(f"this rank's findings will be missing from /server_info: {error}")

    def _read(self, rank: int) -> Record | None:
        if rank == self._facts["rank"]:
            return self._own()
        try:
            store = _store()  # its `get` would wait for a key that is not there
            return json.loads(store.get(_key(rank))) if store.check([_key(rank)]) else None
        except RuntimeError as error:
            warn_once(f"other ranks are missing from /server_info: {error}")
            return None


def _store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def _key(rank: int) -> str:
    return f"nsa_plugin/worker/{rank}"
