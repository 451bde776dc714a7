"""From the operator's flags to a resolved configuration, through SGLang's own plugin loader."""

import argparse
import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from packaging.version import Version
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from transformers import AutoTokenizer

from nsa_plugin.cli.server import FP8, eagle
from nsa_plugin.cli.tiny_architectures import CONFIGS
from nsa_plugin.serving import versions
from nsa_plugin.serving.selection import SELECTED

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """Return a function from command-line flags to the resolved arguments."""
    load_plugins()
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(os, "environ", os.environ.copy())  # resolving sets variables

    def resolve(flags, config=CONFIGS["v32"]):
        model = tmp_path / config["model_type"]
        model.mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(config))
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        parsed = parser.parse_args(f"--model-path {model} --device cuda {flags}".split())
        server_args = ServerArgs.from_cli_args(parsed)
        getattr(server_args, "resolve_once", tuple)()
        return server_args

    return resolve


def resolved(server_args):
    from sglang.srt.arg_groups.overrides import resolved_view

    view = resolved_view(server_args)
    names = "attention_backend page_size kv_cache_dtype dsa_prefill_backend dsa_decode_backend"
    return {name: getattr(view, name) for name in names.split()}


@pytest.mark.parametrize(("arch", "name"), [("v32", "dsa"), ("glm", "dsa"), ("v4", "dsv4")])
@pytest.mark.parametrize("flags", ["", f"{FP8} {eagle(3)}"])
def test_resolves_as_stock_does_and_the_choice_reaches_workers(arch, name, flags, resolve):
    ours = resolve(f"--attention-backend nsa_plugin {flags}", CONFIGS[arch])
    stock = resolve(f"--attention-backend {name} {flags}", CONFIGS[arch])
    assert resolved(ours) == resolved(stock)
    assert resolved(ours)["page_size"] == (256 if arch == "v4" else 64)
    assert getattr(pickle.loads(pickle.dumps(ours)), SELECTED)
    assert not hasattr(stock, SELECTED)


@pytest.mark.parametrize("flag", ["prefill", "decode", "speculative-draft"])
def test_a_split_flag_selects_the_plugin_for_every_phase(flag, resolve):
    ours = resolve(f"--{flag}-attention-backend nsa_plugin {eagle(2)}")
    assert getattr(ours, SELECTED)
    assert resolved(ours)["attention_backend"] == "dsa"
    assert ours.prefill_attention_backend is ours.decode_attention_backend is None


@pytest.mark.parametrize(
    ("flags", "config", "reason"),
    [
        ("", LLAMA, "needs a model with DeepSeek sparse attention.*LlamaForCausalLM"),
        ("--prefill-attention-backend fa3", CONFIGS["v32"], "--prefill-attention-backend fa3"),
        (f"{eagle(3)} --speculative-eagle-topk 2", CONFIGS["v32"], "topk > 1 with page_size > 1"),
    ],
)
def test_what_cannot_be_served_stops_with_the_reason(flags, config, reason, resolve):
    with pytest.raises(ValueError, match=reason):
        resolve(f"--attention-backend nsa_plugin {flags}", config)


def test_a_bad_variable_stops_before_the_model_loads(resolve):
    os.environ["NSA_PLUGIN_VERIFY"] = "sometimes"
    with pytest.raises(ValueError, match="NSA_PLUGIN_VERIFY='sometimes'"):
        resolve("--attention-backend nsa_plugin")


def test_an_old_sglang_stops_the_plugin_but_not_stock(resolve, monkeypatch):
    monkeypatch.setattr(versions, "SGLANG", Version("0.5.9"))
    resolve("--attention-backend dsa")
    with pytest.raises(RuntimeError, match=r"needs SGLang 0\.5\.17 or newer, but 0\.5\.9"):
        resolve("--attention-backend nsa_plugin")


def test_a_missing_seam_is_named(monkeypatch):
    versions.require_seams()
    monkeypatch.delattr(f"{versions.DSA_BACKEND}._build_topk_v2_plan")
    with pytest.raises(RuntimeError, match=r"no .*DeepseekSparseAttnBackend\._build_topk_v2_plan"):
        versions.require_seams()


def test_an_unfamiliar_sglang_is_announced(monkeypatch, caplog):
    from nsa_plugin.serving import runtime

    monkeypatch.setattr(versions, "SGLANG", Version("1.0.1"))
    monkeypatch.setattr(runtime, "around", lambda *_: None)
    runtime.warn_once.cache_clear()  # on 1.0.1 itself, an earlier test may have said it
    runtime.Runtime(runtime.Settings.from_env())
    assert "SGLang 1.0.1 has every seam that the plugin needs, but has not been run" in caplog.text


def test_arguments_resolved_before_the_plugin_loaded_are_refused():
    load_plugins()
    with pytest.raises(RuntimeError, match="loaded after ServerArgs"):
        ATTENTION_BACKENDS["nsa_plugin"](None)


def test_a_v4_draft_deeper_than_the_state_allows_is_refused(resolve):
    limit = versions.MAX_V4_DRAFT_TOKENS
    resolve(f"--attention-backend nsa_plugin {eagle(limit - 1)}", CONFIGS["v4"])
    with pytest.raises(ValueError, match=f"is {limit + 1}, but .* at most {limit}"):
        resolve(f"--attention-backend nsa_plugin {eagle(limit)}", CONFIGS["v4"])


@pytest.mark.parametrize("variant", ["use_fp4_indexer", "bf16_store", "fp8_2buff"])
def test_v4_cache_formats_that_we_do_not_write_go_to_stock(variant, monkeypatch, caplog):
    from nsa_plugin.serving.v4 import PluginV4Backend

    calls = []
    seam = f"{versions.V4_BACKEND}._forward_compress_all_in_one"
    monkeypatch.setattr(seam, lambda self, **call: calls.append(call))
    backend = object.__new__(PluginV4Backend)
    backend._online = backend.enable_deepseek_v4_fp4_indexer = False
    config = SimpleNamespace(hf_config=SimpleNamespace(**CONFIGS["v4"]))
    backend.model_runner = SimpleNamespace(model_config=config)
    foreign = {"compress_ratio": 4, variant: True}
    long = {"compress_ratio": 128, "kv_score_input": range(8193)}
    for call in (foreign, foreign, long):
        backend._forward_compress_all_in_one(**call)
    assert calls == [foreign, foreign, long]
    assert caplog.text.count("left to stock: the") == 1

    backend._online, short = True, {"compress_ratio": 128, "kv_score_input": range(1)}
    backend._forward_compress_all_in_one(**short)
    assert calls[-1] == short
    assert backend.uncovered() == ["online ratio-128 compression"]


@pytest.mark.parametrize(("ratio", "tokens"), [(4, 1), (4, 8193), (128, 1), (128, 8192)])
def test_every_other_v4_step_reaches_our_compressor(ratio, tokens, monkeypatch):
    """The live comparison with stock would also pass if stock served one of the ratios."""
    from nsa_plugin.serving import v4

    ratios = []
    monkeypatch.setattr(v4, "compress_into_cache", lambda *_, ratio, **__: ratios.append(ratio))
    backend = object.__new__(v4.PluginV4Backend)
    backend._online, backend._watcher, backend._mailbox = False, None, None
    backend._step, backend._get_paged_compress_metadata = (MagicMock(), 0), MagicMock()
    names = "kv_score_buffer ape norm freqs_cis_cache kv_cache page_size out_loc"
    call = dict.fromkeys(names.split(), MagicMock()) | {"kv_score_input": torch.empty(tokens, 1)}
    backend._forward_compress_all_in_one(compress_ratio=ratio, **call)
    assert ratios == [ratio]


@pytest.mark.parametrize(
    "launcher",
    [
        "-m sglang.launch_server",
        "-c __import__('sglang.cli.main').cli.main.main() serve",
    ],
)
def test_the_flag_alone_reaches_the_plugin_from_each_launcher(launcher, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v32"]))
    flags = "--attention-backend nsa_plugin --decode-attention-backend triton --host 127.0.0.1"
    command = [sys.executable, *launcher.split(), "--model-path", tmp_path, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert "nsa_plugin serves prefill and decode together" in result.stderr


def test_the_flag_alone_reaches_the_plugin_from_engine(tmp_path):
    flags = "attention_backend='nsa_plugin', decode_attention_backend='triton'"
    command = [sys.executable, "-c", f"import sglang; sglang.Engine(model_path='.', {flags})"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert "nsa_plugin serves prefill and decode together" in result.stderr


def test_the_tiny_tokenizer_covers_the_vocabulary_and_round_trips(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("v32"))
    assert len(tokenizer) == CONFIGS["v32"]["vocab_size"]
    text = "Sparse attention, 稀疏!"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_fused_softmax_reaches_the_draft_sampler_and_nothing_else(arena):
    from sglang.srt.speculative import eagle_worker_v2

    from nsa_plugin.serving.sampling import FusedSoftmax
    from nsa_plugin.verify.cases.softmax import expect_softmax

    mode, logits = FusedSoftmax(), arena.input("logits", arena.normal(2, 5000))
    expect_softmax("softmax", eagle_worker_v2.renorm_draft_probs(logits, None, False), logits)
    torch.softmax(logits, dim=-1)
    assert mode.calls == 1
