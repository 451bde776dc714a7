"""What the flags and a worker's start-up make of MiniMax-M3 and of Qwen's sparse models."""

import os
from types import SimpleNamespace

import pytest
from packaging.version import Version
from sglang.srt.model_executor.cuda_graph_config import default_cuda_graph_config

from integration.wiring.served import start_runtime
from integration.wiring.served_blocks import MiniMaxLayer, QwenLayer
from integration.wiring.served_fast import features
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import entry
from nsa_plugin.serving.block_sparse import stock
from nsa_plugin.serving.block_sparse.sparse import BlockDecode, BlockPrefill
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.ranks import agreement
from nsa_plugin.serving.stock import digests, flags, release
from nsa_plugin.settings import SELECT, Settings

needs_the_family = pytest.mark.sglang("1.0.1")
BOTH = (BlockPrefill.name, BlockDecode.name)


@needs_the_family
@pytest.mark.parametrize(
    ("given", "variable", "dense"),
    [
        ("--attention-backend triton --page-size 128", "1", ("triton", None)),
        ("--attention-backend nsa_plugin --decode-attention-backend triton", "0", (None, "triton")),
    ],
)
def test_the_dense_layers_keep_the_backend_that_the_flags_name(
    given, variable, dense, resolve, caplog
):
    os.environ[SELECT] = variable
    server_args = resolve(given, CONFIGS["minimax-m3"])
    assert SELECTED.of(server_args)
    assert (server_args.attention_backend, server_args.decode_attention_backend) == dense
    assert "nothing is active" not in caplog.text


@needs_the_family
def test_qwens_deterministic_inference_is_stocks_own_and_not_refused(resolve):
    given = "--attention-backend nsa_plugin --enable-deterministic-inference --disable-radix-cache"
    config = CONFIGS["qwen3.8-flash-next"]
    assert flags.resolved(resolve(given, config)).enable_deterministic_inference


def test_qwen_without_an_indexer_is_not_ours():
    config = SimpleNamespace(architectures=["Qwen4ExpForConditionalGeneration"])
    assert not stock.is_qwen(SimpleNamespace(hf_config=config, hf_text_config=config))


def full_prefill_graphs():
    config = default_cuda_graph_config()
    config.prefill.backend = "full"
    return {"flags": {"cuda_graph_config": config}}


DETERMINISTIC = {"flags": {"enable_deterministic_inference": True}}
DSPARK = {"flags": {"speculative_algorithm": "DSPARK"}}


@needs_the_family
@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (MiniMaxLayer, {"flags": {"page_size": 1}}, "pass --page-size 128"),
        (MiniMaxLayer, {"sparse_score_type": "lse"}, "scores blocks by lse"),
        (MiniMaxLayer, {"sparse_disable_index_value": [0]}, "values of its own"),
        (MiniMaxLayer, {"sparse_local_block": 0}, "need not take its own"),
        (MiniMaxLayer, full_prefill_graphs(), "only breakable prefill graphs"),
        (MiniMaxLayer, {"flags": {"speculative_algorithm": "NGRAM"}}, "with NGRAM drafts"),
        (QwenLayer, DSPARK, "with DSPARK drafts"),
        (QwenLayer, DETERMINISTIC, "SGLang's own kernels"),
    ],
)
def test_what_we_cannot_serve_is_left_untouched_by_name(kind, options, reason, start_blocks):
    layer = start_blocks(kind, **options)
    assert all(reason in features()[name] for name in BOTH)
    untouched = [layer.runtime.backends["target"], *layer.runner.model.modules()]
    assert not any(type(each).__module__.startswith("nsa_plugin") for each in untouched)


@needs_the_family
@pytest.mark.parametrize("mode", ["static", "compact"])
def test_minimax_with_dspark_is_ours_unless_its_verify_is_ragged(mode, start_blocks, monkeypatch):
    monkeypatch.setenv("SGLANG_RAGGED_VERIFY_MODE", mode)
    start_blocks(MiniMaxLayer, **DSPARK)
    reason = features()[BlockDecode.name]
    assert not reason if mode == "static" else "equally many drafts" in reason


@needs_the_family
@pytest.mark.parametrize(
    ("kind", "changed"), [(MiniMaxLayer, "forward_decode"), (QwenLayer, "_forward_impl")]
)
def test_a_changed_body_leaves_the_backend_to_stock(kind, changed, start_blocks, monkeypatch):
    known = {path: d for path, d in digests.known().items() if not path.endswith(changed)}
    monkeypatch.setattr(digests, "known", lambda: known)
    assert not start_blocks(kind).runtime.models
    assert changed in features()["the target backend"]


def test_an_older_sglang_serves_minimax_itself_and_says_so(resolve, monkeypatch, tmp_path, caplog):
    """On the releases before 1.0.1, only stock's wrapper is a stand-in."""
    given = "--attention-backend nsa_plugin"
    monkeypatch.setattr(release, "SGLANG", min(release.SGLANG, Version("0.5.23")))
    config = {"architectures": ["MiniMaxM3SparseForCausalLM"], "model_type": "mixtral"}
    config["sparse_attention_config"] = {"sparse_attention_freq": [1]}
    server_args = resolve(given, config)
    runner = SimpleNamespace(
        server_args=server_args, model_config=flags.model_config(server_args), is_draft_worker=False
    )
    start_runtime(monkeypatch, runner, Settings(0, True, False, tmp_path), None)
    monkeypatch.setattr(agreement, "attention_group", lambda: None)
    hybrid = SimpleNamespace(sparse=SimpleNamespace())
    assert stock.build_hybrid(entry.serve, lambda *_: hybrid, runner, None) is hybrid
    assert features() == {"the target backend": "it needs SGLang 1.0.1 or newer"}
    assert "left to stock, and not verified: the target backend" in caplog.text

    os.environ["NSA_PLUGIN_FAST"] = "1"
    with pytest.raises(RuntimeError, match=r"NSA_PLUGIN_FAST needs .* SGLang 1\.0\.1 or newer"):
        resolve(given, config)
