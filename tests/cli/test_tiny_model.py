import json
import resource

import pytest
import torch
from safetensors.torch import load_file

from nsa_plugin.cli import main
from nsa_plugin.local_server import published_features
from nsa_plugin.local_server.tiny_model import read_weights, write_tiny_model


@pytest.mark.parametrize(
    ("arch", "draft"), [("v32", "2.eh_proj"), ("glm-shared", "4.eh_proj"), ("v4", "3.e_proj")]
)
def test_tiny_model_has_scaled_distinct_weights_and_a_draft_layer(arch, draft, tmp_path, capsys):
    assert main(["tiny-model", str(tmp_path), "--arch", arch]) == 0
    tensors = load_file(tmp_path / "model.safetensors")
    assert f"model.layers.{draft}.weight" in tensors
    matrices = [t for name, t in tensors.items() if t.ndim == 2 and not name.endswith("ape")]
    assert all(abs(t[:64].float().std() * t.shape[1] ** 0.5 - 1) < 0.05 for t in matrices)
    assert len({tuple(t[0, :8].tolist()) for t in matrices}) == len(matrices)
    assert all((t == 1).all() for name, t in tensors.items() if name.endswith("norm.weight"))

    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert main(["tiny-model", str(tmp_path)]) == 2
    assert "not an empty directory" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_fp8_weights_round_the_bf16_ones_and_give_each_rank_whole_blocks(tmp_path):
    plain = load_file(write_tiny_model(tmp_path / "bf16", "glm", heads=8) / "model.safetensors")
    fp8 = tmp_path / "fp8"
    assert (
        main(["tiny-model", str(fp8), "--arch", "glm", "--heads", "8", "--fp8", "--tp", "4"]) == 0
    )
    stored, read = load_file(fp8 / "model.safetensors"), read_weights(fp8)
    assert read.keys() == plain.keys()
    name = "model.layers.1.self_attn.kv_a_proj_with_mqa.weight"
    codes, scales = stored[name], stored[f"{name}_scale_inv"]
    assert (codes.dtype, scales.shape) == (torch.float8_e4m3fn, (5, 8))
    assert len(scales.unique()) >= 3
    assert torch.equal(
        read[name][512:, 128:256].float(), codes[512:, 128:256].float() * scales[4, 1]
    )
    assert 0.01 < (read[name] - plain[name]).float().norm() / plain[name].float().norm() < 0.04
    assert stored["model.layers.1.mlp.experts.0.up_proj.weight"].shape == (4 * 128, 1024)
    for kept in ("mlp.gate", "self_attn.indexer.weights_proj", "eh_proj"):
        assert stored[f"model.layers.2.{kept}.weight"].dtype == torch.bfloat16


def test_v4s_sinks_differ_by_head_and_by_layer(tmp_path):
    tensors = load_file(write_tiny_model(tmp_path, "v4", heads=8) / "model.safetensors")
    sinks = torch.cat([own for name, own in tensors.items() if name.endswith("attn_sink")])
    assert len(sinks.unique()) == 4 * 8 and sinks.std() > 1


def fp4_value(code):
    """The e2m1 format: a sign, two bits of exponent with a bias of 1, and one of mantissa."""
    exponent, mantissa = code >> 1 & 3, code & 1
    size = (1 + mantissa / 2) * 2 ** (exponent - 1) if exponent else mantissa / 2
    return -size if code & 8 else size


def test_v4_flash_has_deepseeks_names_fp4_experts_and_hash_layers(tmp_path, capsys):
    plain = read_weights(write_tiny_model(tmp_path / "bf16", "v4", heads=8))
    flash = tmp_path / "flash"
    assert main(["tiny-model", str(flash), "--arch", "v4-flash", "--heads", "8"]) == 0
    assert "FP4_EXPERTS=0" not in capsys.readouterr().out
    stored, read = load_file(flash / "model.safetensors"), read_weights(flash)

    codes, scales = (stored[f"layers.2.ffn.experts.5.w2.{part}"] for part in ("weight", "scale"))
    assert (codes.dtype, codes.shape) == (torch.int8, (1024, 128))
    assert (scales.dtype, scales.shape) == (torch.float8_e8m0fnu, (1024, 8))
    nibbles = [byte >> shift & 15 for byte in codes[7].tolist() for shift in (0, 4)]
    exponents = scales[7].view(torch.uint8).tolist()
    row = [fp4_value(code) * 2 ** (exponents[i // 32] - 127) for i, code in enumerate(nibbles)]
    expert = "model.layers.2.mlp.experts.5.down_proj.weight"
    assert read[expert][7].tolist() == row
    assert (
        0.05 < (read[expert] - plain[expert]).float().norm() / plain[expert].float().norm() < 0.15
    )

    for name in ("layers.2.ffn.shared_experts.w1", "layers.1.attn.wo_a", "mtp.0.e_proj"):
        assert stored[f"{name}.weight"].dtype == torch.float8_e4m3fn
    table = stored["layers.1.ffn.gate.tid2eid"]
    assert table.unique().tolist() == list(range(16)) and (table[:, 0] != table[:, 1]).all()
    assert "layers.2.ffn.gate.bias" in stored and "layers.2.ffn.gate.tid2eid" not in stored


def test_v41_flash_is_nested_and_has_a_vision_tower_and_engram(tmp_path):
    write_tiny_model(tmp_path, "v4.1-flash", heads=8)
    config = json.loads((tmp_path / "config.json").read_text())
    assert "hidden_size" not in config and config["text_config"]["num_attention_heads"] == 8
    tokens = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    assert tokens["<image>"] == config["image_token_id"] and len(set(tokens.values())) == 4096

    stored = load_file(tmp_path / "model.safetensors")
    rows = config["text_config"]["engram_num_embeddings"][0]
    assert stored["layers.1.engram.embed.scale"].shape == (rows, 256 // 32)
    assert stored["layers.0.attn.wq_a.scale"].shape == (1024 // 32, 1024 // 32)
    assert stored["vision.blocks.0.mlp.w1.weight"].dtype == torch.bfloat16


def test_minimaxs_index_heads_follow_its_heads_and_its_norms_store_their_gain_less_one(tmp_path):
    write_tiny_model(tmp_path, "minimax-m3.1", heads=16)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    index_heads = text["sparse_attention_config"]["sparse_num_index_heads"]
    assert (text["num_attention_heads"], text["num_key_value_heads"], index_heads) == (16, 1, 1)
    stored, layer = read_weights(tmp_path), "language_model.model.layers.0"
    assert stored[f"{layer}.self_attn.index_q_proj.weight"].shape == (128, 1024)
    assert not stored[f"{layer}.input_layernorm.weight"].any()


def test_engrams_tables_at_full_size_are_those_of_the_published_v41():
    assert published_features.engram()["engram_num_embeddings"] == [384_006_168, 384_016_682]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "not by 3"),
        ("--tp 8 --heads 12", "8 ranks cannot share 12 heads"),
        ("--tp 8 --heads 8 --fp8", "even count of heads"),
        ("--arch v4 --fp8", "cannot be changed"),
        ("--arch v4.1 --heads 8 --tp 2", "whole groups of 8 heads"),
        ("--arch v4-pro --heads 24 --tp 2", "whole groups of 8 heads"),
        ("--arch glm-5.3 --heads 8 --tp 8", "even count of heads"),
        ("--arch glm-flash --fp8", "cannot be changed"),
        ("--arch MiniMax-M3 --fp8", "cannot be changed"),
        ("--arch minimax-m3 --heads 24", "16 heads for each KV head"),
        ("--arch minimax-m3 --heads 48 --tp 2", "neither share nor repeat 3 KV heads"),
    ],
)
def test_a_model_that_could_not_be_served_is_not_written(flags, message, tmp_path, capsys):
    assert main(["tiny-model", str(tmp_path / "model"), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["new", "."])
def test_a_write_that_runs_out_of_room_is_named_and_undone(name, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        assert main(["tiny-model", str(tmp_path / name), "--heads", "2"]) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be written" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
