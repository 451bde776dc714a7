"""CUDA C++ kernels for Hopper: compiled by NVRTC on first use, and launched through the driver."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from cuda.bindings import driver, nvrtc

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.arguments import assertions
from nsa_plugin.kernels.common.launch import INTERPRETED, on_device

_ATTRIBUTE = driver.CUlaunchAttributeID
_PROPERTY = driver.CUfunction_attribute
_SHARED_BYTES_LIMIT = 227 * 1024
_OLDEST_NVRTC = (12, 6)
_MAX_GPCS = 8
"""A Hopper GPU has at most so many GPCs, or groups of SMs. A cluster runs within one."""
_held_sms = 0


class Source(NamedTuple):
    """A CUDA file, and what its launcher assumes of it. The compiler checks those assumptions."""

    path: Path
    arguments: type[ctypes.Structure]
    """This mirrors the file's `Arguments` struct."""
    macros: Callable[[Mapping[str, int]], Mapping[str, int]]
    """Given the macros that choose a variant, this returns the other macros that the file reads."""


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not INTERPRETED
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) == (9, 0)
    )


@functools.cache
def sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def expect_held_sms(count: int) -> None:
    """Narrow clusters so that they can start while another kernel holds so many SMs.

    Launch plans are kept, so call this before the first launch.
    """
    global _held_sms
    _held_sms = count


@functools.cache
def compile_for_hopper(source: Source, **variant: int) -> bytes:
    """Return the cubin of the variant that these macros choose. This needs no GPU."""
    path = source.path
    macros = {"SHARED_BYTES_LIMIT": _SHARED_BYTES_LIMIT, "NVRTC_VERSION": _nvrtc_version()}
    macros |= {**variant, **source.macros(variant)}
    options = ["-arch=sm_90a", "-std=c++17", "-lineinfo"]  # profilers then show source lines
    options += [f"-I{path.parent}", f"-I{Path(__file__).parent}"]
    options += [f"-D{name}={int(value)}" for name, value in macros.items()]
    text = path.read_bytes() + assertions(source.arguments).encode()
    program = _checked(nvrtc.nvrtcCreateProgram(text, path.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile {path.name}:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvrtc_version() -> int:
    """Return the compiler's version, as 1206 for 12.6."""
    _, major, minor = nvrtc.nvrtcVersion()
    if (major, minor) < _OLDEST_NVRTC:
        oldest = ".".join(map(str, _OLDEST_NVRTC))
        raise RuntimeError(f"the Hopper kernels need NVRTC {oldest} or newer, got {major}.{minor}")
    return 100 * major + minor


class CudaKernel:
    """One kernel on one device. It must call `await_previous`, since every launch uses PDL."""

    def __init__(self, cubin: bytes, name: str, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            _bind_context(device)
            self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
        static = _checked(
            driver.cuFuncGetAttribute(_PROPERTY.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function)
        )
        for attribute, value in (
            (
                _PROPERTY.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                _SHARED_BYTES_LIMIT - static,
            ),
            (_PROPERTY.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
        ):
            _checked(driver.cuFuncSetAttribute(self._function, attribute, value))

    def widest_cluster(self, threads: int, shared_bytes: int = 0) -> int:
        """Return the largest power of two of such blocks that this device runs as one cluster."""
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = 16, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        with on_device(self._device):
            _bind_context(self._device)
            widest = _checked(driver.cuOccupancyMaxPotentialClusterSize(self._function, config))
        if _held_sms:  # wherever they are, some GPC has its share of the others
            free = sms(self._device) - _held_sms
            widest = min(widest, cdiv(max(free, 0), _MAX_GPCS))
        return 1 << max(widest.bit_length() - 1, 0)

    def launch(
        self,
        grid: tuple[int, int, int],
        threads: int,
        arguments: Sequence[ctypes.Structure | driver.CUtensorMap],
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
    ) -> None:
        """Run on the current stream. `cluster` blocks in a row share their shared memory."""
        config = _launch_config(grid, threads, shared_bytes, cluster, _current_stream(self._device))
        addresses = (ctypes.c_void_p * len(arguments))(*map(_address_of, arguments))
        with on_device(self._device):
            _bind_context(self._device)
            _checked(
                driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(addresses), 0)
            )


def tile_map(tensor: torch.Tensor, tokens: int, heads: int = 1) -> driver.CUtensorMap:
    """Describe a bf16 [tokens, heads, width] tensor to the TMA.

    A copy then brings 64 channels of so many tokens and heads, swizzled for the tensor cores.
    """
    address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    return _encode_tile_map(tensor.device, address, shape, strides, tokens, heads)


@functools.lru_cache(maxsize=1024)
def _encode_tile_map(
    device: torch.device,
    address: int,
    shape: torch.Size,
    strides: tuple[int, ...],
    tokens: int,
    heads: int,
) -> driver.CUtensorMap:
    """A map holds only these numbers, and torch hands out the same addresses layer after layer."""
    _bind_context(device)
    # The driver wants every stride aligned, but torch leaves that of an axis of one arbitrary.
    steps = [strides[axis] if shape[axis] > 1 else shape[2] for axis in (1, 0)]
    return _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            3,
            address,
            [driver.cuuint64_t(size) for size in reversed(shape)],
            [driver.cuuint64_t(step * torch.bfloat16.itemsize) for step in steps],
            [driver.cuuint32_t(size) for size in (64, heads, tokens)],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _current_stream(device: torch.device) -> int:
    """Triton's way to its handle builds no `torch.cuda.Stream`, which costs as much as a launch."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return triton.runtime.driver.active.get_current_stream(index)


def _bind_context(device: torch.device) -> None:
    """A thread has no context until torch first calls CUDA's runtime from it."""
    if not int(_checked(driver.cuCtxGetCurrent())):
        torch.cuda.set_device(device)


@functools.lru_cache(maxsize=4096)
def _launch_config(
    grid: tuple[int, int, int], threads: int, shared_bytes: int, cluster: int, stream: int
) -> driver.CUlaunchConfig:
    """Every layer of a batch launches alike, and the driver only reads a configuration."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs = attributes = _launch_attributes(cluster)
    config.numAttrs = len(attributes)
    return config


@functools.cache
def _launch_attributes(cluster: int) -> list[driver.CUlaunchAttribute]:
    pdl, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    clustered.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = clustered.value.clusterDim
    shape.x, shape.y, shape.z = cluster, 1, 1
    return [pdl, clustered] if cluster > 1 else [pdl]


def _address_of(argument: ctypes.Structure | driver.CUtensorMap) -> int:
    is_struct = isinstance(argument, ctypes.Structure)
    return ctypes.addressof(argument) if is_struct else argument.getPtr()


def _checked(reply: tuple[Any, ...]) -> Any:
    status, *values = reply
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if values else None
