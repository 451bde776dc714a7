"""The conformance cases. `nsa-plugin check` and the test suite both run them."""

from __future__ import annotations

from collections.abc import Callable

import nsa_plugin
from nsa_plugin.kernels.compress import compress_into_cache
from nsa_plugin.verify.cases import compress, gather, metadata, softmax
from nsa_plugin.verify.cases.case import Case

CASES: list[Case] = [*metadata.CASES, *compress.CASES, *gather.CASES, *softmax.CASES]
OPS = list(dict.fromkeys(case.op for case in CASES))


def our_kernel(op: str) -> Callable:
    return compress_into_cache if op == "compress_into_cache" else getattr(nsa_plugin, op)
