"""What bench makes of the configs that operators have."""

import json

import pytest

from nsa_plugin.bench import models, rank
from nsa_plugin.bench.models import BUILT_IN

V32 = BUILT_IN["v32"]
BF16 = {name: value for name, value in V32.items() if name != "quantization_config"}
ODD_VALUES = (None, True, -1, 0, 6, 1.5, "", "128", [], [None], [[1]], {}, {"a": 1})
ALWAYS_TRIED = ("text_config", "layer_types", "quantization_config", "n_shared_experts")


def prepare(config, directory=None):
    """Take a config through every step between reading it and serving it."""
    config = rank.language_model(config)
    config, replaced = models.for_random_weights(config, directory)
    share = rank.with_layers(rank.split(config, 8), 4)
    assert rank.layers_that_fit(share, 8192, 2**40) == 4
    return share, replaced


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quantization_config": {"quant_method": "w4afp8"}}, "w4afp8"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}, "awq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization_config": {"quant_algo": "FP8"}}, "another FP8 layout"),
        ({"quantization_config": {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization_config": {"bits": 4}}, "a format with no name"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
    ],
)
def test_fp8_stands_in_for_weights_that_bench_cannot_make(changes, name):
    share, replaced = prepare(BF16 | changes)
    assert replaced == name
    assert share["quantization_config"]["weight_block_size"] == [128, 128]
    assert share["moe_intermediate_size"] == 256 and "compression_config" not in share


def test_bf16_and_fp8_weights_stay_as_they_are(tmp_path):
    assert models.for_random_weights(BF16, tmp_path) == (BF16, None)
    assert models.for_random_weights(V32, tmp_path) == (V32, None)


def test_the_quantisation_is_read_from_modelopts_own_file(tmp_path):
    file = tmp_path / "hf_quant_config.json"
    file.write_text(json.dumps({"producer": {}, "quantization": {"quant_algo": "W4A8_AWQ"}}))
    share, replaced = prepare(BF16, tmp_path)
    assert (replaced, share["quantization_config"]["quant_method"]) == ("W4A8_AWQ", "fp8")
    for damaged in ("", "[]", "{}", "[" * 100_000, '{"quantization": "fp8"}'):
        file.write_text(damaged)
        with pytest.raises(ValueError, match=r"hf_quant_config\.json has no"):
            prepare(BF16, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_attention_heads": "128"}, 'a positive integer, but it is the string "128"'),
        ({"num_attention_heads": 128.0}, "a positive integer, but it is the decimal 128.0"),
        ({"hidden_size": True}, "a positive integer, but it is the boolean true"),
        ({"q_lora_rank": None}, "a positive integer, but it is missing"),
        ({"quantization_config": "fp8"}, 'an object, but it is the string "fp8"'),
        ({"architectures": "DeepseekV32ForCausalLM"}, "a list of strings, but it is the string"),
    ],
)
def test_a_field_of_the_wrong_type_is_named_with_its_type(changes, message):
    with pytest.raises(ValueError, match=f"the config's {next(iter(changes))} must be {message}"):
        prepare(V32 | changes)


def test_a_pattern_that_is_a_period_is_passed_on():
    assert prepare(V32 | {"sliding_window_pattern": 6})[0]["sliding_window_pattern"] == 6


@pytest.mark.parametrize("model", BUILT_IN)
def test_any_value_in_any_field_gives_a_rank_or_a_cause(model):
    whole, refused = rank.language_model(BUILT_IN[model]), set()
    for value in ODD_VALUES:
        changed = {name: {name: value} for name in (*whole, *ALWAYS_TRIED)}
        for outer in ("quantization_config", "sparse_attention_config"):
            for name in whole.get(outer, ()):
                changed[name] = {outer: whole[outer] | {name: value}}
        for name, changes in changed.items():
            try:
                prepare(whole | changes)
            except ValueError:
                refused.add(name)
    assert refused >= {"quantization_config", "n_shared_experts", "text_config"}
    assert refused & {"index_topk", "sparse_num_index_heads", "indexer_n_heads"}
    assert not refused & {"rope_theta", "hidden_act"}
    assert ("layer_types" in refused) == model.startswith("qwen")
