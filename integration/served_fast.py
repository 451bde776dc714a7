"""The fast backend without a server: stand-ins for the model, the cache and a prefill batch."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from nsa_plugin.serving.dsa.topk import keep_selection
from sglang.srt import utils
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from nsa_plugin import Mode, counters
from nsa_plugin.reference import attention, select
from nsa_plugin.serving.dsa import choice
from nsa_plugin.serving.runtime import runtime
from nsa_plugin.settings import FAST_PARTS

TOP_K, SCALE = 64, 0.1


def layer(heads, width=576, value_width=512):
    counts = dict.fromkeys(("tp_q_head_num", "tp_k_head_num", "tp_v_head_num"), heads)
    widths = {"head_dim": width, "v_head_dim": value_width}
    others = {"layer_id": 0, "scaling": SCALE, "logit_cap": 0.0, "is_cross_attention": False}
    return SimpleNamespace(**counts, **widths, **others)


@pytest.fixture
def start_fast(start, monkeypatch, arena):
    monkeypatch.setattr(choice, "is_hopper", lambda device: True)
    monkeypatch.setattr(utils, "get_device_sm", lambda: 90)
    monkeypatch.setattr(counters.BATCHES, "_events", {})

    def with_a_layer(module, runner):
        module.attn_mha, module.layer_id, module.skip_topk = layer(2, 192, 128), 0, False
        runner.model.add_module("attention", module)
        pool = runner.token_to_kv_pool
        keys = arena.normal(int(runner.req_to_token_pool.req_to_token.max()) + 1, 576).bfloat16()
        if pool.dsa_kv_cache_store_fp8:
            keys = attention.as_fp8_rows(keys[:, :512], keys[:, 512:])
        pool.keys, pool.size, pool.page_size = keys.to(arena.device), len(keys), 64
        pool.get_key_buffer = lambda layer_id: pool.keys[:, None]

    def start_fast(steps=0, attention_layer=None, **flags):
        flags = {"fast": FAST_PARTS, "heads": 16, "index_topk": TOP_K, "width": 2600} | flags
        return start(
            steps, edit=partial(with_a_layer, attention_layer or torch.nn.Module()), **flags
        )

    return start_fast


def features():
    return {report["feature"]: report["reason"] for report in runtime().status()["features"]}


def prefill_batch(served, new, total):
    def on_device(values):
        return torch.tensor(values, device=served.pool.device)

    prefix = [whole - own for own, whole in zip(new, total, strict=True)]
    batch = vars(served.batch(Mode.DECODE, total, None)) | {
        "forward_mode": ForwardMode.EXTEND,
        "seq_lens": on_device(total),
        "req_pool_indices": on_device(range(1, len(new) + 1)),
        "seq_lens_cpu": torch.tensor(total),
        "seq_lens_sum": sum(total),
        "extend_seq_lens": on_device(new).int(),
        "extend_seq_lens_cpu": new,
        "extend_prefix_lens": on_device(prefix).int(),
        "extend_prefix_lens_cpu": prefix,
        "extend_num_tokens": sum(new),
        "input_ids": range(sum(new)),
        "get_max_chunk_capacity": lambda: 2**17,
    }
    unset = ("attn_cp_metadata", "global_num_tokens_cpu", "dp_padding_mode")
    return SimpleNamespace(**batch, **dict.fromkeys(unset))


def select_in_prefill(backend, batch, arena):
    """Return the selection as the indexer would get it, and the positions that it should name."""
    metadata = backend.get_indexer_metadata(0, batch)
    starts, _ = metadata.get_indexer_kvcache_range()
    scores = arena.normal(len(starts), batch.seq_lens_sum).to(arena.device)
    picked = keep_selection(lambda m: m.topk_transform(scores, TOP_K, ks=starts), metadata)
    lengths = metadata.get_seqlens_expanded()
    return picked, select.select_topk(scores, lengths, TOP_K, starts=starts), starts
