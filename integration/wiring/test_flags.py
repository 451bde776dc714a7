"""From the operator's flags to a resolved configuration, through SGLang's own plugin loader."""

import dataclasses
import importlib
import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.plugins import load_plugins
from transformers import AutoTokenizer

from nsa_plugin.local_server.server import FP8, eagle
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import fit, log
from nsa_plugin.serving.families import families, family_of
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.stock import release

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


@pytest.fixture
def first_process(monkeypatch):
    """Be the process in which the operator's flags are first resolved."""
    monkeypatch.setattr("nsa_plugin.serving.flags._selected_models", set())
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)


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
    assert SELECTED.of(pickle.loads(pickle.dumps(ours)))
    assert not SELECTED.of(stock)


@pytest.mark.parametrize("flag", ["prefill", "decode", "speculative-draft"])
def test_a_split_flag_selects_the_plugin_for_every_phase(flag, resolve):
    ours = resolve(f"--{flag}-attention-backend nsa_plugin {eagle(2)}")
    assert SELECTED.of(ours)
    assert resolved(ours)["attention_backend"] == "dsa"
    assert ours.prefill_attention_backend is ours.decode_attention_backend is None


@pytest.mark.parametrize(
    ("flags", "config", "reason"),
    [
        ("", LLAMA, "does not serve .*LlamaForCausalLM.*DeepSeek-V4"),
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
    monkeypatch.setattr(release, "SGLANG", Version("0.5.9"))
    resolve("--attention-backend dsa")
    with pytest.raises(RuntimeError, match=r"needs SGLang 0\.5\.17 or newer, but 0\.5\.9"):
        resolve("--attention-backend nsa_plugin")


def test_a_development_image_is_judged_by_its_seams(resolve, monkeypatch):
    monkeypatch.setattr(release, "SGLANG", Version("0.0.0.dev1+g1234567"))
    assert SELECTED.of(resolve("--attention-backend nsa_plugin"))
    fit.require_visible()


@pytest.mark.sglang("1.0.1")
def test_a_model_that_we_do_not_serve_is_told_so_whatever_its_other_flags(resolve):
    """Our name in the place of its window layers' backend would not help."""
    config = CONFIGS["v32"] | {"architectures": ["Dots3NoteForCausalLM"]}
    launch = SimpleNamespace(hf_config=SimpleNamespace(**config))
    assert is_deepseek_dsa(launch.hf_config) and family_of(launch) is None
    others = "--prefill-attention-backend triton --decode-attention-backend triton"
    with pytest.raises(ValueError, match="does not serve") as refusal:
        resolve(f"--attention-backend nsa_plugin {others}", LLAMA)
    assert "instead" not in str(refusal.value)


@pytest.mark.parametrize(
    ("variable", "backend", "warning"),
    [
        ("NSA_PLUGIN_FAST", "dsa", "NSA_PLUGIN_FAST has no effect without --attention-backend"),
        ("NSA_PLUGIN_FASTPATH", "nsa_plugin", "no effect: did you mean NSA_PLUGIN_FAST?"),
        ("NSA_PLUGIN_IMITATE_RANKS", "nsa_plugin", "NSA_PLUGIN_IMITATE_RANKS is not a variable"),
    ],
)
def test_a_setting_that_does_nothing_gets_one_warning(
    variable, backend, warning, resolve, first_process, caplog
):
    os.environ[variable] = "1"
    for _ in range(2):
        resolve(f"--attention-backend {backend}")
    (record,) = (record for record in caplog.records if record.name == "nsa_plugin")
    assert warning in record.message


def test_stock_with_the_fast_path_turned_off_gets_no_warning(resolve, first_process, caplog):
    os.environ["NSA_PLUGIN_FAST"] = "0"
    resolve("--attention-backend dsa")
    assert [record for record in caplog.records if record.name == "nsa_plugin"] == []


def test_a_model_whose_overrides_replace_the_backend_gets_a_warning(resolve, monkeypatch, caplog):
    monkeypatch.setattr(type(families()[-1]), "backend_names", ("another",))
    resolve("--attention-backend nsa_plugin")
    assert "nothing is active: SGLang chose the attention backend dsa" in caplog.text


def test_arguments_resolved_before_the_plugin_loaded_are_refused():
    load_plugins()
    with pytest.raises(RuntimeError, match="loaded after ServerArgs"):
        ATTENTION_BACKENDS["nsa_plugin"](None)


def test_a_v4_draft_deeper_than_the_state_allows_is_refused(resolve):
    limit = 4 if Version("0.5.18") > release.SGLANG else 9
    resolve(f"--attention-backend nsa_plugin {eagle(limit - 1)}", CONFIGS["v4"])
    with pytest.raises(ValueError, match=f"is {limit + 1}, but .* at most {limit}"):
        resolve(f"--attention-backend nsa_plugin {eagle(limit)}", CONFIGS["v4"])


OUR_REFUSAL = "NSA_PLUGIN_FAST='perhaps' is not understood"


def errors_of(command, directory):
    """Only a selected plugin reads that variable, and it does so before SGLang needs a GPU."""
    env = os.environ | {"NSA_PLUGIN_FAST": "perhaps"}
    options = {"capture_output": True, "text": True, "start_new_session": True}
    return subprocess.run(command, cwd=directory, env=env, **options).stderr


@pytest.mark.parametrize(
    "launcher",
    [
        "-m sglang.launch_server",
        "-c __import__('sglang.cli.main').cli.main.main() serve",
    ],
)
def test_the_flag_alone_reaches_the_plugin_from_each_launcher(launcher, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v32"]))
    flags = "--attention-backend nsa_plugin --host 127.0.0.1"
    command = [sys.executable, *launcher.split(), "--model-path", tmp_path, *flags.split()]
    assert OUR_REFUSAL in errors_of(command, tmp_path)


def test_the_flag_alone_reaches_the_plugin_from_engine(tmp_path):
    flags = "attention_backend='nsa_plugin'"
    command = [sys.executable, "-c", f"import sglang; sglang.Engine(model_path='.', {flags})"]
    assert OUR_REFUSAL in errors_of(command, tmp_path)


def test_the_tiny_tokenizer_covers_the_vocabulary_and_round_trips(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("v32"))
    assert len(tokenizer) == CONFIGS["v32"]["vocab_size"]
    text = "Sparse attention, 稀疏!"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_fused_softmax_reaches_the_draft_sampler_and_nothing_else(arena):
    from sglang.srt.speculative import eagle_worker_v2

    from nsa_plugin.check.cases.softmax import expect_softmax
    from nsa_plugin.serving.softmax import FusedSoftmax

    feature, logits = FusedSoftmax(None), arena.input("logits", arena.normal(2, 5000))
    feature.install()
    expect_softmax("softmax", eagle_worker_v2.renorm_draft_probs(logits, None, False), logits)
    torch.softmax(logits, dim=-1)
    assert feature.status() == {"fused_softmax_calls": 1}


def test_deterministic_inference_is_accepted_for_the_plugin_alone(resolve):
    from sglang.srt.arg_groups.overrides import resolved_view

    flag = "--enable-deterministic-inference"
    for arch in ("v32", "glm"):
        ours = resolve(f"--attention-backend nsa_plugin {flag}", CONFIGS[arch])
        assert not resolved_view(ours).disable_radix_cache
    with pytest.raises(ValueError, match="supported for deterministic inference"):
        resolve(f"--attention-backend dsa {flag}")


@pytest.mark.parametrize(
    ("arch", "flags", "softmax", "cause"),
    [
        ("v4", "", "1", "NSA_PLUGIN_FUSED_SOFTMAX"),
        ("v32", "", "1", "NSA_PLUGIN_FUSED_SOFTMAX"),
        ("v32", f"{eagle(2)} --speculative-draft-attention-backend fa3", "0", "draft model"),
    ],
)
def test_what_would_vary_is_refused_by_name(arch, flags, softmax, cause, resolve):
    os.environ["NSA_PLUGIN_FUSED_SOFTMAX"] = softmax
    with pytest.raises(ValueError, match=f"cannot honour .*{cause}"):
        resolve(
            f"--attention-backend nsa_plugin --enable-deterministic-inference {flags}",
            CONFIGS[arch],
        )


def test_a_copy_of_the_arguments_keeps_the_plugin_or_says_how_to(resolve, caplog):
    log.warn_once.cache_clear()
    ours = resolve("--attention-backend nsa_plugin")
    if dataclasses.is_dataclass(ours):
        twin = dataclasses.replace(ours)
    else:
        twin = importlib.import_module("msgspec.structs").replace(ours)
    getattr(twin, "resolve_once", tuple)()
    assert SELECTED.of(twin) or 'attention_backend="nsa_plugin" again' in caplog.text


@pytest.mark.sglang("1.0.1")
def test_v41_has_no_such_limit(resolve):
    flags = "--speculative-algorithm DSPARK --speculative-dspark-block-size 9"
    assert SELECTED.of(resolve(f"--attention-backend nsa_plugin {flags}", CONFIGS["v4.1"]))


def test_adaptive_speculation_that_outgrows_v4s_state_is_refused_at_the_flags(resolve, tmp_path):
    (tmp_path / "steps.json").write_text(json.dumps({"1": {"candidate_steps": [1, 3, 11]}}))
    flags = f"{eagle(3)} --speculative-adaptive --speculative-adaptive-config {tmp_path}/steps.json"
    with pytest.raises(ValueError, match="--speculative-adaptive may draft 12 tokens"):
        resolve(f"--attention-backend nsa_plugin {flags}", CONFIGS["v4"])


def test_a_later_flag_for_stocks_backend_does_not_win_without_a_word(
    resolve, first_process, monkeypatch, caplog
):
    line = "--attention-backend nsa_plugin --attention-backend dsv4"
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", *line.split()])
    assert not SELECTED.of(resolve(line, CONFIGS["v4"]))
    assert "names nsa_plugin, but the attention backend is dsv4" in caplog.text
