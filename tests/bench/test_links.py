import pytest

from nsa_plugin.serving.ranks.links import NVLINK

MIB = 2**20


@pytest.mark.parametrize(
    ("collective", "nbytes", "microseconds"),
    [
        ("all_gather", 64 * MIB, 206),
        ("all_gather", 100, 15),
        ("all_to_all", 96 * MIB, (219 + 404) / 2),
        ("all_reduce", 256 * MIB, 1053),
        ("all_reduce", 384 * MIB, 1053 + 1053 - 565),
    ],
)
def test_times_follow_the_published_ones(collective, nbytes, microseconds):
    assert getattr(NVLINK, f"{collective}_seconds")(nbytes) == pytest.approx(microseconds / 1e6)
