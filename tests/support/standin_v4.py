"""SGLang's backends for DeepSeek-V4 without a server, driven as its graph runners drive them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from nsa_plugin.check.standin import model_runner
from nsa_plugin.metadata import Mode
from nsa_plugin.serving.entry import install
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock.batches import graph_batch
from nsa_plugin.serving.stock.drafts import steps_of
from tests.support.standin_dsa import draft_factory

HEADS = 2


def base_runner(
    req_to_token: torch.Tensor, steps: int, **flags: Any
) -> AbstractContextManager[SimpleNamespace]:
    """Give this process a server's flags, with EAGLE if there are draft steps."""
    graphs = default_cuda_graph_config()
    graphs.decode.backend, graphs.prefill.backend = "full", "disabled"
    return model_runner(
        req_to_token,
        steps + 1 if steps else None,
        heads=HEADS,
        attention_backend="dsv4",
        speculative_algorithm="EAGLE" if steps else None,
        cuda_graph_config=graphs,
        **flags,
    )


def v4_runner(base: SimpleNamespace, ratios: Sequence[int], full_to_window: torch.Tensor) -> Any:
    """Return a copy of a `base_runner`, for a V4 whose layers have `ratios`.

    Without a compressed layer, it is the draft's. Its caches hold only a few pages.
    """
    requests = len(base.req_to_token_pool.req_to_token)
    pool = DeepSeekV4TokenToKVPool(
        max_num_reqs=requests,
        swa_size=2048,
        c4_size=512,
        c128_size=16,
        c4_state_pool_size=64,
        c128_state_pool_size=requests * 256,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        device=base.device,
        enable_memory_saver=False,
        compression_ratios=list(ratios),
    )
    pool.register_mapping(full_to_window)
    runner, drafts = copy.copy(base), get_spec().speculative_num_draft_tokens
    runner.page_size, runner.token_to_kv_pool = 256, pool
    runner.is_draft_worker = not any(ratios)
    runner.spec_algorithm = SpeculativeAlgorithm.EAGLE if drafts else SpeculativeAlgorithm.NONE
    runner.model = RadixAttention(HEADS, 512, 512**-0.5, 1, 0)
    vars(runner.model_config).update(head_dim=512, v_head_dim=512)
    vars(runner.model_config.hf_config).update(
        architectures=["DeepseekV4ForCausalLM"], index_topk=512, index_n_heads=64
    )
    if not runner.is_draft_worker:  # the draft shares the target's config
        runner.model_config.hf_config.compress_ratios = list(ratios)
    return runner


def create_backends(target: Any, draft: Any, steps: int, selected: bool) -> dict[Mode, Any]:
    """Create a server's backends through SGLang's factories, by the mode of their graphs.

    `draft` is read only with steps.
    """
    install()
    SELECTED.put(target.server_args, selected)
    backend = ATTENTION_BACKENDS["dsv4"](target)
    if not steps:
        return {Mode.DECODE: backend}
    draft.attn_backend = ATTENTION_BACKENDS["dsv4"](draft)
    factory = draft_factory(draft, steps)
    return {
        Mode.DECODE: factory.create_decode_backend(),
        Mode.TARGET_VERIFY: backend,
        Mode.DRAFT_EXTEND: factory.create_draft_extend_backend(),
    }


class GraphRunner:
    """One backend's graphs, which hold only its metadata. On the CPU, a replay runs that anew."""

    def __init__(self, backend: Any, mode: Mode, batch_sizes: Sequence[int]) -> None:
        self.backend, self.mode, most = backend, mode, max(batch_sizes)
        width = 1 if mode is Mode.DECODE else backend.speculative_num_draft_tokens
        self.new_slots = width * len(steps_of(backend))
        """How many a request has in a replay."""
        self._seq_lens = torch.ones(most, dtype=torch.int64, device=backend.device)
        self._requests = torch.zeros_like(self._seq_lens)
        self._slots = self._requests.new_zeros(most * self.new_slots)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Any]]] = {}
        backend.init_cuda_graph_state(most, most * width)
        for size in sorted(batch_sizes, reverse=True):
            batch = self.static_batch(size)
            backend.init_forward_metadata_out_graph(batch, in_capture=True)
            backend.init_forward_metadata_in_graph(batch)
            backend.on_after_cuda_graph_warmup()
            if self._seq_lens.is_cuda:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    backend.init_forward_metadata_in_graph(batch)
                self._graphs[size] = graph, self._metadata()

    def load(
        self, size: int, seq_lens: torch.Tensor, requests: torch.Tensor, slots: torch.Tensor
    ) -> Any:
        """Copy a batch into the graphs' inputs, with padding. Return what a backend is shown."""
        for static, values, padding in (
            (self._seq_lens, seq_lens, 1),
            (self._requests, requests, 0),
            (self._slots, slots, 0),
        ):
            static.fill_(padding)[: len(values)] = values
        batch = self.static_batch(size)
        batch.out_cache_loc, batch.seq_lens_cpu = slots, batch.seq_lens.cpu()
        return batch

    def replay(self, batch: Any) -> list[Any]:
        """Return the metadata that each step's layers would read."""
        self.backend.init_forward_metadata_out_graph(batch)
        return self.run_graph(batch.batch_size)

    def run_graph(self, size: int) -> list[Any]:
        if not self._graphs:
            self.backend.init_forward_metadata_in_graph(self.static_batch(size))
            return self._metadata()
        graph, metadata = self._graphs[size]
        graph.replay()
        return metadata

    def _metadata(self) -> list[Any]:
        return [step.forward_metadata for step in steps_of(self.backend)]

    def static_batch(self, size: int) -> Any:
        batch: Any = graph_batch(self.mode, self._seq_lens[:size], self._requests[:size])
        batch.out_cache_loc = batch.positions = self._slots[: size * self.new_slots]
        return batch
