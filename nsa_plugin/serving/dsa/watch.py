"""Check the metadata that each replay reads, whether we or stock refreshed it."""

from __future__ import annotations

from functools import partial

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.compat import dsa as compat
from nsa_plugin.serving.dsa.buffers import MODES, as_metadata, library_schedules
from nsa_plugin.serving.dsa.protocols import Refreshable, steps_of
from nsa_plugin.serving.protocols import ForwardBatch
from nsa_plugin.verify.metadata import ExpectedMetadata
from nsa_plugin.verify.replays import Check, ReplayVerifier
from nsa_plugin.verify.report import VerificationError


class MetadataWatcher:
    """Wraps the refresh of one DSA backend, ours or stock's, or of all draft steps.

    The reference is computed here, before the replay: once that starts, the scheduler may change
    `req_to_token`. With `strict`, writes outside the live region are errors too; stock makes them.
    """

    def __init__(self, verifier: ReplayVerifier, backend: Refreshable, strict: bool) -> None:
        self._verifier, self._strict = verifier, strict
        self._is_draft = hasattr(backend, "attn_backends")
        self._steps = steps_of(backend)
        self._addresses: dict[int, list[dict[str, int]]] = {}
        self._refresh = backend.init_forward_metadata_out_graph
        vars(backend)["init_forward_metadata_out_graph"] = self

    def has_graphs(self) -> bool:
        return bool(self._addresses)

    def __call__(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        mode = Mode.DECODE if self._is_draft else MODES.get(forward_batch.forward_mode)
        size = forward_batch.batch_size
        if mode is None or in_capture or not self._verifier.is_replay_due(self):
            self._refresh(forward_batch, in_capture=in_capture)
            if mode and in_capture:
                self._addresses[size] = self._current_addresses(mode)
            return
        if self._strict:
            checks = self._expect(forward_batch, mode)
            self._refresh(forward_batch, in_capture=False)
        else:
            self._refresh(forward_batch, in_capture=False)
            checks = self._expect(forward_batch, mode)
        kind = "draft" if self._is_draft else mode.value
        self._verifier.expect(self, kind, [partial(self._check_addresses, mode, size), *checks])

    def _expect(self, batch: ForwardBatch, mode: Mode) -> list[Check]:
        size = batch.batch_size
        checks: dict[int, Check] = {}
        for index, step in enumerate(self._steps):
            stock = step.decode_cuda_graph_metadata[size]
            if id(stock) in checks:
                continue  # shared with an earlier step
            actual = as_metadata(stock, mode)
            expected = ExpectedMetadata(
                actual,
                batch.seq_lens[:size],
                batch.req_pool_indices[:size],
                step.req_to_token,
                step.dsa_index_topk,
                length_offset=compat.length_offset(step),
                draft_step=index if self._is_draft else None,
                spare_rows=self._strict,
            )
            expected.expect_schedules(library_schedules(step, expected.metadata, actual.buffers()))
            checks[id(stock)] = expected.comparisons
        return list(checks.values())

    def _current_addresses(self, mode: Mode) -> list[dict[str, int]]:
        buffers = (as_metadata(step.forward_metadata, mode).buffers() for step in self._steps)
        return [{name: tensor.data_ptr() for name, tensor in own.items()} for own in buffers]

    def _check_addresses(self, mode: Mode, size: int) -> None:
        pairs = zip(self._addresses[size], self._current_addresses(mode), strict=True)
        for index, (captured, current) in enumerate(pairs):
            moved = [name for name in captured if captured[name] != current.get(name)]
            if moved:
                raise VerificationError(
                    mode.value,
                    size,
                    index if self._is_draft else None,
                    moved[0],
                    0,
                    0,
                    captured[moved[0]],
                    current.get(moved[0], 0),
                    len(moved),
                    note="addresses: the buffer was rebound, and the graph still reads the old one",
                )
