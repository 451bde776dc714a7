"""SGLang's real backend and KV pool for DeepSeek-V4, without a server."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from integration.wiring.served import start_runtime
from nsa_plugin import counters
from nsa_plugin.check.standin import model_runner
from nsa_plugin.serving import log, model
from nsa_plugin.settings import Settings
from nsa_plugin.verify.replays import ReplayVerifier

RATIOS, TOKENS, SCALE, TOP_K = (0, 4, 128), 8192, 512**-0.5, 512


class Indexer(C4Indexer):
    """Stock's projections are CUDA. Here a row's latent is its query, and its input its gates."""

    def __init__(self):
        torch.nn.Module.__init__(self)
        self.layer_id, self.n_heads = RATIOS.index(4), 2
        self.compressor = self.alt_streams = None

    def compute_weights(self, x, skip_scale=False):
        return x

    def compute_q(self, q_lora, positions, weight):
        turned = q_lora * (1 - positions[:, None] % 2 * 2)
        return turned.view(len(q_lora), 2, 128).to(torch.float8_e4m3fn), weight[..., None]


def kv_pool(device, ratios=RATIOS, **options):
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=4,
        swa_size=TOKENS,
        c4_size=TOKENS // 4,
        c128_size=TOKENS // 128,
        c4_state_pool_size=64,
        c128_state_pool_size=512,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        device=str(device),
        enable_memory_saver=False,
        compression_ratios=list(ratios),
        **options,
    )


@pytest.fixture
def start_v4(hopper, arena, watcher, monkeypatch, tmp_path):
    """Return a function that gives the runtime and its backend. The layers have `RATIOS`."""
    monkeypatch.setattr(model, "is_hopper", lambda device: True)
    monkeypatch.setattr(counters.BATCHES, "_events", {})
    watcher.verifier = ReplayVerifier(1, tmp_path)
    log.warn_once.cache_clear()

    def start_v4(fast=(), heads=2, ratios=RATIOS, edit=None, verify=True, **flags):
        table = torch.zeros(4, TOKENS, dtype=torch.int32, device=arena.device)
        flags["cuda_graph_config"] = default_cuda_graph_config()
        flags["cuda_graph_config"].prefill.backend = "breakable"
        runner = stack.enter_context(
            model_runner(table, attention_backend="dsv4", heads=heads, **flags)
        )
        vars(runner).update(page_size=256, token_to_kv_pool=kv_pool(arena.device))
        runner.spec_algorithm = SpeculativeAlgorithm.NONE
        vars(runner.model_config).update(head_dim=512, v_head_dim=512)
        vars(runner.model_config.hf_config).update(
            architectures=["DeepseekV4ForCausalLM"],
            compress_ratios=ratios,
            index_topk=TOP_K,
            index_n_heads=64,
        )
        layers = [RadixAttention(heads, 512, SCALE, 1, index) for index in range(len(RATIOS))]
        indexer = Indexer()
        runner.model = torch.nn.ModuleList([*layers, indexer])
        if edit:
            edit(runner)
        settings = Settings(int(verify), True, False, tmp_path, frozenset(fast))
        runtime = start_runtime(monkeypatch, runner, settings, watcher if verify else None)
        runtime.serve(lambda: DeepseekV4AttnBackend(runner), runner, "target")
        backend = runtime.backends["target"]
        return SimpleNamespace(
            runtime=runtime, backend=backend, runner=runner, layers=layers, indexer=indexer
        )

    with contextlib.ExitStack() as stack:
        yield start_v4


def reasons(served):
    return {report.feature: report.reason for report in served.runtime.reports()}
