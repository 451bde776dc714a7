"""`nsa-plugin explain` on real SGLang. The live tests compare it with running servers."""

import json
import os
import shlex

import pytest

from benchmarks import cookbook
from nsa_plugin.bench.models import BUILT_IN
from nsa_plugin.cli import main
from nsa_plugin.explain.explanation import explain
from nsa_plugin.explain.text import render
from nsa_plugin.local_server.server import dp_attention, eagle
from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving import runtime
from nsa_plugin.serving.dsa.attention.gathered import GatheredDecode
from nsa_plugin.serving.dsa.attention.masked import MaskedPrefill
from nsa_plugin.serving.stock import release, seam


@pytest.fixture
def command(capsys, monkeypatch):
    """Return a function from the command's words to its exit status and all that it printed."""
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def command(words):
        code = main(["explain", "--gpu", "h200", *shlex.split(words)])
        return code, " ".join("".join(capsys.readouterr()).split())

    return command


def explained(flags, model="v32", gpu="H200"):
    return explain(shlex.split(flags), model, gpu)


def written(directory, config):
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def test_a_pasted_line_gets_its_features_and_the_published_gain(command):
    line = f"sglang serve zai-org/GLM-5.3 --tp 8 {eagle(5)} --attention-backend dsa --port 1"
    code, text = command(f"-- {line}")
    assert code == 0 and text.startswith("The fast path would be on. Model: zai-org/GLM-5.3.")
    for words in (
        "GPU: H200 (assumed)",
        "the built-in glm-5.3 stands for it",
        "nsa_plugin added, in place of dsa",
        "masked prefill attention",
        "nearest measured deployment, GLM-5.3:",
        "First token 128K",
        "8x4K is 8 requests",
        "What only a loaded model can tell:",
    ):
        assert words in text


@pytest.mark.parametrize(("heads", "fp8"), [(16, False), (32, False), (32, True)])
def test_it_decides_as_a_worker_with_layers_does(heads, fp8, start_fast, tmp_path):
    start_fast(heads=heads, fp8=fp8, sizes=())
    (loaded,) = runtime.current.models.values()
    cache = "fp8_e4m3" if fp8 else "bfloat16"
    found = explained(f"--tp {128 // heads} --kv-cache-dtype {cache}").features
    for kind in (GatheredDecode, MaskedPrefill):
        obstacle = loaded.obstacles[kind]
        assert found.left_to_sglang.get(kind.name) == (obstacle and obstacle.reason)
        assert (kind.name in found.expected) == (obstacle is None)
    assert (GatheredDecode.name in found.expected) == (heads == 16 or fp8)


@pytest.mark.parametrize(
    ("flags", "gpu", "reason"),
    [
        ("NSA_PLUGIN_FAST=0 sglang serve --tp 8", "H200", "NSA_PLUGIN_FAST is off"),
        ("--tp 8 --dtype float16", "H100", "the model runs in torch.float16"),
        ("--tp 8", "B200", "the kernels are for Hopper GPUs"),
    ],
)
def test_the_fast_path_is_off_for_a_reason_and_no_gain_is_quoted(flags, gpu, reason):
    before = dict(os.environ)
    found = explained(flags, gpu=gpu)
    assert (found.refusal, found.features.fast, found.why_off) == (None, False, reason)
    assert found.nearest is None and os.environ == before


def test_ranks_split_rows_only_where_they_share_a_batch():
    split = "indexer rows split across ranks"
    assert split in explained("--tp 8").features.expected
    apart = explained(f"--tp 8 {dp_attention(8)}")
    assert split not in (*apart.features.expected, *apart.features.undecided)
    assert apart.nearest is None and "Data-parallel" in apart.why_no_gain
    assert render(apart).startswith("Expect little or no gain")


def test_the_prefill_graphs_are_those_of_the_plan():
    graphs = explained("--tp 8 --cuda-graph-bs-prefill 256 1024", "v4-flash").prefill_graphs
    assert (graphs.sizes, graphs.is_sized_by_operator) == ([256, 1024], True)
    assert explained("--tp 8", "v4-flash", "H100").prefill_graphs.sizes[-1] == 8192
    without = explained("--tp 8 --cuda-graph-backend-prefill disabled", "v4-flash")
    assert without.prefill_graphs is None and "prefill graphs" in without.features.left_to_sglang
    assert "attention in prefill graphs" in without.features.undecided


def test_without_graphs_only_the_features_that_work_in_them_are_in_doubt():
    eager = explained("--tp 8 --cuda-graph-backend-prefill disabled").features
    assert {"masked prefill attention", "fused replay metadata"} <= set(eager.expected)
    assert "the indexer's projections in prefill graphs" in eager.undecided
    left = explained("--tp 8 --cuda-graph-backend-decode disabled").features.left_to_sglang
    assert "no decode CUDA graphs" in left["fused replay metadata"]


def test_what_the_measured_server_had_and_the_line_has_not_is_named():
    found = explained("NSA_PLUGIN_FAST=prefill,indexer --tp 4", "glm-5.3")
    assert found.nearest.setup.tp == 8
    assert {"--tp 8", "decode attention"} <= set(found.differences)
    assert "masked prefill attention" not in found.differences


def test_a_seam_that_has_moved_costs_its_feature_or_stops_a_server_that_demands_it(monkeypatch):
    monkeypatch.setattr(seam, "DECLARED", [])
    gone = seam.reads("sglang.srt.server_args.gone", "For a test.")
    monkeypatch.setattr(MaskedPrefill, "seams", (gone,))
    assert "server_args.gone" in explained("--tp 8").features.left_to_sglang[MaskedPrefill.name]
    refusal = explained("NSA_PLUGIN_FAST=1 --tp 8").refusal
    assert refusal.by_plugin and "NSA_PLUGIN_FAST needs masked" in refusal.reason


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("--model v32 -- NSA_PLUGIN_FAST=0 --tp 8", 3, "would be off"),
        ("--model v32 -- --decode-attention-backend fa3", 1, "The plugin refuses it"),
        ("--model v32 -- --tp 8 --quantization awq", 1, "SGLang refuses it"),
        ("--model v32 -- --tp 6", 1, "6 ranks cannot share the model's 128 attention heads"),
        ("--model v32 --gpu 'NVIDIA A100-SXM4-80GB' -- --tp 8", 3, "GPU: A100 (assumed)"),
        ("--model v32 -- --no-such-flag", 2, "unrecognized arguments: --no-such-flag"),
        ("--model v32 -- vllm serve", 2, "neither a flag of SGLang nor its command"),
        ("-- --model-path --tp 8", 2, "a variable that is not set?"),
        ("-- docker run -e NSA_PLUGIN_FAST=0 i sglang serve /no/GLM-5.3/", 3, "built-in glm-5.3"),
        ("-- --tp 8", 2, "names no model"),
        ("-- --model-path someone/something", 2, "nothing is downloaded"),
        ("", 2, "give a launch line"),
    ],
)
def test_the_exit_status(words, code, text, command):
    found, output = command(words)
    assert found == code and text in output


def test_a_model_without_sparse_attention_is_refused(command, tmp_path):
    dense = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    code, text = command(f"-- --model-path {written(tmp_path, dense)}")
    assert code == 1 and "does not serve" in text and "LlamaForCausalLM" in text


def test_a_config_is_found_in_a_file_a_yaml_file_or_the_hubs_cache(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--someone--something/snapshots/abc"
    (snapshot.parents[1] / "refs").mkdir(parents=True)
    (snapshot.parents[1] / "refs/main").write_text("abc")
    snapshot.mkdir(parents=True)
    written(snapshot, CONFIGS["v4"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert explained("--model-path someone/something", None).family == "DeepSeek-V4"

    (tmp_path / "mine.json").write_text(json.dumps(BUILT_IN["glm"]))
    (tmp_path / "flags.yaml").write_text(f"model-path: {tmp_path}/mine.json\ntp-size: 8\n")
    found = explained(f"--config {tmp_path}/flags.yaml", None)
    short_break = ["prefill graphs that break only for attention's kernel"]
    assert found.nearest.setup.model_type == "glm_moe_dsa"
    assert found.differences == (short_break if release.is_before("0.5.23") else [])


def test_a_draft_that_is_elsewhere_is_left_out_and_the_models_own_is_kept():
    pairs, line = "draft rows scored in pairs", f"--model-path my/model --tp 8 {eagle(3)}"
    assert pairs in explained(f"{line} --speculative-draft-model-path my/model").features.expected
    found = explained(f"{line} --speculative-draft-model-path my/draft")
    assert pairs not in found.features.expected and "drafts are left out" in " ".join(found.notes)


@pytest.mark.sglang("1.0.1")
@pytest.mark.parametrize(("algorithm", "is_fast"), [("NEXTN", True), ("DFLASH", False)])
def test_the_kind_of_a_draft_that_is_elsewhere_still_counts(algorithm, is_fast):
    draft = f"--speculative-algorithm {algorithm} --speculative-draft-model-path my/draft"
    found = explained(f"--tp 4 {draft}", "qwen3.8-flash-next")
    assert found.features.fast == is_fast
    assert is_fast or "with DFLASH drafts" in found.why_off


@pytest.mark.sglang("1.0.1")
def test_the_cookbook_page_is_what_explain_says_of_all_its_lines():
    assert len(list(cookbook.sparse_lines())) == 65
    page = cookbook.PAGE.read_text(encoding="utf-8")
    assert "| GLM-5.3 " in page and cookbook.filled(page) == page, cookbook.__doc__
