import pytest

from nsa_plugin.bench import rank
from nsa_plugin.bench.models import BUILT_IN

V32, GLM = BUILT_IN["v32"], BUILT_IN["glm"]
FIELDS = "num_attention_heads num_key_value_heads intermediate_size moe_intermediate_size"
GIB = 2**30


@pytest.mark.parametrize(
    ("whole", "expected"), [(V32, [16, 16, 2304, 256, 16192]), (GLM, [8, 8, 1536, 256, 19392])]
)
def test_a_rank_of_eight_has_an_eighth_of_five_fields_and_all_of_the_rest(whole, expected):
    share = rank.split(whole | {"auto_map": {}, "eos_token_id": [100_000]}, 8)
    assert [share.pop(name) for name in [*FIELDS.split(), "vocab_size"]] == expected
    assert share.pop("eos_token_id") == 1
    assert {name for name in share if share[name] != whole.get(name)} == {"bos_token_id"}


def test_the_estimate_is_near_the_published_size_of_the_whole_model():
    assert rank.needed_bytes(V32, 0) == pytest.approx(685e9, rel=0.01)


def test_an_h200_holds_every_layer_and_an_h100_does_not():
    share = rank.split(V32, 8)
    assert rank.layers_that_fit(share, 270_000, 139 * GIB) == 61
    assert 30 < rank.layers_that_fit(share, 270_000, 79 * GIB) < 40
    with pytest.raises(ValueError, match="not even one layer"):
        rank.layers_that_fit(share, 270_000, 16 * GIB)


def test_cutting_layers_cuts_the_lists_that_have_an_entry_for_each():
    config = GLM | {"indexer_types": ["full", "shared"] * 39, "index_topk_pattern": "FS" * 39}
    cut = rank.with_layers(config, 3)
    assert (cut["indexer_types"], cut["index_topk_pattern"]) == (["full", "shared", "full"], "FSF")


@pytest.mark.parametrize(
    ("changes", "tp", "message"),
    [
        ({"index_topk": None}, 8, "has no sparse attention"),
        ({"architectures": ["DeepseekV4ForCausalLM"]}, 8, "cannot yet split DeepseekV4"),
        ({}, 3, "--tp 3 does not divide the model's num_attention_heads, 128"),
        ({}, 32, "128-wide FP8 blocks"),
        ({"q_lora_rank": None}, 8, "q_lora_rank must be a positive integer"),
        ({"quantization_config": {"quant_method": "awq"}}, 8, "this model's are awq"),
    ],
)
def test_what_cannot_be_split_is_named(changes, tp, message):
    with pytest.raises(ValueError, match=message):
        rank.split(V32 | changes, tp)
