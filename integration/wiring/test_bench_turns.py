"""Bench's fills, turns and rounds, through SGLang's real scheduler and prefix cache on a CPU.

No model with sparse attention runs there. A tiny Gemma stands in, with V4's pages and window.
Older releases keep its window in the one pool, as they do for V3.2 and GLM.
"""

import json
import re

import pytest

from nsa_plugin.bench import timing
from nsa_plugin.bench.client import Client, Source
from nsa_plugin.bench.handshake import BATCHES_VARIABLE
from nsa_plugin.bench.loads import Load
from nsa_plugin.local_server.server import Server

GEMMA = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 128,
    "hidden_size": 64,
    "final_logit_softcapping": None,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 16384,
}
FLAGS = (
    "--device cpu --attention-backend torch_native --load-format dummy --skip-tokenizer-init "
    "--skip-server-warmup --sleep-on-idle --page-size 256 --chunked-prefill-size 1024 "
    "--max-total-tokens 65536 --swa-full-tokens-ratio 0.3 --max-running-requests 4"
)
"""The window's pool holds fewer tokens than the prefixes have."""
LAUNCHER = """
import functools, runpy, sys, types

if __name__ == "__mp_main__":
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams
    from sglang.srt.models.gemma2 import Gemma2ForCausalLM
    from nsa_plugin.bench import caches

    @functools.wraps(Gemma2ForCausalLM.forward)
    def counted(self, input_ids, *rest, forward=Gemma2ForCausalLM.forward, **options):
        print("The model saw", len(input_ids), flush=True)
        return forward(self, input_ids, *rest, **options)

    def with_eagles_keys(self, *rest, init=CacheInitParams.__init__, **options):
        init(self, *rest, **options | {"is_eagle": BIGRAMS})

    Gemma2ForCausalLM.forward, CacheInitParams.__init__ = counted, with_eagles_keys
    # On a CPU, SGLang has no rotary embedding of its own, and no attention for a window's pool.
    RadixAttention.forward = lambda self, queries, *rest, **options: queries.contiguous()
    sys.modules["vllm._custom_ops"] = types.SimpleNamespace(rotary_embedding=lambda *_: None)
    caches.spread = lambda *_: print("Spread over a pool", flush=True)
runpy.run_module("nsa_plugin.bench.launcher", run_name=__name__)
"""


@pytest.fixture(scope="module", params=[False, True], ids=["tokens", "bigrams"])
def client(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    (folder / "config.json").write_text(json.dumps(GEMMA))
    (folder / "counting.py").write_text(LAUNCHER.replace("BIGRAMS", str(request.param)))
    env = {
        BATCHES_VARIABLE: str(folder / "batches"),
        "SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": "1",
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the other needs its own torch
        "TRITON_INTERPRET": "1",
    }
    with Server(folder, folder / "log", FLAGS, env, [str(folder / "counting.py")], "") as server:
        yield Client(server, Source(range(2, 512)), folder / "batches", fills=True)


def seen(client):
    """Return how many tokens the model has seen, but for rounds and the last two of prompts."""
    counts = map(int, re.findall(r"The model saw (\d+)", client.server.output()))
    return sum(count for count in counts if count > 8)


@pytest.mark.parametrize("load", [Load(4, 8192, 512), Load(3, 4864, 300)], ids=Load.name)
def test_a_turn_computes_its_new_tokens_alone_on_prefixes_that_were_hardly_computed(client, load):
    before = seen(client)
    prefixes = client.cached_prompts(load)
    assert len({tuple(prefix[:256]) for prefix in prefixes}) == load.requests
    # One chunk is real, and another if the scheduler decodes before it admits the last request.
    # So is what follows each prefix's last whole chunk, and a page of that.
    assert 1024 <= seen(client) - before <= 2048 + load.requests * (load.tokens % 1024 + 258)
    assert client.server.output().count("Spread over a pool") == 1
    for _ in range(8):  # enough to make the window's pool evict earlier turns
        before = seen(client)
        turn = timing.turn(client, load)
        assert seen(client) - before == load.requests * load.new
        assert 0 < turn.host_ms < turn.wall_ms and not turn.in_graph


def test_rounds_follow_on_the_same_prefixes(client, monkeypatch):
    for name in ("ROUND_TOKENS", "REAL_ROUND_TOKENS"):
        monkeypatch.setattr(timing, name, 24)
    load = Load(3, 4864)
    client.cached_prompts(load)
    before = seen(client)
    for decode in (timing.simulated_decoding, timing.real_decoding):
        decoding = decode(client, load)
        assert decoding.round_ms > 0 and decoding.acceptance is None
    assert seen(client) == before


def test_a_turn_whose_prefix_is_gone_is_refused(client):
    load = Load(1, 2048, 256)
    client.cached_prompts(load)
    client.server.flush_cache()
    with pytest.raises(ChildProcessError, match=r"found 0 tokens in the prefix cache"):
        timing.turn(client, load)
