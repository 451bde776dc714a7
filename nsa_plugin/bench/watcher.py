"""Inside a worker: record the batches that bench marks, and skip the model for its fills."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nsa_plugin.bench import caches
from nsa_plugin.bench.handshake import FILL, TIMED, TRACED, Batch


class Filler:
    """Answers the forward passes of a fill, for one model, with as few real ones as it can.

    A pass that has the shape of the last real one gets that one's output again. So the scheduler,
    the sampler and the draft all see an output of SGLang's own making, whatever the release.
    """

    def __init__(self) -> None:
        self._has_spread = False
        self._shape: tuple[int, int] | None = None
        self._output: Any = None

    def forward(self, runner: Any, batch: Any, really: Callable[[], Any]) -> Any:
        shape = batch.batch_size, len(batch.input_ids)
        if shape != self._shape:
            self._shape, self._output = shape, _copied(really(), torch.clone)
            if not self._has_spread:
                caches.spread(runner.token_to_kv_pool, runner.is_draft_worker)
                self._has_spread = True
        return _copied(self._output, lambda tensor: tensor)

    def forget(self) -> None:
        """Drop the output, which fits the backend's metadata only until another batch has run."""
        self._shape = self._output = None


def _copied(output: Any, treat: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """SGLang clears an output's fields after use, and the next graph may rewrite its tensors."""
    logits = copy.copy(output.logits_output)
    for name, value in vars(output.logits_output).items():
        if isinstance(value, torch.Tensor):
            setattr(logits, name, treat(value))
    return dataclasses.replace(output, logits_output=logits)


class Watcher:
    """Tells a batch's purpose from the ID of its first request, and leaves the others alone."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._fillers: dict[int, Filler] = {}
        self._is_filling = False
        self._record: Batch | None = None
        self._sees_forward_passes = False

    def install(self) -> None:
        from sglang.srt.managers.scheduler import Scheduler

        _wrap(Scheduler, "run_batch", self._run_batch)

    def _watch_forward_passes(self) -> None:
        """This waits for the first batch, since SGLang imports the runner only after its set-up."""
        from sglang.srt.model_executor.model_runner import ModelRunner

        _wrap(ModelRunner, "_forward_raw", self._forward)
        self._sees_forward_passes = True

    def _run_batch(self, _scheduler: Any, batch: Any, really: Callable[[], Any]) -> Any:
        if not self._sees_forward_passes:
            self._watch_forward_passes()
        request_id = batch.reqs[0].rid if batch.reqs else ""
        is_prefill = batch.forward_mode.is_extend()
        self._is_filling = is_prefill and request_id.startswith(FILL)
        if not self._is_filling:
            for filler in self._fillers.values():
                filler.forget()
        if not request_id.startswith((TIMED, TRACED)):
            return really()
        record = self._record = Batch(
            request_id=request_id,
            requests=len(batch.reqs),
            is_prefill=is_prefill,
            began_ms=time.perf_counter() * 1000,
            host_ms=0,
            in_graph=False,
        )
        result = _between_markers(really) if request_id.startswith(TRACED) else really()
        self._record = None
        if torch.distributed.get_rank() == 0:
            with self._file.open("a") as file:
                print(json.dumps(record), file=file)
        return result

    def _forward(self, runner: Any, batch: Any, really: Callable[[], Any]) -> Any:
        if self._is_filling:
            return self._fillers.setdefault(id(runner), Filler()).forward(runner, batch, really)
        if self._record is None:
            return really()
        began = time.perf_counter()
        output = really()
        self._record["host_ms"] += (time.perf_counter() - began) * 1000
        if not runner.is_draft_worker:
            self._record["in_graph"] = bool(output.can_run_graph)
        return output


def _between_markers(really: Callable[[], Any]) -> Any:
    torch.cuda._sleep(1)
    result = really()
    torch.cuda._sleep(1)
    return result


def _wrap(owner: type, name: str, around: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """Send a method whose first argument is a batch through `around`, which may call it."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: Any, batch: Any, *rest: Any, **options: Any) -> Any:
        return around(self, batch, lambda: method(self, batch, *rest, **options))

    setattr(owner, name, wrapped)
