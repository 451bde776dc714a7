"""The cases that `nsa-plugin check` runs."""

import pytest

from nsa_plugin.kernels.registry import OPS, all_cases


@pytest.mark.parametrize(
    "case",
    [case for case in all_cases() if not OPS[case.op].needs_flashinfer],  # integration/ has those
    ids=lambda case: f"{case.op}: {case.name}",
)
def test_our_kernel_conforms(case, device):
    case.run(OPS[case.op].kernel(), device)
