"""After each verify step, one launch clears the rejected drafts. Stock has one for each layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nsa_plugin.kernels.metadata.rejected import PreparedClear
from nsa_plugin.reference import v4_metadata as reference
from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.stock import changes, flags
from nsa_plugin.serving.stock.seam import wraps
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


class RejectedDrafts(FastFeature[V4Model]):
    name, part, seams = "clearing rejected drafts", "metadata", (_CLEAR,)

    def applies(self) -> bool:
        runner: Any = self.model.runner
        return runner.spec_algorithm.is_eagle() and bool(self._pools())

    def obstacle(self) -> str | None:
        is_online = flags.is_on("SGLANG_OPT_USE_ONLINE_COMPRESS")
        return "online ratio-128 compression" if is_online else None

    def install(self) -> None:
        pools = self._pools()
        self._states = [pool.kv_score_buffer.kv_score for pool in pools]
        self._ring_size, self._checked = pools[0].ring_size, 0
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
        if num_draft_tokens <= 1:
            return
        batch, checks = (req_pool_indices, seq_lens, accept_lens), self.model.checks
        if checks and len(seq_lens) and checks.verifier.is_due(id(self)):
            check = self._expect(*reference.draft_rows(*batch, num_draft_tokens, self._ring_size))
            self._clear(*batch, num_draft_tokens)
            checks.verifier.check_between_replays(self.name, check)
        else:
            self._clear(*batch, num_draft_tokens)

    def _expect(
        self, rows: torch.Tensor, is_rejected: torch.Tensor
    ) -> Callable[[], list[Comparison]]:
        """Return the check of one layer's draft rows. The layers take turns."""
        index = self._checked % len(self._states)
        self._checked += 1
        state, place = self._states[index], Place("target_verify", len(rows))
        expected = torch.where(is_rejected[..., None], reference.empty_row(state), state[rows])

        def check() -> list[Comparison]:
            wanted, actual = expected.flatten(0, 1), state[rows.flatten()]
            wrong = ~torch.isclose(wanted, actual, rtol=0, atol=0, equal_nan=True)
            return [compare(place, f"drafts in ratio-128 state {index}", wanted, actual, wrong)]

        return check
