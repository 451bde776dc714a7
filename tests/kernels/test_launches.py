"""What reaches the driver. Its calls are replaced, but their argument types are the real ones."""

import ctypes
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from cuda.bindings import driver

from nsa_plugin import CacheRows, window_prefill_attention
from nsa_plugin.kernels.attention import v4_prefill
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.common.checks import check_aligned

Toy = arguments.structure(rows=arguments.INT32)
IDS = driver.CUlaunchAttributeID


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(cuda, "_bind_context", Mock())
    kernel = object.__new__(cuda.CudaKernel)
    kernel._device, kernel._function = torch.device("cpu"), None
    cuda._encode_tile_map.cache_clear()
    yield kernel
    cuda._encode_tile_map.cache_clear()


def first_argument(addresses, kind):
    return kind.from_buffer_copy(kind.from_address(ctypes.c_void_p.from_address(addresses).value))


def test_each_launch_has_its_own_shape_stream_and_arguments(kernel, monkeypatch):
    seen = []

    def record(config, function, addresses, extra):
        pdl, *clustered = config.attrs
        assert pdl.id == IDS.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        seen.append(
            {
                "grid": (config.gridDimX, config.gridDimY, config.gridDimZ),
                "threads": config.blockDimX * config.blockDimY * config.blockDimZ,
                "shared_bytes": config.sharedMemBytes,
                "cluster": clustered[0].value.clusterDim.x if config.numAttrs == 2 else 1,
                "stream": int(config.hStream),
                "rows": first_argument(addresses, Toy).rows,
            }
        )
        return (0,)

    monkeypatch.setattr(driver, "cuLaunchKernelEx", record)
    usual = {"grid": (8, 2, 3), "threads": 64, "shared_bytes": 0, "cluster": 1, "stream": 0}
    other = {"grid": (8, 3, 2), "threads": 32, "shared_bytes": 99, "cluster": 4, "stream": 2**40}
    changes = [{}, *({name: value} for name, value in other.items())] * 2
    launches = [usual | change | {"rows": rows} for rows, change in enumerate(changes)]
    for each in launches:
        monkeypatch.setattr(cuda, "_current_stream", Mock(return_value=each["stream"]))
        options = {name: each[name] for name in ("shared_bytes", "cluster")}
        kernel.launch(each["grid"], each["threads"], [Toy(each["rows"])], **options)
    assert seen == launches


def test_a_tile_map_is_encoded_once_and_only_serves_an_equal_view(kernel, monkeypatch):
    def encode(dtype, rank, address, sizes, steps, box, *_):
        return 0, (address, *([int(n) for n in numbers] for numbers in (sizes, steps, box)))

    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", encoder := Mock(side_effect=encode))
    q = torch.empty(6, 4, 64, dtype=torch.bfloat16)
    at = q.data_ptr()
    for _ in range(2):
        assert cuda.tile_map(q, 8) == (at, [64, 4, 6], [128, 512], [64, 1, 8])
        assert cuda.tile_map(q, 8, 2) == (at, [64, 4, 6], [128, 512], [64, 2, 8])
        assert cuda.tile_map(q[:3], 8) == (at, [64, 4, 3], [128, 512], [64, 1, 8])
        assert cuda.tile_map(q[3:], 8) == (at + 1536, [64, 4, 3], [128, 512], [64, 1, 8])
        assert cuda.tile_map(q[::2], 8) == (at, [64, 4, 3], [128, 1024], [64, 1, 8])
    assert encoder.call_count == 5


def test_the_temporaries_of_prefill_attention_fill_one_allocation(kernel, monkeypatch):
    launched, allocated, new_empty = [], [], torch.Tensor.new_empty

    def allocate(*sizes, **options):
        allocated.append(new_empty(*sizes, **options))
        return allocated[-1]

    stand_in = SimpleNamespace(launch=lambda grid, threads, given, **_: launched.append(given[-1]))
    monkeypatch.setattr(v4_prefill, "load", lambda *_: (stand_in, stand_in))
    for name, value in (("is_hopper", True), ("sms", 132), ("tile_map", None)):
        monkeypatch.setattr(cuda, name, Mock(return_value=value))
    monkeypatch.setattr(torch.Tensor, "new_empty", allocate)
    q, out = (torch.empty(17, 8, 512, dtype=torch.bfloat16) for _ in range(2))
    window = CacheRows(torch.empty(1, 37440).byte(), 64, torch.empty(17, 9, dtype=torch.int32))
    window_prefill_attention(q, window, None, torch.empty(8), 0.1, out=out)

    (scratch,), (given, _) = allocated, launched
    assert (given.bands, given.capacity) == (3, 128)  # a band's 8 rows have 72 entries: two tiles
    starts = [address - scratch.data_ptr() for address in (given.keys, given.masks, given.tiles)]
    assert (starts, scratch.nbytes) == ([0, 1536, 1920], 1932)


@pytest.mark.parametrize("offset", [0, 4, 8])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("strides", [(32, 8, 1), (36, 8, 1), (32, 12, 1), (0, 8, 1)])
def test_alignment_is_that_of_every_row(offset, rows, strides):
    view = torch.empty(128, dtype=torch.bfloat16).as_strided((rows, 3, 8), strides, offset)
    if all(head.data_ptr() % 16 == 0 for row in view for head in row):
        check_aligned("q", view, 16)
    else:
        with pytest.raises(ValueError, match="q must have rows aligned to 16 bytes"):
            check_aligned("q", view, 16)
