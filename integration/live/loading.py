"""Build SGLang 1.0.1's own model classes on the CPU, and load a checkpoint into them.

    python -m integration.live.loading RENDEZVOUS_FILE RANK SGLANG_FLAGS...

Its last line is JSON: the classes, the tensors that none of them read, and the parameters that kept
any of their poison. Repacking the weights for the GPU's kernels is left out.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only

HOPPER = SimpleNamespace(
    name="H200", major=9, minor=0, multi_processor_count=132, total_memory=141 * 2**30
)
READ = set()
CACHE_SCALES = (".k_scale", ".v_scale")
"""No published checkpoint has these, and SGLang then takes 1."""
SHARED_WITH_THE_TARGET = ("embed_tokens", "lm_head", "shared_head.head")


class Watched(torch.Tensor):
    """A checkpoint's tensor, which notes any use of more than its shape and its type."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        def plain(tensor):
            if function.__name__ not in ("__get__", "size", "dim", "numel"):
                READ.add(tensor.label)
            return tensor.original

        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return function(*args, **kwargs)


def watched(tensors):
    for name, tensor in tensors.items():
        wrapper = tensor.as_subclass(Watched)
        wrapper.label, wrapper.original = name, tensor
        yield name, wrapper


def start_rank(rendezvous, rank, flags):
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args([*flags, "--device", "cuda", "--disable-custom-all-reduce"])
    arguments.resolve_once()
    ranks = runtime_context.SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    size = runtime_context.get_parallel().tp_size
    parallel_state.init_distributed_environment(size, rank, f"file://{rendezvous}", 0, "gloo")
    parallel_state.initialize_model_parallel()
    initialize_dp_attention(arguments)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    return arguments


def load(arguments, tensors, is_draft):
    """Return the model's class, and the parameters that the checkpoint did not fill."""
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.runtime_context import get_model

    config = ModelConfig.from_server_args(arguments, is_draft_model=is_draft)
    shared = loader.resolve_model_shared_experts(config, LoadConfig())
    with get_model().override(shared_experts=shared):
        model = loader.DefaultModelLoader(LoadConfig()).construct_model(
            model_config=config, device_config=DeviceConfig("cpu")
        )
        parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if not name.endswith(CACHE_SCALES)
            and not (is_draft and any(part in name for part in SHARED_WITH_THE_TARGET))
        }
        for parameter in parameters.values():
            as_bytes(parameter).fill_(255)
        model._prewarm_mhc_kernels = lambda: None  # V4's loader ends by compiling for the GPU
        model.load_weights(watched(tensors))
    return type(model).__name__, [name for name, own in parameters.items() if has_poison(own)]


def as_bytes(parameter):
    return parameter.data.view(-1).view(torch.uint8)


def has_poison(parameter):
    """Bytes of 255 are NaN in every floating type. Of FP4 codes, no true row consists of them."""
    if parameter.is_floating_point():
        return bool(parameter.data.float().isnan().any())
    return bool((as_bytes(parameter).view(-1, 8) == 255).all(1).any())


def main(rendezvous, rank, *flags):
    arguments = start_rank(rendezvous, int(rank), flags)
    tensors = load_file(Path(arguments.model_path) / "model.safetensors")
    roles = (False, True) if arguments.speculative_algorithm else (False,)
    loaded = dict(load(arguments, tensors, is_draft) for is_draft in roles)
    print(json.dumps({"unfilled": loaded, "unread": sorted(tensors.keys() - READ)}))


if __name__ == "__main__":
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=HOPPER),
        mock.patch("sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator"),
        # Without a GPU, the rotary embeddings would import a kernel of vLLM, and find no device.
        mock.patch("sglang.srt.layers.rotary_embedding.base._is_cuda", True),
        mock.patch("sglang.srt.layers.rotary_embedding.rope_variant.get_device", lambda: "cpu"),
    ):
        main(*sys.argv[1:])
