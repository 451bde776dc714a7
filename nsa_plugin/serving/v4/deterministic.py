"""Deterministic inference for DeepSeek-V4: our kernels' invariant forms, and one form of mHC.

SGLang makes the matrix products and the experts invariant. It does not do so for mHC, the mixing of
the residual streams, whose kernels it chooses and splits by the size of the batch.
"""

from __future__ import annotations

from packaging.version import Version
from sglang.srt.environ import envs

from nsa_plugin.serving.feature import FastFeature
from nsa_plugin.serving.log import warn_once
from nsa_plugin.serving.stock import changes, flags, release
from nsa_plugin.serving.stock.protocols import HfConfig
from nsa_plugin.serving.stock.seam import wraps
from nsa_plugin.serving.v4.attention import WindowDecode, WindowPrefill
from nsa_plugin.serving.v4.indexer.prefill import PrefillSelection
from nsa_plugin.serving.v4.indexer.topk import TopkDecode
from nsa_plugin.serving.v4.model import V4Model, is_v41
from nsa_plugin.serving.v4.stock import MODEL_MODULE

_MHC_SPLITS = wraps(
    f"{MODEL_MODULE}._flashinfer_mhc_pre_num_splits",
    "num_tokens, hc_hidden_size",
    "Deterministic inference splits mHC's projection in one way for every batch.",
    optional=True,
)
_MHC_SWITCHES = {"SGLANG_OPT_USE_FLASHINFER_MHC": True, "SGLANG_OPT_FUSE_MHC_POST_PRE": False}


class Deterministic(FastFeature[V4Model]):
    name, part, seams = "deterministic inference", "deterministic", (_MHC_SPLITS,)

    def applies(self) -> bool:
        return self.model.deterministic and not self.model.is_draft

    def obstacle(self) -> str | None:
        for needed in (WindowDecode, WindowPrefill, TopkDecode, PrefillSelection):
            if obstacle := self.fast.obstacles[needed]:
                return f"{needed.name} cannot run ({obstacle})"
        return _variable_obstacle()

    def install(self) -> None:
        changes.wrap(_MHC_SPLITS, lambda stock, tokens, width: stock(1, width))


def prepare(config: HfConfig) -> str | None:
    """Choose the invariant mHC before the workers start, or say why the flag cannot be honoured."""
    if is_v41(config):
        return "V4.1's top-k among candidate blocks is stock's, and its order varies by run"
    if Version("0.5.23") > release.SGLANG or not _MHC_SPLITS.exists():
        return "DeepSeek-V4's mHC is not known to be invariant before SGLang 0.5.23"
    for name, is_on in _MHC_SWITCHES.items():
        if changes.default_variable(name, f"{is_on:d}"):
            warn_once(f"deterministic inference sets {name}={is_on:d}, so that mHC is invariant")
    return _variable_obstacle()


def _variable_obstacle() -> str | None:
    for name, needed in _MHC_SWITCHES.items():
        if flags.is_on(name) != needed:
            return f"mHC follows the size of the batch unless {name}={needed:d}"
    if envs.SGLANG_DSV4_COMPRESS_STATE_DTYPE.get() not in ("float32", "fp32"):
        return "SGLANG_DSV4_COMPRESS_STATE_DTYPE would round only the tokens of earlier batches"
    return None
