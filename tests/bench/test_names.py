"""Models and lengths, as operators type them."""

import pytest

from nsa_plugin.bench.loads import Load
from nsa_plugin.bench.models import BUILT_IN, known_name
from nsa_plugin.cli import _parser


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((name, name) for name in BUILT_IN),
        ("GLM-5.3", "glm-5.3"),
        ("glm5.3", "glm-5.3"),
        ("zai-org/GLM-5.2-FP8", "glm-5.3"),
        ("zai-org/GLM-5.3-Flash", "glm-5.3-flash"),
        ("GLM-5", "glm"),
        ("v3.2", "v32"),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "v32"),
        ("DeepSeek V4 Pro", "v4-pro"),
        ("deepseek-ai/DeepSeek-V4.1-Flash-1017", "v4.1"),
    ],
)
def test_a_model_is_known_by_its_published_name(typed, name):
    assert known_name(typed, BUILT_IN) == name


@pytest.mark.parametrize("typed", ["v4", "nvidia/GLM-5.2-NVFP4", "V4-Flash-FP8", "./glm-5.3", ""])
def test_what_may_be_another_model_is_not_guessed(typed):
    assert known_name(typed, BUILT_IN) == typed


@pytest.mark.parametrize(
    ("typed", "arch"), [("V3.2", "v32"), ("DeepSeek-V4.1-Flash", "v4.1-flash")]
)
def test_tiny_model_takes_the_same_spellings(typed, arch):
    given = _parser().parse_args(["tiny-model", "x", "--arch", typed, "--tp-size", "2"])
    assert (given.arch, given.tp) == (arch, 2)


def test_a_length_may_be_in_millions():
    assert Load.parse("2x1M+1k") == (2, 1_048_576, 1024)
    assert Load.parse("1m+2K").within(1_048_576) == (1, 1021 * 1024, 2048)
