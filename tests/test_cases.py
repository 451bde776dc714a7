"""The cases that `nsa-plugin check` runs."""

import pytest

from nsa_plugin.verify.cases import CASES, our_kernel

NEEDS_FLASHINFER = {"SparsePagedDecode"}  # these run from integration/


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.op not in NEEDS_FLASHINFER],
    ids=lambda case: f"{case.op}: {case.name}",
)
def test_our_kernel_conforms(case, device):
    case.run(our_kernel(case.op), device)
