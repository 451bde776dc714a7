"""A server's DSA backends without the server, driven as SGLang's graph runners drive them."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention import dsa_backend as stock
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend

from nsa_plugin import verify_metadata
from nsa_plugin.check.cases.metadata import shuffled_pool
from nsa_plugin.check.standin import model_runner
from nsa_plugin.metadata import TOPK_LIMITS
from nsa_plugin.reference import metadata as reference
from nsa_plugin.serving import log, runtime
from nsa_plugin.serving.dsa import stock as dsa
from nsa_plugin.serving.dsa.metadata.buffers import as_metadata
from nsa_plugin.serving.families import family_of
from nsa_plugin.serving.stock.batches import graph_batch
from nsa_plugin.serving.stock.drafts import steps_of
from nsa_plugin.serving.verifier.graphs import GraphWatcher
from nsa_plugin.settings import Settings
from nsa_plugin.verify.replays import ReplayVerifier
from tests.support.standin_dsa import capture, create_backends


@pytest.fixture
def hopper(monkeypatch):
    """Answer stock's questions about the GPU's generation, on a machine without one too."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))


@pytest.fixture(scope="session")
def watcher():
    return GraphWatcher(ReplayVerifier(1, None))


@pytest.fixture
def start(arena, watcher, monkeypatch, tmp_path):
    """Return a function that creates and captures a server's backends, with the verifier on."""
    if arena.device.type == "cpu":  # stand in for the GPU libraries, which GPU runs use for real
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        monkeypatch.setattr(stock.DeepseekSparseAttnBackend, "_build_topk_v2_plan", plan_on_cpu)
    watcher.verifier = ReplayVerifier(1, tmp_path)
    log.warn_once.cache_clear()

    def start(steps=0, sizes=(4,), *, selected=True, verify=True, share=True, edit=None, **flags):
        fast = frozenset(flags.pop("fast", ()))
        demanded = fast if flags.pop("is_demanded", False) else frozenset()
        settings = Settings(int(verify), share, False, tmp_path, fast, demanded)
        monkeypatch.setenv("NSA_PLUGIN_VERIFY", str(verify))
        arena.random.manual_seed(0)
        is_all_ours = flags.pop("all_taken", True)
        pool = shuffled_pool(arena, 9, flags.pop("width", 3590))
        runner = stack.enter_context(model_runner(pool, steps and steps + 1, **flags))
        if edit:
            edit(runner)
        start_runtime(monkeypatch, runner, settings, watcher if verify else None, selected)
        backends = create_backends(runner, steps, selected)
        taken = list(map(is_ours, backends.values()))
        assert all(taken) == (selected and is_all_ours) and (selected or not any(taken))
        if sizes:
            capture(runner, backends, sizes)
        return Served(runner, backends, watcher.verifier)

    with contextlib.ExitStack() as stack:
        yield start


def is_ours(backend):
    return type(backend).__module__.startswith("nsa_plugin")


def start_runtime(monkeypatch, runner, settings, watcher, selected=True):
    """Give this process a fresh runtime, as a new worker would have."""
    fresh = runtime.Runtime(family_of(runner.model_config), settings, watcher, selected)
    monkeypatch.setattr(runtime, "current", fresh)
    return fresh


def plan_on_cpu(self, seqlens_expanded, limits=TOPK_LIMITS):
    """SGLang's planner is CUDA. So only the GPU tests show that our plan is the library's."""
    lengths = seqlens_expanded
    if not self.dsa_topk_backend.should_use_topk_v2():
        return None
    entries = reference.topk_plan(lengths.tolist(), limits)
    return lengths.new_tensor(entries + [(9, 9)] * (len(lengths) + 1 - len(entries)))


class Served:
    def __init__(self, runner, backends, verifier):
        self.runner, self.backends, self.verifier = runner, backends, verifier
        self.pool = runner.req_to_token_pool.req_to_token

    def steps(self, mode):
        return steps_of(self.backends[mode])

    def batch(self, mode, lengths, size):
        """Pad as SGLang does: length 1 in the reserved row, in buffers longer than the graph."""
        padding = 9 - len(lengths)
        seq_lens = torch.tensor([*lengths] + [1] * padding, device=self.pool.device)
        requests = torch.tensor([*range(len(lengths), 0, -1)] + [0] * padding).to(seq_lens)
        batch = graph_batch(mode, seq_lens, requests, size or len(lengths))
        batch.attn_cp_metadata = None
        return batch

    def refresh(self, mode, lengths, size=None):
        batch = self.batch(mode, lengths, size)
        self.backends[mode].init_forward_metadata_out_graph(batch)
        return batch.seq_lens[: batch.batch_size], batch.req_pool_indices[: batch.batch_size]

    def replay(self):
        graphs = SimpleNamespace(_graphs={0: SimpleNamespace(replay=tuple)}, _outputs={0: None})
        FullCudaGraphBackend.replay(graphs, 0, None)

    def round(self, lengths, size=None):
        for mode in self.backends:
            inputs = self.refresh(mode, lengths, size)
            self.replay()
            for step in self.steps(mode):
                verify_metadata(
                    as_metadata(step.forward_metadata, mode),
                    *inputs,
                    self.pool,
                    length_offset=dsa.length_offset(step),
                    topk_limits=dsa.topk_limits(step),
                )
