"""One sparse layer of MiniMax-M3 or of Qwen without a server, on SGLang's own classes.

Every token's inputs are fixed in advance, so that what it should give depends only on its request
and its position, however it is batched. The caches start as NaN.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from transformers import PretrainedConfig

from integration.wiring.served import start_runtime
from nsa_plugin import counters
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.check.standin import model_runner
from nsa_plugin.serving import entry, log, model
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.settings import FAST_SWITCHES, Settings
from nsa_plugin.verify.replays import ReplayVerifier

LAYER, REQUESTS, DRAFTS = 0, 4, 4


def poison(cache):
    cache.view(torch.uint8).fill_(255)


class Layer:
    """Requests are numbered from 1, as in `req_to_token`. Row 0 is the graphs' padding."""

    def __init__(self, runner, seed):
        self.runner, self.device = runner, torch.device(runner.device)
        self.slots = runner.req_to_token_pool.req_to_token
        self._random = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        """Return a value for each token of each request."""
        values = torch.randn(*self.slots.shape, *shape, generator=self._random)
        return values.to(self.device, torch.bfloat16)

    def batch(self, mode, spans):
        """`spans` has a request, its first new position and its length, for each request."""

        def tensor(values, dtype=torch.int64):
            return torch.tensor(values, dtype=dtype, device=self.device)

        new = [end - first for _, first, end in spans]
        requests = tensor([request for request, first, end in spans for _ in range(first, end)])
        positions = tensor([place for _, first, end in spans for place in range(first, end)])
        lengths = [first if mode.is_target_verify() else end for _, first, end in spans]
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=len(spans),
            input_ids=requests,
            req_pool_indices=tensor([request for request, *_ in spans]),
            seq_lens=tensor(lengths),
            out_cache_loc=self.slots[requests, positions].long() * (requests > 0),
            seq_lens_sum=sum(lengths),
        )
        batch.positions, batch.seq_lens_cpu = positions, torch.tensor(lengths)
        if mode.is_target_verify():
            batch.spec_info = SimpleNamespace(draft_token_num=DRAFTS, topk=1)
        elif not mode.is_decode():
            batch.extend_seq_lens, batch.extend_seq_lens_cpu = tensor(new, torch.int32), new
            batch.extend_prefix_lens = batch.seq_lens.int() - batch.extend_seq_lens
        if mode.is_draft_extend_v2():
            batch.spec_info = SimpleNamespace(
                num_tokens_per_req=DRAFTS, num_front_tokens=0, extend_seq_lens_cpu=new
            )
            batch.spec_info.extend_seq_lens_tensor = batch.extend_seq_lens
        return batch

    def run(self, spans, mode=ForwardMode.EXTEND, backend=None):
        """Return the output of a batch that runs outside graphs."""
        backend, batch = backend or self.hybrid, self.batch(mode, spans)
        backend.init_forward_metadata(batch)
        return self.forward_on(backend, batch)

    def forward_on(self, backend, batch):
        with forward_context(ForwardContext(backend)):
            return self.forward(batch, (batch.input_ids, batch.positions))

    def graph(self, mode, size, backend=None):
        """Go through a capture, and return a function that goes through a replay.

        As in a real one, the pass keeps the batch of the capture, whose tensors are overwritten.
        """
        backend, rows = backend or self.hybrid, 1 if mode.is_decode() else DRAFTS
        first = int(mode.is_target_verify())
        padding = [(0, first, first + rows)] * size
        captured = self.batch(mode, padding)
        backend.init_cuda_graph_state(size, size * rows)
        backend.init_forward_metadata_out_graph(captured, in_capture=True)

        def replay(spans):
            live = self.batch(mode, (spans + padding)[:size])
            for name in ("input_ids", "positions", "req_pool_indices", "seq_lens", "out_cache_loc"):
                getattr(captured, name).copy_(getattr(live, name))
            live.num_padding = size - len(spans)
            backend.init_forward_metadata_out_graph(live)
            backend.init_forward_metadata_in_graph(captured)
            return self.forward_on(backend, captured)[: len(spans) * rows]

        return replay


class MiniMaxLayer(Layer):
    PAGE, WIDTH, TOP_K = 128, 700, 3
    DENSE_LAYERS = ()

    def __init__(self, runner, seed, kv_heads=2, **sparse):
        from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool

        super().__init__(runner, seed)
        heads = runner.model_config.num_attention_heads
        sparse = {
            "sparse_index_dim": 128,
            "sparse_num_index_heads": kv_heads,
            "sparse_topk_blocks": self.TOP_K,
            "sparse_block_size": 128,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_attention_freq": [1, *(0 for _ in self.DENSE_LAYERS)],
            "sparse_disable_index_value": [1, *(0 for _ in self.DENSE_LAYERS)],
        } | sparse
        config = PretrainedConfig(
            architectures=["MiniMaxM3SparseForCausalLM"],
            sparse_attention_config=sparse,
            num_key_value_heads=sparse["sparse_num_index_heads"],
            hidden_act="swigluoai",
            swiglu_alpha=1.702,
            swiglu_limit=7.0,
        )
        vars(runner.model_config).update(hf_config=config, hf_text_config=config, quantization=None)
        runner.token_to_kv_pool = pool = MiniMaxSparseKVPool(
            *(int(self.slots.max()) // 128 * 128, 128, runner.kv_cache_dtype, kv_heads),
            *(128, 128, list(self.DENSE_LAYERS), [LAYER], runner.device, [LAYER]),
            start_layer=0,
            end_layer=1 + len(self.DENSE_LAYERS),
        )
        for cache in (*pool.get_kv_buffer(LAYER), pool.get_index_k_buffer(LAYER)):
            poison(cache)
        self.attention = RadixAttention(heads, 128, 128**-0.5, kv_heads, LAYER)
        self.q, self.index_q = self.normal(heads, 128), self.normal(kv_heads, 128)
        self.k, self.v, self.index_k = (self.normal(n, 128) for n in (kv_heads, kv_heads, 1))

    def forward(self, batch, tokens):
        index = {"idx_q": self.index_q[tokens], "idx_k": self.index_k[tokens], "idx_v": None}
        return self.attention(self.q[tokens], self.k[tokens], self.v[tokens], batch, **index)[1]

    def store(self, request, length):
        """Cache a prefix without attending."""
        new = (self.k, self.v, self.index_k)
        slots, new = self.slots[request, :length].long(), [t[request, :length].clone() for t in new]
        scales = self.attention.k_scale_float, self.attention.v_scale_float
        self.runner.token_to_kv_pool.set_fused_kv_index_buffer(
            self.attention, slots, *new, None, *scales
        )

    def expected(self, spans):
        """The model's rule in float64, by position: it knows nothing of pages or batches."""

        def cached(values, scale=None):
            scale = scale or 1.0
            return (values / scale).to(self.runner.kv_cache_dtype).double() * scale

        rows = []
        for request, first, end in spans:
            k = cached(self.k[request], self.attention.k_scale_float)
            v = cached(self.v[request], self.attention.v_scale_float)
            for place in range(first, end):
                products = (
                    self.index_q[request, place].double() @ cached(self.index_k[request, :, 0]).T
                )
                own, heads = place // 128, []
                for head, q in enumerate(self.q[request, place].double().chunk(k.shape[1])):
                    earlier = products[head, : own * 128].view(own, 128).amax(1)
                    blocks = [*earlier.argsort(descending=True)[: self.TOP_K - 1].tolist(), own]
                    seen = [token for token in range(place + 1) if token // 128 in blocks]
                    heads.append((q @ k[seen, head].T * 128**-0.5).softmax(1) @ v[seen, head])
                rows.append(torch.cat(heads).flatten())
        return torch.stack(rows)


class QwenLayer(Layer):
    """It selects 8 blocks, and not 512. Stock serves it in torch, so a twin is the oracle."""

    PAGE, WIDTH, TOP_K, HIDDEN = 64, 150, 8, 64

    def __init__(self, runner, seed, kv_heads=2, index_dtype=torch.bfloat16):
        from sglang.srt.configs.qwen4_exp import Qwen4ExpTextConfig
        from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer
        from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool

        super().__init__(runner, seed)
        heads = runner.model_config.num_attention_heads
        config = Qwen4ExpTextConfig(
            architectures=["Qwen4ExpForConditionalGeneration"],
            hidden_size=self.HIDDEN,
            num_hidden_layers=1,
            layer_types=["full_attention"],
            full_attention_interval=1,
            indexer_n_heads=4,
            indexer_kv_heads=1,
            indexer_head_dim=128,
            indexer_budget=2048,
            indexer_compress_ratio=4,
        )
        vars(runner.model_config).update(hf_config=config, hf_text_config=config)
        runner.use_mla_backend = False
        runner.token_to_kv_pool = pool = QSATokenToKVPool(
            size=int(self.slots.max()) // 64 * 64,
            dtype=runner.kv_cache_dtype,
            page_size=64,
            head_num=kv_heads,
            head_dim=256,
            full_attention_layer_ids=[LAYER],
            device=runner.device,
            mamba_pool=None,
            qsa_index_kv_heads=1,
            qsa_index_head_dim=128,
            qsa_compress_ratio=4,
            qsa_token_topk=4 * self.TOP_K,
            num_request_slots=len(self.slots),
            qsa_indexer_dtype=index_dtype,
            qsa_max_rows_per_request=DRAFTS,
        )
        self.caches = (*pool.get_kv_buffer(LAYER), pool.get_qsa_compressed_k_buffer(LAYER))
        with mock.patch.object(rotary, "_is_cpu", True):  # or it would ask for vLLM
            rope = rotary.RotaryEmbedding(256, 64, 256, 10_000, True, torch.float32)
        self.indexer = indexer = QSAIndexer(config, LAYER, rotary_emb=rope)
        indexer.block_topk, indexer.token_topk = self.TOP_K, 4 * self.TOP_K
        for norm in (indexer.q_layernorm, indexer.k_layernorm):
            norm.forward = norm.forward_native
        # A constant input gives queries and keys a common part, so that no scores tie at zero.
        weight = torch.randn(5 * 128, self.HIDDEN, generator=self._random) / 8
        weight[:, 0] = 1
        indexer.index_qk_proj.weight.data = weight.bfloat16()
        self.hidden = self.normal(self.HIDDEN)
        self.hidden[..., 0] = 1
        self.attention = RadixAttention(heads, 256, 1 / 16, kv_heads, LAYER)
        runner.model = torch.nn.ModuleList([indexer.to(self.device), self.attention])
        self.q, self.k, self.v = (self.normal(n * 256) for n in (heads, kv_heads, kv_heads))

    def forward(self, batch, tokens):
        from sglang.srt.models.qwen4_exp import Qwen4ExpAttentionDecoderLayer

        layer = SimpleNamespace(layer_id=LAYER, indexer=self.indexer.forward_cuda)
        selection = Qwen4ExpAttentionDecoderLayer._compute_qsa_topk_indices_eager(
            layer, self.hidden[tokens], batch.positions, batch
        )
        inputs = (self.q[tokens], self.k[tokens], self.v[tokens], batch)
        return self.attention(*inputs, topk_indices=selection)


def prefix_of(twins, lengths):
    """Have stock cache prefixes, and give our layer the same caches."""
    stock, ours = twins
    stock.run([(request, 0, length) for request, length in enumerate(lengths, 1)])
    for request, length in enumerate(lengths, 1):
        slots = stock.slots[request, :length].long()
        places = (slots, slots, slots[: length // 4 * 4 : 4] // 4)
        for theirs, own, place in zip(stock.caches, ours.caches, places, strict=True):
            own.view(torch.uint8)[place] = theirs.view(torch.uint8)[place]
    pools = [layer.runner.token_to_kv_pool for layer in twins]
    pools[1].get_qsa_key_state_buffer(LAYER).copy_(pools[0].get_qsa_key_state_buffer(LAYER))
    pools[1].qsa_rope_position_buffer.copy_(pools[0].qsa_rope_position_buffer)


def worst_error(actual, expected):
    """Return the largest relative error of a row."""
    expected = expected.double()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(9).max())


def assert_close(actual, expected):
    assert worst_error(actual, expected) < 0.02


@pytest.fixture
def start_blocks(hopper, arena, watcher, monkeypatch, tmp_path):
    """Return a function that gives a `Layer`, whose backend was built as a worker builds it."""
    from sglang.srt.layers.attention import attention_registry
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup

    entry.install()
    monkeypatch.setattr(model, "is_hopper", lambda device: True)
    monkeypatch.setattr(counters.BATCHES, "_events", {})
    for name in ("_create_linear_attention_backend", "_check_runner_linear_attn_facts"):
        monkeypatch.setattr(attention_registry, name, mock.MagicMock())
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *a, pin_memory=False, **k: zeros(*a, **k))
    watcher.verifier = ReplayVerifier(1, tmp_path)
    log.warn_once.cache_clear()

    def start_blocks(kind, *, selected=True, fp8=False, flags=(), rank=None, **options):
        """Each `rank` has its own pages. `options` may have `fast`, `verify` and a shape."""
        fast, verify = frozenset(options.pop("fast", FAST_SWITCHES)), options.pop("verify", True)
        arena.random.manual_seed(rank.rank if rank else 0)
        slots = shuffled_pool(arena, REQUESTS + 1, kind.WIDTH, kind.PAGE).clone()
        slots[0] = 0
        flags = dict(cuda_graph_config=default_cuda_graph_config(), page_size=kind.PAGE) | dict(
            flags
        )
        runner = stack.enter_context(
            model_runner(slots, DRAFTS, fp8=fp8, heads=4, attention_backend="triton", **flags)
        )
        layer = kind(runner, options.pop("seed", 0), **options)
        monkeypatch.setattr(agreement, "attention_group", lambda: rank)
        if selected:
            settings = Settings(int(verify), True, False, tmp_path, fast)
            layer.runtime = start_runtime(
                monkeypatch, runner, settings, watcher if verify else None
            )
            SELECTED.put(runner.server_args, True)
            for cache in getattr(layer, "caches", ()):  # stock's torch code cannot bear NaN
                poison(cache)
        layer.hybrid = attention_backend_setup.attn_backend_wrapper(runner, mock.MagicMock())
        return layer

    with contextlib.ExitStack() as stack, torch.no_grad():
        yield start_blocks
