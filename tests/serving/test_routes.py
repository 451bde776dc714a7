import pytest

from nsa_plugin.serving.dsa.costs import (
    Attention,
    Heads,
    Prefill,
    SplitWait,
    fastest_attention,
    splitting_scores_wins,
)
from nsa_plugin.serving.gpu import Gpu
from nsa_plugin.serving.ranks.costs import Ranks
from nsa_plugin.serving.selection.costs import group_size

V32, GLM = Heads(16, 192, 128, "bf16"), Heads(8, 256, 256, "FP8")
GATHERED, MASKED, SPLIT = Attention.GATHERED, Attention.MASKED, Attention.SPLIT
ONE_NODE, TWO_NODES = Ranks(8), Ranks(16, slowdown=8)


def route(shape, new, total, ranks=None, wait=SplitWait.GRAPH):
    others = [MASKED, SPLIT] if ranks else [MASKED]
    return fastest_attention(Prefill(new, total, 2048, wait), shape, ranks or Ranks(), others)


@pytest.mark.parametrize(
    ("shape", "new", "total", "expected"),
    [
        (V32, [8192], [8192], MASKED),
        (V32, [8192], [24_576], MASKED),
        (V32, [2048], [8192], MASKED),
        (V32, [8192], [131_072], GATHERED),
        (V32, [16], [8192], GATHERED),
        (V32, [4096] + [1] * 30, [4096] + [8192] * 30, GATHERED),
        (GLM, [8192], [16_384], MASKED),
        (GLM, [8192], [32_768], GATHERED),
    ],
)
def test_one_rank_masks_many_rows_of_a_short_context(shape, new, total, expected):
    assert route(shape, new, total) is expected


def test_a_batch_under_top_k_or_over_the_workspace_is_never_masked():
    assert route(V32, [2048] * 4, [2048] * 4) is GATHERED
    assert route(V32, [4096] * 8, [4096] * 8) is MASKED
    assert route(V32, [4096] * 9, [4096] * 9) is GATHERED


@pytest.mark.parametrize("shape", [V32, GLM])
def test_attention_is_split_only_for_many_rows_of_a_long_context_on_a_fast_link(shape):
    assert route(shape, [8192], [131_072], ONE_NODE) is SPLIT
    assert route(shape, [8192], [8192], ONE_NODE) is MASKED
    assert route(shape, [64], [131_072], ONE_NODE) is GATHERED
    assert route(shape, [8192], [131_072], TWO_NODES) is GATHERED


def test_without_a_graph_attention_is_split_only_for_more_rows():
    glm = GLM._replace(kv="bf16")
    assert route(glm, [2048], [133_120], ONE_NODE) is SPLIT
    assert route(glm, [2048], [133_120], ONE_NODE, SplitWait.NO_GRAPH) is GATHERED
    assert route(glm, [8192], [131_072], ONE_NODE, SplitWait.NO_GRAPH) is SPLIT


def test_a_short_break_lets_a_turn_of_512_be_split_but_not_a_cold_prompt():
    glm = GLM._replace(kv="bf16")
    assert route(glm, [512], [131_584], ONE_NODE) is GATHERED
    assert route(glm, [512], [131_584], ONE_NODE, SplitWait.SHORT_BREAK) is SPLIT
    assert route(glm, [512], [512], ONE_NODE, SplitWait.SHORT_BREAK) is GATHERED
    assert route(glm, [512], [131_584], TWO_NODES, SplitWait.SHORT_BREAK) is GATHERED


def test_fp8_keys_that_would_overflow_the_workspace_in_bf16_are_not_split():
    assert route(GLM, [8192], [2**29 // 1152], ONE_NODE) is SPLIT
    assert route(GLM, [8192], [2**29 // 1152 + 1], ONE_NODE) is GATHERED


@pytest.mark.parametrize(
    ("new", "total", "ranks", "expected"),
    [
        (8192, 131_072, ONE_NODE, True),
        (8192, 131_072, TWO_NODES, True),
        (8192, 16_384, ONE_NODE, True),
        (8192, 16_384, TWO_NODES, False),
        (16, 131_072, ONE_NODE, False),
        (2100, 2100, ONE_NODE, False),
    ],
)
def test_scores_are_split_where_that_saves_more_than_the_link_takes(new, total, ranks, expected):
    assert splitting_scores_wins(Prefill([new], [total], 2048), 64, ranks) == expected


@pytest.mark.parametrize(
    ("gpu", "total", "expected"),
    [
        (Gpu("NVIDIA H200", 132), 26_000, MASKED),
        (Gpu("NVIDIA H20", 78), 26_000, GATHERED),
        (Gpu("NVIDIA H20-3e", 78), 26_000, GATHERED),
        (Gpu("NVIDIA H20", 78), 8192, MASKED),
    ],
)
def test_a_gpu_with_slow_matrix_products_masks_only_shorter_contexts(gpu, total, expected):
    batch = Prefill([8192], [total], 2048)
    assert fastest_attention(batch, V32, Ranks(gpu=gpu), [MASKED]) is expected


@pytest.mark.parametrize(
    ("requests", "keys", "heads", "expected"),
    [
        ([0] * 64, [2**17], 32, 2),
        ([0] * 256, [2**17], 32, 2),
        ([0] * 63, [2**17], 32, 1),
        ([0] * 31 + [1] * 33, [2**17, 2**15], 64, 1),
        ([0] * 258, [2**17], 32, 0),
        ([0] * 129, [2**17], 32, 0),
        ([0] * 64, [2**20], 32, 2),
        ([0] * 66, [2**20], 32, 0),
        ([], [2**17], 32, 0),
    ],
)
def test_few_rows_share_their_keys_among_the_sms_within_a_bound_on_memory(
    requests, keys, heads, expected
):
    assert group_size(requests, keys, heads, Gpu()) == expected
