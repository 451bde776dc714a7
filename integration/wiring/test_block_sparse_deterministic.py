"""Deterministic inference for MiniMax: what the flag sets and refuses, and its dense layers."""

import os

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from integration.live.reproducible import DETERMINISTIC
from integration.wiring.served_blocks import LAYER, MiniMaxLayer, assert_close, poison
from integration.wiring.served_fast import features
from nsa_plugin import counters
from nsa_plugin.local_server.published_block_sparse import MINIMAX_M31_QUANTISATION
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.block_sparse import sparse
from nsa_plugin.serving.block_sparse.minimax import deterministic
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock import changes, digests, flags
from nsa_plugin.settings import SELECT

pytestmark = pytest.mark.sglang("1.0.1")
M3 = CONFIGS["minimax-m3"]
M31_AS_PUBLISHED = CONFIGS["minimax-m3.1"] | MINIMAX_M31_QUANTISATION
ASKED = f"{DETERMINISTIC} --page-size 128"
"""On Hopper, SGLang chooses that size itself."""
OURS = f"--attention-backend nsa_plugin {ASKED}"
SET_BY_US = "SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM"
DENSE_LAYER = LAYER + 1


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    monkeypatch.setattr(deterministic, "is_hopper", lambda device: True)
    monkeypatch.delenv(SET_BY_US, raising=False)


def test_the_flag_alone_is_enough(resolve):
    server_args = resolve(OURS, M3)
    assert SELECTED.of(server_args) and not flags.resolved(server_args).disable_radix_cache
    assert os.environ[SET_BY_US] == "0"


@pytest.mark.parametrize(
    ("more", "config", "cause"),
    [
        ("", M31_AS_PUBLISHED, "NVFP4 experts run on Marlin"),
        ("--page-size 64", M3, "pass --page-size 128"),
        ("--tp-size 2 --attn-dp-size 2", M3, "data-parallel attention"),
        ("--tp-size 2 --ep-size 2", M3, "expert parallelism"),
        ("--enable-fused-moe-sum-all-reduce", M3, "--enable-fused-moe-sum-all-reduce"),
    ],
)
def test_our_flag_refuses_by_name_what_the_variable_leaves_to_sglang_with_a_warning(
    more, config, cause, resolve, caplog
):
    with pytest.raises(ValueError, match=f"cannot honour .*{cause}"):
        resolve(f"{OURS} {more}", config)

    os.environ[SELECT] = "1"
    server_args = resolve(f"{ASKED} {more}", config)
    assert SELECTED.of(server_args) is False and SET_BY_US not in os.environ
    assert flags.resolved(server_args).enable_deterministic_inference
    assert any("nothing is active" in line and cause in line for line in caplog.messages)


class WithDenseLayer(MiniMaxLayer):
    """Both layers get the same inputs, and the output is the dense one's."""

    DENSE_LAYERS = (DENSE_LAYER,)

    def __init__(self, runner, seed, **options):
        from sglang.srt.models.minimax_m3 import MiniMaxM3MLP

        super().__init__(runner, seed, kv_heads=1, **options)
        self.dense = RadixAttention(self.q.shape[2], 128, 128**-0.5, 1, DENSE_LAYER)
        runner.model = self.mlp = MiniMaxM3MLP.__new__(MiniMaxM3MLP)
        torch.nn.Module.__init__(self.mlp)
        for cache in runner.token_to_kv_pool.get_kv_buffer(DENSE_LAYER):
            poison(cache)

    def forward(self, batch, tokens):
        super().forward(batch, tokens)
        return self.dense(*(each[tokens].flatten(1) for each in (self.q, self.k, self.v)), batch)

    def expected(self, spans):
        rows = []
        for request, first, end in spans:
            k, v = (each[request, :, 0].double() for each in (self.k, self.v))
            for seen in range(first + 1, end + 1):
                scores = self.q[request, seen - 1].double() @ k[:seen].T * 128**-0.5
                rows.append((scores.softmax(1) @ v[:seen]).flatten())
        return torch.stack(rows)


@pytest.fixture
def start(start_blocks, monkeypatch):
    """Return a function that gives a deterministic layer. Its changes to SGLang are undone."""

    def wrap(seam, hook, wrap=changes.wrap):
        monkeypatch.setattr(seam.owner, seam.name, seam.get())
        wrap(seam, hook)

    monkeypatch.setattr(changes, "_wrapped", set(changes._wrapped))
    monkeypatch.setattr(changes, "wrap", wrap)
    given = {"enable_deterministic_inference": True, "device": "cpu"}
    return lambda **options: start_blocks(WithDenseLayer, flags=given, verify=False, **options)


def test_a_dense_layer_has_the_same_bits_in_prefill_verify_and_decode(start, monkeypatch):
    attend, modes = sparse.block_sparse_attention, []
    monkeypatch.setattr(
        sparse,
        "block_sparse_attention",
        lambda *inputs, **options: modes.append(options["invariant"]) or attend(*inputs, **options),
    )
    layer, spans = start(fast=[]), [(2, 0, 2), (1, 0, 7)]
    prefilled = layer.run(spans)
    assert_close(prefilled, layer.expected(spans))
    assert torch.equal(layer.run([(1, 3, 7)], ForwardMode.TARGET_VERIFY), prefilled[-4:])
    assert torch.equal(layer.graph(ForwardMode.DECODE, 2)([(1, 6, 7)]), prefilled[-1:])
    assert modes == [True] * 3 and ("attention", "invariant dense") in counters.BATCHES.counts
    assert not layer.hybrid.dense.forward.called
    assert not features()["deterministic inference"]


def test_a_dense_layer_writes_into_a_prefill_graphs_own_buffer(start):
    layer, spans = start(), [(1, 0, 3)]
    batch = layer.batch(ForwardMode.EXTEND, spans)
    layer.hybrid.init_forward_metadata(batch)
    batch._attn_output = torch.full_like(layer.q[0, :3].flatten(1), torch.nan)
    assert layer.forward_on(layer.hybrid, batch).data_ptr() == batch._attn_output.data_ptr()
    assert_close(batch._attn_output, layer.expected(spans))


def test_the_activation_of_mlps_and_experts_is_the_models(start):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

    layer = start()
    x = layer.q[1, :3].flatten(1).float() * 5
    gate, up = x.chunk(2, 1)
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    expected = gate * (1.702 * gate).sigmoid() * (up + 1)
    torch.testing.assert_close(layer.mlp.act_fn(x), expected)
    of_experts = fused_moe.swiglu_no_interleaved_with_alpha_and_limit(x, 1.702, 7.0)
    assert torch.equal(of_experts, layer.mlp.act_fn(x))


def test_a_model_that_would_be_left_to_stock_stops_the_server(start):
    with pytest.raises(ValueError, match=r"cannot honour .*scores blocks by lse"):
        start(sparse_score_type="lse")


def test_a_changed_backend_stops_the_server(start, monkeypatch):
    known = {path: d for path, d in digests.known().items() if not path.endswith("forward_decode")}
    monkeypatch.setattr(digests, "known", lambda: known)
    with pytest.raises(ValueError, match=r"cannot honour .*forward_decode"):
        start()
