"""Run an SGLang launcher with all of its ranks on the first GPU.

    python -m nsa_plugin.local_server.one_gpu -m sglang.launch_server --model-path MODEL --tp-size 2

NCCL refuses two ranks on one device of one host. Here each process names a host of its own, so
NCCL connects them by sockets on loopback. Results are real, collectives and CUDA graphs included.
Times mean nothing, since the ranks take turns. Whatever maps a peer's memory is turned off, so
custom all-reduce, all-reduce fusion and multicast are not exercised.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import os
import runpy
import signal
import sys
from collections.abc import Sequence

_VARIABLES = {
    # Sockets on loopback are the only transport.
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    **{f"NCCL_{transport}_DISABLE": "1" for transport in ("IB", "P2P", "SHM")},
    # Without CUMEM, NCCL also connects at once, and not later, inside a graph's capture.
    **{f"NCCL_{part}_ENABLE": "0" for part in ("CUMEM", "CUMEM_HOST", "MNNVL", "NVLS", "RAS")},
    "NCCL_GRAPH_REGISTER": "0",
    "NCCL_DEBUG": "WARN",
    # A rank's free memory changes while the others load.
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
    # Each rank takes itself for the first of its node, and would compile every shape.
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "OMP_NUM_THREADS": "2",
}
"""A variable that is already set keeps its value."""
_DEFAULT_FLAGS = ("--max-total-tokens", "65536")
"""Without a cap, each rank would size its KV cache as if it had the GPU to itself."""
_FORCED_FLAGS = ("--disable-custom-all-reduce", "--enforce-disable-flashinfer-allreduce-fusion")
_NEED_SEPARATE_GPUS = (
    "--enable-mscclpp",
    "--enable-nccl-nvls",
    "--enable-symm-mem",
    "--enable-torch-symm-mem",
)
_LAUNCHER_VARIABLE = "NSA_ONE_GPU_LAUNCHER"


def adapt_flags(flags: Sequence[str]) -> list[str]:
    """Return SGLang's flags for ranks that share a GPU. Of two equal flags, the later one wins."""
    for flag in _NEED_SEPARATE_GPUS:
        if flag in flags:
            raise ValueError(f"{flag} needs a GPU for each rank, and this host has too few")
    return [*_DEFAULT_FLAGS, *flags, *_FORCED_FLAGS]


def _prepare_process() -> None:
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    os.environ["NCCL_HOSTID"] = f"nsa-plugin-process-{os.getpid()}"
    faulthandler.register(signal.SIGUSR1)  # `kill -USR1` then shows which rank waits for which
    _send_ranks_to_the_first_gpu()


def _send_ranks_to_the_first_gpu() -> None:
    """SGLang passes each rank's device through one function, whose module varies by release."""
    import sglang.srt.utils

    with contextlib.suppress(ModuleNotFoundError):
        import sglang.srt.utils.device  # noqa: F401

    name = "maybe_reindex_device_id"
    holders = [
        module
        for path, module in list(sys.modules.items())
        if path.startswith("sglang.") and name in vars(module)
    ]
    if not holders:
        raise RuntimeError(f"this SGLang has no {name}, so its ranks cannot share a GPU")
    for module in holders:
        setattr(module, name, lambda gpu_id: contextlib.nullcontext(0))


def _gather_logits_through_nccl() -> None:
    """No flag turns off the logits' multicast all-gather, which maps the peers' memory."""
    from sglang.srt.distributed.device_communicators.triton_symm_mem_ag import MultimemAllGatherer

    stock = MultimemAllGatherer.__init__

    @functools.wraps(stock)
    def disabled(
        self: object, max_tokens: int, enabled: bool = True, skip_entry_sync: bool = False
    ) -> None:
        stock(self, max_tokens, enabled=False, skip_entry_sync=skip_entry_sync)

    MultimemAllGatherer.__init__ = disabled


def _deny_nvlink() -> None:
    """Over NVLink, SGLang 1.0.1 reads Engram's tables and some logits from the peers' memory."""
    from sglang.srt.distributed.device_communicators import custom_all_reduce_utils

    custom_all_reduce_utils.in_one_nvlink_domain = lambda group, device: False


def _run(launcher: Sequence[str], run_name: str) -> None:
    """Run `-m MODULE`, `-c CODE` or a script, as Python would in the first process or a worker."""
    if launcher[0] == "-m":
        runpy.run_module(launcher[1], run_name=run_name)
    elif launcher[0] != "-c":
        runpy.run_path(launcher[0], run_name=run_name)
    elif run_name == "__main__":
        exec(launcher[1], {"__name__": run_name})


def main(words: Sequence[str]) -> None:
    count = 2 if words[0] in ("-m", "-c") else 1
    launcher, rest = words[:count], words[count:]
    first_flag = next((i for i, word in enumerate(rest) if word.startswith("--")), len(rest))
    sys.argv[1:] = [*rest[:first_flag], *adapt_flags(rest[first_flag:])]
    os.environ[_LAUNCHER_VARIABLE] = json.dumps(launcher)
    _prepare_process()
    _run(launcher, "__main__")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
elif __name__ == "__mp_main__":  # the name under which each spawned worker imports this module
    _prepare_process()
    _gather_logits_through_nccl()
    _deny_nvlink()
    _run(json.loads(os.environ[_LAUNCHER_VARIABLE]), "__mp_main__")
