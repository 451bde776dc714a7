"""What the verifier expects in the buffers of a DSA backend's graphs."""

from __future__ import annotations

from nsa_plugin.metadata import Mode
from nsa_plugin.serving.dsa import stock
from nsa_plugin.serving.dsa.metadata.buffers import as_metadata, library_schedules
from nsa_plugin.serving.dsa.metadata.seams import REFRESH
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.stock.protocols import ForwardBatch
from nsa_plugin.serving.verifier.metadata import Addresses, MetadataWatcher
from nsa_plugin.verify.metadata import ExpectedMetadata
from nsa_plugin.verify.replays import Check, ReplayVerifier


class DsaMetadataWatcher(MetadataWatcher):
    def __init__(self, verifier: ReplayVerifier, backend: object, strict: bool) -> None:
        super().__init__(verifier, backend, REFRESH, strict)
        self._steps = steps_of(backend)

    def expect(self, batch: ForwardBatch, mode: Mode) -> list[Check]:
        size = batch.batch_size
        checks: dict[int, Check] = {}
        for index, step in enumerate(self._steps):
            buffers = step.decode_cuda_graph_metadata[size]
            if id(buffers) in checks:
                continue  # shared with an earlier step
            actual = as_metadata(buffers, mode)
            expected = ExpectedMetadata(
                actual,
                batch.seq_lens[:size],
                batch.req_pool_indices[:size],
                step.req_to_token,
                step.dsa_index_topk,
                length_offset=stock.length_offset(step),
                draft_step=index if self.is_draft else None,
                spare_rows=self.strict,
            )
            expected.expect_schedules(library_schedules(step, expected.metadata, actual.buffers()))
            checks[id(buffers)] = expected.comparisons
        return list(checks.values())

    def addresses(self, mode: Mode) -> Addresses:
        buffers = (as_metadata(step.forward_metadata, mode).buffers() for step in self._steps)
        return [{name: tensor.data_ptr() for name, tensor in own.items()} for own in buffers]
