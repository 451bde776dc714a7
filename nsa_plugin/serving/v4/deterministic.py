"""Deterministic inference for DeepSeek-V4: our kernels' invariant forms, and one form of mHC.

SGLang chooses and splits the kernels of mHC, the mixing of the residual streams, by the size of the
batch.
"""

from __future__ import annotations

from collections.abc import Callable

from nsa_plugin.serving.feature import DeterministicInference
from nsa_plugin.serving.launch import Launch, conflict
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.v4.attention import WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.compressor import Compressor
from nsa_plugin.serving.v4.indexer.decode import TopkDecode
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.model import V4Model
from nsa_plugin.serving.v4.stock import MODEL_MODULE

_SINCE = "0.5.23"
_MHC_SPLITS = wraps(
    f"{MODEL_MODULE}._flashinfer_mhc_pre_num_splits",
    "num_tokens, hc_hidden_size",
    "Deterministic inference splits mHC's projection in one way for every batch.",
    since=_SINCE,
)
MHC_SWITCHES = {"SGLANG_OPT_USE_FLASHINFER_MHC": True, "SGLANG_OPT_FUSE_MHC_POST_PRE": False}


def other_variables(launch: Launch) -> str | None:
    for name, needed in MHC_SWITCHES.items():
        if flags.is_on(name) != needed:
            return f"mHC follows the size of the batch unless {name}={needed:d}"
    if flags.variable("SGLANG_DSV4_COMPRESS_STATE_DTYPE") not in ("float32", "fp32"):
        return "SGLANG_DSV4_COMPRESS_STATE_DTYPE would round only the tokens of earlier batches"
    return None


class Deterministic(DeterministicInference[V4Model]):
    seams = (_MHC_SPLITS,)
    needs = (Compressor, WindowDecode, WindowPrefill, TopkDecode, PrefillSelection)
    conflicts = (
        conflict(
            f"DeepSeek-V4's mHC is not known to be invariant before SGLang {_SINCE}",
            lambda _: release.is_before(_SINCE),
        ),
        other_variables,
    )

    def install(self) -> None:
        changes.wrap(_MHC_SPLITS, _as_for_one_token)


def _as_for_one_token(stock_splits: Callable[[int, int], int], tokens: int, width: int) -> int:
    return stock_splits(1, width)
