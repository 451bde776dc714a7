import pytest

from nsa_plugin.serving.dsa.costs import Rank, masked_wins

V32, GLM = Rank(16, 192, 128, "bf16"), Rank(8, 256, 256, "FP8")


@pytest.mark.parametrize(
    ("rank", "new", "total", "is_masked"),
    [
        (V32, [8192], [8192], True),
        (V32, [8192], [24_576], True),
        (V32, [2048], [8192], True),
        (V32, [8192], [131_072], False),
        (V32, [16], [8192], False),
        (V32, [4096] + [1] * 30, [4096] + [8192] * 30, False),
        (GLM, [8192], [16_384], True),
        (GLM, [8192], [32_768], False),
    ],
)
def test_the_form_that_was_measured_to_be_faster_is_chosen(rank, new, total, is_masked):
    assert masked_wins(rank, new, total, 2048) == is_masked


def test_a_batch_under_top_k_or_over_the_workspace_is_never_masked():
    assert not masked_wins(V32, [2048] * 4, [2048] * 4, 2048)
    assert masked_wins(V32, [4096] * 8, [4096] * 8, 2048)
    assert not masked_wins(V32, [4096] * 9, [4096] * 9, 2048)
