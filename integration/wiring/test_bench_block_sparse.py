"""Bench's ranks of MiniMax and Qwen, in SGLang's own config classes and pools."""

import pytest
import torch
from sglang.srt.configs.model_config import ModelConfig

from nsa_plugin.bench import caches, models, rank
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.model_files import write_model

pytestmark = pytest.mark.sglang("1.0.1")


@pytest.mark.parametrize(
    ("model", "heads"),
    [("minimax-m3", (8, 1, 128)), ("qwen3.8-flash-next", (6, 1, 256)), ("qwen4", (16, 2, 256))],
)
def test_sglang_reads_a_rank_as_a_text_model_with_its_heads(model, heads, tmp_path):
    whole = rank.language_model(models.BUILT_IN[model])
    share = rank.split(family_of(whole).without_extras(whole), models.default_tp(model))
    write_model(share, tmp_path)
    read = ModelConfig(str(tmp_path))
    assert (read.num_attention_heads, read.get_total_num_kv_heads(), read.head_dim) == heads
    assert not read.is_multimodal and read.dtype == torch.bfloat16


def test_a_fill_gives_every_slot_of_minimaxs_pool_its_own_keys_values_and_index_key():
    from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool

    layers = {"dense_layer_ids": [0], "sparse_layer_ids": [1], "start_layer": 0, "end_layer": 2}
    sizes = (1024, 128, torch.bfloat16, 1, 128, 128)
    pool = MiniMaxSparseKVPool(*sizes, device="cpu", disable_value_sparse_layer_ids=[1], **layers)
    buffers = [pool.get_key_buffer(1), pool.get_value_buffer(1), pool.get_index_k_buffer(1)]
    for buffer in buffers:
        buffer[128:256].normal_()
    caches.spread(pool, is_draft=False)
    for rows in (buffer[1:, 0].float() for buffer in buffers):
        assert len(rows.unique(dim=0)) == len(rows)
        assert rows.std().item() == pytest.approx(1, abs=0.05)
