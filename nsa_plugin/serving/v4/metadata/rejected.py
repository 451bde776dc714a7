"""After each verify step, one launch clears the rejected drafts. Stock has one for each layer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nsa_plugin.kernels.metadata.rejected import PreparedClear
from nsa_plugin.reference import v4_metadata as reference
from nsa_plugin.serving.feature import Feature
from nsa_plugin.serving.stock import changes
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.v4.compressor import ONLINE_COMPRESSION
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import POOL
from nsa_plugin.verify.comparison import Comparison, compare
from nsa_plugin.verify.report import Place

_CLEAR = wraps(
    f"{POOL}.clear_unaccepted_c128_draft_states",
    "req_pool_indices, seq_lens, accept_lens, num_draft_tokens",
    "One launch clears rejected drafts in all layers.",
    mirrored=True,
)


class RejectedDrafts(Feature[V4Model]):
    name, switch, seams = "clearing rejected drafts", "metadata", (_CLEAR,)
    conflicts = (ONLINE_COMPRESSION,)

    def applies(self) -> bool:
        runner: Any = self.model.runner
        return runner.spec_algorithm.is_eagle() and bool(self._pools())

    def obstacle(self) -> str | None:
        """If stock's fields have moved, this fails before `install`."""
        pools = self._pools()
        self._states = [pool.kv_score_buffer.kv_score for pool in pools]
        self._ring_size, self._checked = pools[0].ring_size, 0
        return None

    def install(self) -> None:
        self._clear = PreparedClear(self._states, self._ring_size)
        changes.wrap_on(self.model.backend.token_to_kv_pool, _CLEAR, self._after_verify)

    def _pools(self) -> list[Any]:
        pools = self.model.backend.token_to_kv_pool.compress_state_pools
        return [pool for pool in pools if pool is not None and pool.ratio == 128]

    def _after_verify(
        self,
        _stock: Callable[..., None],
        req_pool_indices: torch.Tensor,
        seq_lens: torch.Tensor,
        accept_lens: torch.Tensor,
        num_draft_tokens: int,
    ) -> None:
        if num_draft_tokens > 1 and len(seq_lens):
            batch = (req_pool_indices, seq_lens, accept_lens, num_draft_tokens)
            expect, clear = partial(self._expect, batch), partial(self._clear, *batch)
            self.model.checks.around(self.name, expect, clear)

    def _expect(self, batch: tuple) -> Callable[[], list[Comparison]]:
        """Return the check of one layer's draft rows. The layers take turns."""
        rows, is_rejected = reference.draft_rows(*batch, self._ring_size)  # type: ignore[call-arg]
        index = self._checked % len(self._states)
        self._checked += 1
        state, place = self._states[index], Place("target_verify", len(rows))
        expected = torch.where(is_rejected[..., None], reference.empty_row(state), state[rows])

        def check() -> list[Comparison]:
            wanted, actual = expected.flatten(0, 1), state[rows.flatten()]
            wrong = ~torch.isclose(wanted, actual, rtol=0, atol=0, equal_nan=True)
            return [compare(place, f"drafts in ratio-128 state {index}", wanted, actual, wrong)]

        return check
