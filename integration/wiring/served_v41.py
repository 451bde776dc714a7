"""SGLang's real backend, KV pool and indexers for DeepSeek-V4.1, without a server."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention import deepseek_v4_backend as stock
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.models import deepseek_v4 as stock_model

from integration.probe import v41_judge
from integration.wiring.served_v4 import SCALE, TOKENS, TOP_K, kv_pool
from nsa_plugin.settings import FAST_SWITCHES

RATIOS, SOURCES, INDEXED, PAGE = (0, 2, 1, 1), (1, 2), (1, 2, 3), 256
"""Layer 1 takes the full top-k, layer 2 publishes candidates, and layer 3 selects among them."""
BLOCKS, WIDTH, SLACK = TOP_K + 8, 32, 1e-4
CONFIG = {
    "model_type": "deepseek_v41",
    "compress_ratios": RATIOS,
    "kv_source_layer_ids": SOURCES,
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": BLOCKS,
    "candidate_block_size": 8,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": WIDTH,
    "hidden_size": WIDTH,
    "rms_norm_eps": 1e-6,
}


def attention_layer(config, layer_id, device):
    """Stock's layer with only its indexer, whose weights are small integers.

    So its projections round alike in any batch.
    """
    from sglang.srt.layers.attention.dsv4.dsv41_sparse import DeepseekV41Indexer

    layer = object.__new__(stock_model.MQALayer)
    torch.nn.Module.__init__(layer)
    layer.layer_id, layer.compress_ratio, layer.compressor = layer_id, RATIOS[layer_id], None
    layer.indexer = DeepseekV41Indexer(config, layer_id, 512, None, "").to(device)
    dice = torch.Generator().manual_seed(layer_id)
    for weight in layer.indexer.parameters():
        weight.data.copy_(torch.randint(-2, 3, weight.shape, generator=dice))
    angles = torch.arange(TOKENS)[:, None] * torch.rand(32, generator=dice)
    layer.freqs_cis = torch.polar(torch.ones_like(angles), angles).to(device)
    return layer


def as_v41(runner, **config):
    """Turn the runner of `start_v4` into one of V4.1."""
    vars(runner.model_config.hf_config).update(CONFIG | config)
    heads, device = runner.model[0].tp_q_head_num, runner.device
    runner.token_to_kv_pool = kv_pool(device, RATIOS, kv_source_layers=SOURCES, full_size=TOKENS)
    runner.model = torch.nn.ModuleList(
        [RadixAttention(heads, 512, SCALE, 1, index) for index in range(len(RATIOS))]
        + [attention_layer(runner.model_config.hf_config, index, device) for index in INDEXED]
    )


class V41:
    """A model whose index caches are full of random keys, in pages of random order."""

    def __init__(self, served, arena):
        self.served, self.backend, self.arena = served, served.backend, arena
        self.runtime, self.layers = served.runtime, list(served.runner.model[len(RATIOS) :])
        self.pool, self.table = self.backend.token_to_kv_pool, self.backend.req_to_token
        self.pool.full_to_swa_index_mapping = torch.arange(TOKENS + PAGE).to(arena.device) % TOKENS
        arena.random.manual_seed(0)
        for layer_id in SOURCES:
            cache = self.pool.get_index_k_with_scale_buffer(layer_id)
            cache.copy_(torch.randint(256, cache.shape, generator=arena.random))
            cache[:, 64 * 64 :] = cache[:, 64 * 64 :] % 2 + 126
        for row in self.table:
            pages = arena.permutation(TOKENS // PAGE)[:, None] + 1
            row.copy_((pages * PAGE + torch.arange(PAGE)).flatten())

    def batch(self, mode, new, total, padded=None):
        """Return a batch, with each layer's `x` and `q_lora` as its `inputs`."""
        rows, integers = padded or sum(new), self.table.new_tensor
        requests = list(range(len(new), 0, -1))
        places = [
            (request, position)
            for request, n, t in zip(requests, new, total, strict=True)
            for position in range(t - n, t)
        ]
        lengths = integers(total).long() - integers(new) * (mode is ForwardMode.TARGET_VERIFY)
        padding = [0] * (rows - len(places))
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=len(new),
            input_ids=integers([0] * rows),
            req_pool_indices=integers(requests).long(),
            seq_lens=lengths,
            out_cache_loc=integers([int(self.table[each]) for each in places] + padding).long(),
            seq_lens_sum=sum(total),
            seq_lens_cpu=lengths.cpu(),
            positions=integers([position for _, position in places] + padding).long(),
            extend_num_tokens=sum(new),
            extend_seq_lens=integers(new),
            extend_seq_lens_cpu=new,
            extend_start_loc=integers(new).cumsum(0).int() - integers(new),
            spec_info=SimpleNamespace(draft_token_num=new[0]),
        )
        batch.row_requests = [request for request, _ in places]
        inputs = self.arena.normal(len(INDEXED), 2, rows, WIDTH).round()
        batch.inputs = inputs.bfloat16().to(self.arena.device)
        return batch

    def prefill(self, new, total, padded=None):
        return self.batch(ForwardMode.EXTEND, new, total, padded)

    def select(self, batch, tail=False):
        """Run the indexers as the model does, and return what the judge needs of each layer."""
        self.backend.init_forward_metadata(batch)
        return self.run_layers(batch, tail)

    def run_layers(self, batch, tail=False):
        rows, found = torch.arange(len(batch.row_requests), device=self.arena.device), []
        for layer, (x, q_lora) in zip(self.layers, batch.inputs, strict=True):
            if tail and layer.indexer.is_candidate_source:
                self.backend.enter_late_layer_tail(batch)
                rows = self.backend.forward_metadata.late_layer_tail.rows(rows)
            own = {"x": x[rows], "q_lora": q_lora[rows], "positions": batch.positions[rows]}
            self.backend.forward_low_ratio_sources(layer=layer, forward_batch=batch, **own)
            requests = [batch.row_requests[row] for row in rows]
            selected = self.selected(layer)[: len(rows)].clone()
            found.append(v41_judge.Layer(layer, requests=requests, selected=selected, **own))
        return found

    def selected(self, layer):
        tables = self.backend.forward_metadata.core_attn_metadata
        return tables.sparse_page_indices(layer.compress_ratio)

    def errors(self, layers, slack=SLACK):
        """Return the judge's worst finding for each role."""
        worst = {}
        for layer, _, error in v41_judge.judge(layers, self.pool, self.table, range, slack):
            worst[layer.role] = max(error, worst.get(layer.role, 0))
        assert len(worst) == len(INDEXED)
        return worst

    def assert_right(self, layers):
        assert max(self.errors(layers).values()) <= SLACK


@pytest.fixture
def start_v41(start_v4, arena, monkeypatch):
    """Return a function like `start_v4` that gives a `V41`. Its `config` changes the model's."""
    if arena.device.type == "cpu":  # stock's planners are CUDA, and its kernels are interpreted
        monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
        monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", "0")
        monkeypatch.setattr(stock, "_create_flashmla_metadata", object)
        kernels = inspect.getmodule(stock.BuildCausalSwaPageIndices)
        monkeypatch.setattr(kernels, "_inputs_on_cuda", lambda *_, **__: True)

    def start_v41(fast=FAST_SWITCHES, edit=lambda runner: None, config=(), **options):
        def both(runner):
            as_v41(runner, **dict(config))
            edit(runner)

        return V41(start_v4(fast, edit=both, **options), arena)

    return start_v41
