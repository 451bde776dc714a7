"""One rank of MiniMax and of Qwen."""

import pytest

from nsa_plugin.bench import models, rank
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.models import BUILT_IN, known_name


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("MiniMaxAI/MiniMax-M3", "minimax-m3"),
        ("m3", "minimax-m3"),
        ("MiniMaxAI/MiniMax-M3.1-Flash", "minimax-m3.1"),
        ("Qwen/Qwen3.8-Flash-Next", "qwen3.8-flash-next"),
        ("Qwen/Qwen4-35B-A3B", "qwen4"),
        ("Qwen/Qwen3.8-Flash-Next-FP8", "Qwen/Qwen3.8-Flash-Next-FP8"),  # the preset is in bf16
    ],
)
def test_published_names(typed, name):
    assert known_name(typed, BUILT_IN) == name


@pytest.mark.parametrize(
    ("model", "tp", "heads", "kv_heads", "alike"),
    [
        ("minimax-m3", 8, 8, 1, 2),
        ("minimax-m3", 2, 32, 2, 1),
        ("qwen3.8-flash-next", 4, 6, 1, 4),
        ("qwen4", 1, 16, 2, 1),
    ],
)
def test_kv_heads_are_divided_and_then_repeated(model, tp, heads, kv_heads, alike):
    whole, share = rank.language_model(BUILT_IN[model]), rank.split(BUILT_IN[model], tp)
    assert (share["num_attention_heads"], share["num_key_value_heads"]) == (heads, kv_heads)
    assert family_of(whole).ranks_with_one_selection(whole, tp) == alike
    if model.startswith("minimax"):
        assert share["sparse_attention_config"]["sparse_num_index_heads"] == kv_heads
    else:
        assert share["indexer_n_heads"] == 4 and share["linear_num_key_heads"] == 16 // tp


def test_ranks_that_can_neither_divide_nor_repeat_kv_heads_are_refused():
    config = rank.language_model(BUILT_IN["minimax-m3"]) | {"num_attention_heads": 96}
    with pytest.raises(ValueError, match="--tp 6 does not divide the model's sparse_num_index"):
        rank.split(config, 6)


@pytest.mark.parametrize(
    ("model", "billions"), [("minimax-m3", 428), ("qwen3.8-flash-next", 125), ("qwen4", 35)]
)
def test_the_weights_are_about_as_many_as_the_models_are_known_for(model, billions):
    """Qwen's figures leave out its n-gram table, and so does the estimate."""
    parameters = rank.needed_bytes(rank.language_model(BUILT_IN[model]), 0) / 2
    assert parameters == pytest.approx(billions * 1e9, rel=0.05)


def test_a_cut_minimax_keeps_its_first_layers_and_fp8_stands_in_for_nvfp4():
    config, replaced = models.for_random_weights(
        rank.language_model(BUILT_IN["minimax-m3.1"]), None
    )
    assert replaced == "NVFP4" and rank.split(config, 8)["intermediate_size"] == 384
    cut = rank.with_layers(rank.split(BUILT_IN["minimax-m3"], 8), 5)
    text = family_of(cut).as_published(cut)["text_config"]
    assert text["moe_layer_freq"] == [0, 0, 0, 1, 1] and "model_type" not in text
    assert text["sparse_attention_config"]["sparse_attention_freq"] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(("model", "is_inferred"), [("qwen4", True), ("qwen3.8-flash-next", False)])
def test_an_inferred_shape_and_a_cut_table_are_named(model, is_inferred):
    whole = rank.language_model(BUILT_IN[model])
    family = family_of(whole)
    served = rank.split(family.without_extras(whole), 1)
    notes = " ".join(family.differences(whole, served, 1))
    assert ("inferred" in notes) == is_inferred
    assert f"{served['ngram_vocab_size_base']:,} rows" in notes
