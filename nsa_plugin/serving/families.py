"""The model families. Every SGLang process imports this module, so it imports little of them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from nsa_plugin.serving.block_sparse import stock as block_sparse
from nsa_plugin.serving.dsa import stock as dsa
from nsa_plugin.serving.stock import batches, flags, parallel
from nsa_plugin.serving.stock.factories import Factory
from nsa_plugin.serving.stock.protocols import ModelConfig
from nsa_plugin.serving.v4 import stock as v4

if TYPE_CHECKING:
    from nsa_plugin.serving.family import Family

FACTORIES: tuple[Factory, ...] = (*dsa.FACTORIES, *v4.FACTORIES, *block_sparse.FACTORIES)
"""Where stock builds a target model's backend, for any family."""
BACKEND_NAMES = (*dsa.BACKEND_NAMES, *v4.BACKEND_NAMES)
FOUNDATION = (*flags.SEAMS, *batches.SEAMS, parallel.PARALLEL, dsa.IS_DSA, v4.IS_V4)
"""Without any of these seams, the whole server is left to stock."""


@functools.cache
def families() -> tuple[Family, ...]:
    """A model belongs to the first that recognises it."""
    from nsa_plugin.serving.block_sparse.family import MiniMaxFamily, QwenFamily
    from nsa_plugin.serving.dsa.family import DsaFamily, PooledKeysFamily
    from nsa_plugin.serving.v4.family import V4Family, V41Family

    return MiniMaxFamily(), QwenFamily(), V41Family(), V4Family(), PooledKeysFamily(), DsaFamily()


def family_of(model_config: ModelConfig) -> Family | None:
    return next((family for family in families() if family.recognises(model_config)), None)
