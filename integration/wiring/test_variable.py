"""NSA_PLUGIN_SELECT chooses the plugin in a program that never loads SGLang's plugins."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.server_args import ServerArgs

from nsa_plugin.local_server.tiny_architectures import CONFIGS
from nsa_plugin.serving.flags import SELECTED

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
FRAMEWORK = """
import argparse, pickle, torch
from sglang.srt import plugins
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.server_args import ServerArgs

def in_another_process(server_args):
    copy = pickle.loads(pickle.dumps(server_args))
    getattr(copy, "resolve_once", tuple)()
    return copy

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
parser.parse_args("--model-path . --attention-backend nsa_plugin".split())
torch.cuda.get_device_capability = lambda *_: (9, 0)
built = ServerArgs(model_path=".", device="cuda", enable_deterministic_inference=True)
in_worker = in_another_process(in_another_process(built))
assert not plugins._plugins_loaded
flags = resolved_view(in_worker)
print(in_worker._nsa_plugin_selected, flags.attention_backend, flags.disable_radix_cache)
"""
"""RL frameworks build SGLang's parser or its arguments like this, and then launch."""


def last_line(program, directory, variable):
    env = os.environ | {"NSA_PLUGIN_SELECT": variable}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=directory, env=env
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def test_a_framework_gets_deterministic_inference_from_the_variable_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v32"]))
    assert last_line(FRAMEWORK, tmp_path, "1") == "True dsa False"


def test_without_it_the_entry_point_names_no_platform_and_imports_nothing_large(tmp_path):
    program = (
        "import sys; from importlib.metadata import entry_points; "
        "(entry,) = entry_points(group='sglang.srt.platforms', name='nsa_plugin'); "
        "print(entry.load()(), {'torch', 'sglang', 'nsa_plugin.serving.entry'} & {*sys.modules})"
    )
    assert last_line(program, tmp_path, "") == "None set()"


@pytest.mark.parametrize(("arch", "name"), [("v32", "dsa"), ("v4", "dsv4")])
def test_it_selects_the_plugin_under_stocks_name_or_none(arch, name, resolve):
    named = resolved_view(resolve("--attention-backend nsa_plugin", CONFIGS[arch]))
    os.environ["NSA_PLUGIN_SELECT"] = "1"
    for flags in ("", f"--attention-backend {name}"):
        server_args = resolve(flags, CONFIGS[arch])
        assert SELECTED.of(server_args)
        for field in ("attention_backend", "page_size", "kv_cache_dtype"):
            assert getattr(resolved_view(server_args), field) == getattr(named, field)


def test_a_frameworks_default_of_a_dense_backend_is_refused_by_name(resolve):
    os.environ["NSA_PLUGIN_SELECT"] = "1"
    with pytest.raises(ValueError, match=r"NSA_PLUGIN_SELECT.*--attention-backend fa3"):
        resolve("--attention-backend fa3")


def test_a_jobs_other_models_are_left_to_stock_with_a_warning(resolve, caplog):
    os.environ["NSA_PLUGIN_SELECT"] = "1"
    server_args = resolve("--attention-backend triton", LLAMA)
    assert SELECTED.of(server_args) is False
    assert resolved_view(server_args).attention_backend == "triton"
    assert (
        "nothing is active: nsa_plugin, which NSA_PLUGIN_SELECT selects, does not serve"
        in caplog.text
    )


def test_arguments_without_a_model_are_left_alone(resolve):
    os.environ["NSA_PLUGIN_SELECT"] = "1"
    placeholder = ServerArgs(model_path="dummy")
    getattr(placeholder, "resolve_once", tuple)()
    assert SELECTED.of(placeholder) is None


def test_a_worker_stops_if_the_variable_came_too_late(resolve):
    server_args = resolve("")
    os.environ["NSA_PLUGIN_SELECT"] = "1"
    getattr(server_args, "resolve_once", tuple)()
    with pytest.raises(RuntimeError, match="had no effect where ServerArgs was resolved"):
        ATTENTION_BACKENDS["dsa"](SimpleNamespace(server_args=server_args))


def test_a_typo_is_refused(resolve):
    os.environ["NSA_PLUGIN_SELECT"] = "nsa"
    with pytest.raises(ValueError, match="NSA_PLUGIN_SELECT='nsa' is not understood"):
        resolve("")
