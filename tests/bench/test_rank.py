import pytest

from nsa_plugin.bench import rank
from nsa_plugin.bench.models import BUILT_IN

V32, GLM = BUILT_IN["v32"], BUILT_IN["glm"]
FIELDS = "num_attention_heads num_key_value_heads intermediate_size moe_intermediate_size"
SPECIAL = {"dspark_noise_token_id", "image_token_id"}
GIB = 2**30


@pytest.mark.parametrize(
    ("whole", "expected"), [(V32, [16, 16, 2304, 256, 16192]), (GLM, [8, 8, 1536, 256, 19392])]
)
def test_a_rank_of_eight_has_an_eighth_of_five_fields_and_all_of_the_rest(whole, expected):
    share = rank.split(whole | {"auto_map": {}, "eos_token_id": [100_000]}, 8)
    assert [share.pop(name) for name in [*FIELDS.split(), "vocab_size"]] == expected
    assert share.pop("eos_token_id") == 1
    assert {name for name in share if share[name] != whole.get(name)} == {"bos_token_id"}


def test_a_rank_of_glm_flash_has_its_share_of_both_kinds_of_heads():
    share = rank.split(BUILT_IN["glm-5.3-flash"], 8)
    assert [share[name] for name in FIELDS.split()] == [8, 8, 1536, 256]
    linear = rank.with_layers(share, 9)["linear_attn_config"]
    assert (linear["num_heads"], linear["full_attn_layers"]) == (8, [3, 7])
    assert linear["kda_layers"] == [0, 1, 2, 4, 5, 6, 8]


def test_only_the_sparse_layers_of_glm_flash_and_its_draft_have_a_cache():
    whole = BUILT_IN["glm-5.3-flash"]
    assert rank.needed_bytes(whole, 1) - rank.needed_bytes(whole, 0) == 12 * (1024 + 132)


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
        ({"architectures": ["LongcatFlashForCausalLM"]}, 8, "cannot yet split Longcat"),
        ({}, 3, "--tp 3 does not divide the model's num_attention_heads, 128"),
        ({}, 32, "128-wide FP8 blocks"),
        ({"q_lora_rank": None}, 8, "q_lora_rank must be a positive integer"),
        ({"quantization_config": {"quant_method": "awq"}}, 8, "this model's are awq"),
    ],
)
def test_what_cannot_be_split_is_named(changes, tp, message):
    with pytest.raises(ValueError, match=message):
        rank.split(V32 | changes, tp)


@pytest.mark.parametrize(
    ("model", "tp", "expected"),
    [
        ("v4-flash", 4, [16, 2, 512, 32320]),
        ("v4-pro", 8, [16, 2, 384, 16192]),
        ("v4.1", 8, [8, 1, 288, 16192]),
    ],
)
def test_a_rank_of_v4_has_its_share_of_four_fields_and_all_of_the_indexer(model, tp, expected):
    whole, share = rank.language_model(BUILT_IN[model]), rank.split(BUILT_IN[model], tp)
    names = ["num_attention_heads", "o_groups", "moe_intermediate_size", "vocab_size"]
    assert [share[name] for name in names] == expected
    assert share.get("dspark_noise_token_id", 0) < share["vocab_size"]
    changed = {name for name in whole if share[name] != whole[name]}
    assert {name for name in changed if not name.startswith("engram_")} - SPECIAL == set(names)


def test_a_rank_of_v4_1_has_its_share_of_engrams_tables():
    share = rank.split(BUILT_IN["v4.1"], 8)
    assert share["engram_num_embeddings"] == pytest.approx([384e6 / 8] * 2, rel=0.001)
    assert share["dspark_noise_token_id"] != share["image_token_id"] < share["vocab_size"]


@pytest.mark.parametrize(
    ("model", "parameters"), [("v4-flash", 284e9), ("v4-pro", 1.6e12), ("v4.1", 552e9)]
)
def test_v4_with_fp8_experts_has_about_a_byte_for_each_published_parameter(model, parameters):
    """The published counts leave out the draft, which adds up to 3%."""
    fp8 = {"expert_dtype": None, "quantization_config": {"quant_method": "fp8"}}
    config = rank.language_model(BUILT_IN[model]) | fp8 | {"engram_layer_ids": []}
    assert 1 <= rank.needed_bytes(config, 0) / parameters < 1.04


def test_fp4_experts_save_15_of_every_32_bytes():
    fp4 = BUILT_IN["v4-flash"]
    saved = rank.needed_bytes(fp4 | {"expert_dtype": None}, 0) - rank.needed_bytes(fp4, 0)
    assert saved == 44 * 256 * 3 * 4096 * 2048 * 15 // 32


@pytest.mark.parametrize(("fp8_kv", "latent_bytes"), [(False, 1152), (True, 656)])
def test_only_the_layers_of_glm_5_3_that_select_have_index_keys(fp8_kv, latent_bytes):
    sizes = [rank.needed_bytes(BUILT_IN["glm-5.3"], tokens, fp8_kv) for tokens in (0, 1)]
    assert sizes[1] - sizes[0] == 79 * latent_bytes + 22 * 132


def test_a_shorter_v4_keeps_every_ratio_and_its_draft():
    config = BUILT_IN["v4-flash"] | {"dspark_target_layer_ids": [40, 41, 42]}
    cut = rank.with_layers(config, 5)
    assert cut["compress_ratios"] == [0, 0, 4, 128, 4, 0]
    assert cut["dspark_target_layer_ids"] == [2, 3, 4]


@pytest.mark.parametrize("layers", range(4, 41))
def test_in_a_shorter_v4_1_every_layer_has_a_source_of_its_own_ratio(layers):
    cut = rank.with_layers(rank.language_model(BUILT_IN["v4.1"]), layers)
    ratios, owners = cut["compress_ratios"], cut["kv_source_layer_ids"]
    assert len(ratios) == layers + 3 and set(ratios[:layers]) == {0, 1, 2}
    for layer, ratio in enumerate(ratios[:layers]):
        earlier = [ratios[owner] for owner in owners if owner <= layer]
        assert earlier[-1:] == ([ratio] if ratio else [])
    assert set(owners) <= set(cut["index_source_layer_ids"]) <= set(range(layers))
    assert cut["candidate_source_layer_id"] == owners[-1] == ratios.index(1)
    assert 1 <= min(cut["engram_layer_ids"]) <= max(cut["engram_layer_ids"]) < owners[-1]
    assert len(cut["engram_num_embeddings"]) == len(cut["engram_layer_ids"])
