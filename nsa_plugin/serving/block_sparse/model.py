"""What the features know of one loaded block-sparse model, the target or the draft."""

from __future__ import annotations

from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from nsa_plugin.kernels.block_sparse.attention_inputs import WIDTHS
from nsa_plugin.kernels.block_sparse.selection_inputs import CHANNELS, MAX_TOKENS
from nsa_plugin.serving.model import Model
from nsa_plugin.verify.block_selection import Rule

if TYPE_CHECKING:
    from nsa_plugin.serving.block_sparse.batch import Tables

_DTYPES = (torch.bfloat16, torch.float8_e4m3fn)


class Layout(NamedTuple):
    """One rank's sizes and types, in each sparse layer."""

    heads: int
    kv_heads: int
    width: int
    kv_dtype: torch.dtype
    page_size: int
    index_heads: int
    index_width: int
    index_query_dtype: torch.dtype
    index_key_dtype: torch.dtype


class BlockSparseModel(Model):
    @cached_property
    @abstractmethod
    def layout(self) -> Layout: ...

    @cached_property
    @abstractmethod
    def rule(self) -> Rule: ...

    @property
    @abstractmethod
    def ranks_per_selection(self) -> int:
        """How many neighbouring ranks would each make the same selection."""

    @abstractmethod
    def select(self, q: torch.Tensor, keys: torch.Tensor, tables: Tables) -> torch.Tensor:
        """Launch the model's op. The result is [KV heads, rows, n], or [1, rows, n] for all heads.

        `q` is [rows, index heads, width], and `keys` is a layer's whole cache of index keys.
        """

    @abstractmethod
    def unsupported(self) -> str | None:
        """Name anything about the loaded model that only this kind of model can have."""

    @cached_property
    def attends_to_own_keys(self) -> bool:
        """Whether a batch without any prefix attends to its own keys, and not to the cache."""
        return False

    @property
    def selecting_layers(self) -> list[int]:
        return self.attending_layers

    def obstacle(self) -> str | None:
        if obstacle := super().obstacle():
            return obstacle
        if not self.attending_layers:
            return "this stage of the model has no sparse layer"
        return self.unsupported() or self._unsupported_layout()

    def _unsupported_layout(self) -> str | None:
        layout = self.layout
        if self.backend.req_to_token.shape[1] > MAX_TOKENS - layout.page_size:
            return f"the context limit is not below {MAX_TOKENS:,} tokens"
        if layout.kv_dtype not in _DTYPES or layout.index_key_dtype not in _DTYPES:
            return f"the KV cache is {layout.kv_dtype}, and the index keys {layout.index_key_dtype}"
        if layout.width not in WIDTHS or layout.index_width != CHANNELS:
            return f"its heads are {layout.width} wide, and its indexer's {layout.index_width}"
        return None
