"""SGLang's own launch lines for Hy4, Hy4-flash and GigaChat4 on Hopper, with our flag added.

Flags resolve without weights, so these have the configs of bench's full-size models.
"""

import json

import pytest
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.configs.model_config import ModelConfig

from integration.live.gated_servers import DFLASH_DRAFT, gated_lines
from nsa_plugin.bench import models, rank
from nsa_plugin.bench.families import family_of
from nsa_plugin.bench.model_files import write_model
from nsa_plugin.serving import families
from nsa_plugin.serving.flags import SELECTED
from nsa_plugin.serving.launch import Launch
from nsa_plugin.settings import Settings

pytestmark = pytest.mark.sglang("1.0.1")
LINES, OURS = gated_lines(), "--attention-backend nsa_plugin"


def built_in(line):
    return models.known_name(line.model.removesuffix("-FP8"), models.BUILT_IN)


@pytest.fixture
def resolve_gated(resolve_on_h200, monkeypatch):
    from sglang.srt.runtime_context import override_platform

    on_a_gpu = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
    monkeypatch.setattr(on_a_gpu, lambda: True)
    with override_platform(is_cuda=True, is_sm90=True):
        yield lambda flags, name: resolve_on_h200(f"{flags} --random-seed 0", models.BUILT_IN[name])


def test_the_cookbook_has_nine_lines_of_these_three_models():
    assert len(LINES) == 9
    assert set(map(built_in, LINES)) == {"hy4", "hy4-flash", "gigachat4"}


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.name)
def test_a_line_turns_the_plugin_on_and_is_otherwise_as_for_stock(line, resolve_gated, tmp_path):
    draft = models.BUILT_IN["gigachat4"] | {"architectures": ["GigaChat4DFlash2DraftModel"]}
    (tmp_path / "config.json").write_text(json.dumps(draft))
    flags = line.flags.replace("dflash_draft", str(tmp_path))
    stock = resolved_view(resolve_gated(flags, built_in(line)))
    server_args = resolve_gated(f"{flags} {OURS}", built_in(line))
    assert SELECTED.of(server_args)
    ours, fields = resolved_view(server_args), type(server_args).__struct_fields__
    differing = {name for name in fields if getattr(ours, name) != getattr(stock, name)}
    if built_in(line) != "hy4-flash" and ours.speculative_algorithm != "DFLY":
        graphs = ours.cuda_graph_config.prefill
        assert (graphs.backend, graphs.bs[-1]) == ("breakable", 8192)
        differing -= {"cuda_graph_config"}
    assert differing == set()


@pytest.mark.parametrize(
    ("name", "flags", "untested"),
    [
        ("gigachat4", "--kv-cache-dtype fp8_e4m3", "an FP8 cache"),
        ("hy4", "--speculative-algorithm DFLY", "a draft by DFLY"),
        ("hy4", f"--speculative-algorithm DFLASH {DFLASH_DRAFT}", "a draft by DFLASH"),
    ],
)
def test_what_has_no_live_test_is_left_to_stock_by_name(name, flags, untested, resolve_gated):
    launch = Launch.of_flags(resolve_gated(f"--tp 8 {flags} {OURS}", name), Settings.from_env())
    conflicts = families.family_of(launch.model_config).conflicts
    assert untested in next(filter(None, (reason(launch) for reason in conflicts)))


@pytest.mark.parametrize(
    ("name", "called"), [("hy4", "Hy4"), ("hy4-flash", "Hy4-flash"), ("gigachat4", "GigaChat4")]
)
def test_deterministic_inference_is_refused_by_name(name, called, resolve_gated):
    with pytest.raises(ValueError, match=f"cannot honour .*not been tested with {called}$"):
        resolve_gated(f"--tp 4 --enable-deterministic-inference {OURS}", name)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("hy4", {"num_attention_heads": 8, "index_n_heads": 32}),
        ("hy4-flash", {"num_attention_heads": 4, "swa_num_attention_heads": 8}),
        ("gigachat4", {"linear_num_value_heads": 8, "full_attention_layer_ids": [3, 7]}),
    ],
)
def test_sglang_reads_benchs_rank_as_a_text_model_with_its_heads(name, sizes, tmp_path):
    whole = rank.language_model(models.BUILT_IN[name])
    share = rank.split(family_of(whole).without_extras(whole), models.default_tp(name))
    write_model(rank.with_layers(share, 8), tmp_path)
    read = ModelConfig(str(tmp_path))
    assert {field: getattr(read.hf_text_config, field) for field in sizes} == sizes
    assert not read.is_multimodal
