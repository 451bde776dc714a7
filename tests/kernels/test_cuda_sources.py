"""A CUDA kernel and its launcher cannot drift apart: the compiler refuses, and says where."""

import ctypes
import dataclasses
import math
from unittest.mock import Mock

import pytest
import torch

from nsa_plugin.kernels import layouts
from nsa_plugin.kernels.attention import masked, sparse_mla
from nsa_plugin.kernels.common import arguments, cuda
from nsa_plugin.kernels.select import fp4_scores, topk

SPARSE = (sparse_mla.SOURCE, {"FP8": 1, "HEADS": 16})
MASKED = (masked.SOURCE, {"KEY_WIDTH": 192, "VALUE_WIDTH": 128, "KEYS": 128})
TOPK = (topk.SOURCE, {"THREADS": 256})
FP4 = (fp4_scores.SOURCE, {**fp4_scores.GROUPED_ROWS.variant(), "ADDS": 0})
TOY = "struct Arguments { const int* data; long long stride; int rows, width; float scale; };"
TOY_FIELDS = {
    "data": arguments.POINTER,
    "stride": arguments.INT64,
    "rows": arguments.INT32,
    "width": arguments.INT32,
    "scale": arguments.FLOAT,
}


def compile_toy(path, text):
    path.write_text(text + '\nextern "C" __global__ void toy(Arguments) {}\n')
    return cuda.compile_for_hopper(cuda.Source(path, arguments.structure(**TOY_FIELDS), dict))


def test_a_struct_that_matches_compiles(tmp_path):
    assert b".text.toy" in compile_toy(tmp_path / "toy.cu", TOY)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows, width", "width, rows", "Python passes rows as int at byte 16"),
        ("float scale", "int scale", "Python passes scale as float at byte 24"),
        ("long long stride", "int stride, spare", "Python passes stride as long long at byte 8"),
        ("const int* data", "long long data", r"Python passes data as void\* at byte 0"),
        ("width", "columns", 'has no (member|field) "width"'),
        ("scale;", "scale; long long more;", "Python passes 32 bytes"),
        ("scale;", "scale; int in_the_padding;", "bind_every_field"),
    ],
)
def test_a_struct_that_differs_does_not_compile(old, new, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        compile_toy(tmp_path / "toy.cu", TOY.replace(old, new))


def test_a_misspelled_field_is_refused():
    with pytest.raises(AttributeError, match="row"):
        arguments.structure(**TOY_FIELDS)(row=1)


@pytest.mark.parametrize(
    ("build", "change", "message"),
    [
        (SPARSE, {"HEADS": 32}, "8 of the 128 threads for each head"),
        (SPARSE, {"LAUNCH_SHARED_BYTES": 64 * 576}, "the launch allocates the stages"),
        (SPARSE, {"LAUNCH_THREADS": 128}, "one warpgroup attends and one fetches"),
        (SPARSE, layouts.V4_FP8.macros(), "one bulk copy fetches a token with its scales"),
        (
            SPARSE,
            dataclasses.replace(layouts.LATENT_FP8, group_channels=64).macros(),
            "share one float32 scale",
        ),
        (MASKED, {"VALUE_WIDTH": 192}, "a WGMMA sums 128 value channels"),
        (MASKED, {"KEY_WIDTH": 160}, "a TMA box has 64 channels"),
        (MASKED, {"KEY_WIDTH": 256, "VALUE_WIDTH": 256}, "the stages must fit in shared memory"),
        (MASKED, {"LAUNCH_SHARED_BYTES": 208 * 1024}, "the launch allocates the stages"),
        (TOPK, {"THREADS": 384}, "an equal share of the bins"),
        (TOPK, {"MAX_K": 8193}, "a block may pick a whole result"),
        (FP4, layouts.INDEX_FP8.macros(), "takes 16 bytes of codes, and their scale"),
        (FP4, {"ROWS": 6}, "in fours and pairs"),
        (FP4, {"BLOCKS_PER_SM": 2}, "must fit in its shared memory"),
        (FP4, {"LAUNCH_SHARED_BYTES": 128 * 1024}, "the launch allocates the shared memory"),
    ],
)
def test_a_shape_that_a_kernel_cannot_serve_does_not_compile(build, change, message):
    source, variant = build
    variant = {name: change.get(name, value) for name, value in variant.items()}
    others = {name: value for name, value in change.items() if name not in variant}
    changed = source._replace(macros=lambda variant: source.macros(variant) | others)
    with pytest.raises(RuntimeError, match=message):
        cuda.compile_for_hopper(changed, **variant)


def strided(shape, strides, dtype=torch.bfloat16):
    return torch.empty_strided(shape, strides, dtype=dtype)


def launched_fields(kernel):
    packed = kernel.launch.call_args.args[2][-1]
    assert isinstance(packed, ctypes.Structure)
    return {name: getattr(packed, name) for name, _ in packed._fields_}


def addresses(**tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def test_every_field_of_gathered_attention_gets_its_own_value(monkeypatch):
    monkeypatch.setattr(sparse_mla, "load", Mock(return_value=(kernel := Mock())))
    q_nope, q_rope = strided((3, 5, 512), (3000, 520, 1)), strided((3, 5, 64), (400, 72, 1))
    cache, slots = torch.empty(9, 656, dtype=torch.uint8), strided((3, 7), (11, 1), torch.int32)
    out = strided((3, 5, 512), (2800, 528, 1))
    inputs, sinks = (q_nope, q_rope, cache, slots, math.log(2)), torch.empty(5)
    sparse_mla.run_plan(sparse_mla.Plan(8, 4), *inputs, out, sinks)
    assert launched_fields(kernel) == {
        **addresses(q_nope=q_nope, q_rope=q_rope, cache=cache, slots=slots, out=out, sinks=sinks),
        **{"nope_row_stride": 3000, "nope_head_stride": 520, "slots_row_stride": 11},
        **{"rope_row_stride": 400, "rope_head_stride": 72},
        **{"out_row_stride": 2800, "out_head_stride": 528},
        **{"cache_slots": 9, "selected": 7, "heads": 5, "splits": 4, "scale_log2": 1},
    }


def test_every_field_of_masked_attention_gets_its_own_value(monkeypatch):
    monkeypatch.setattr(masked, "load", Mock(return_value=(Mock(), kernel := Mock())))
    monkeypatch.setattr(cuda, "is_hopper", lambda device: True)
    monkeypatch.setattr(cuda, "tile_map", Mock())
    q, k, v = (
        torch.empty(*shape).bfloat16() for shape in ((6, 5, 192), (300, 5, 192), (300, 5, 128))
    )
    indices, out = strided((6, 7), (11, 1), torch.int32), strided((6, 5, 128), (800, 136, 1))
    bounds = {name: torch.zeros(3, dtype=torch.int32) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    sinks = torch.empty(5)
    masked.masked_attention(q, k, v, indices, **bounds, scale=math.log(2), sinks=sinks, out=out)
    fields = launched_fields(kernel)
    assert fields.pop("mask")
    assert fields == {
        **addresses(indices=indices, out=out, sinks=sinks, **bounds),
        **{"indices_row_stride": 11, "out_row_stride": 800, "out_head_stride": 136},
        **{"requests": 2, "queries": 6, "keys": 300, "selected": 7, "heads": 5, "spans": 3},
        "scale_log2": 1,
    }


def test_every_field_of_the_topk_gets_its_own_value(monkeypatch):
    monkeypatch.setattr(topk, "load", Mock(return_value=(kernel := Mock())))
    names = ("lengths", "starts", "offsets", "table_rows")
    tensors = {name: torch.zeros(3, dtype=torch.int32) for name in names}
    tensors["scores"] = strided((3, 50), (60, 1), torch.float32)
    tensors["page_table"] = strided((4, 5), (6, 1), torch.int32)
    out = strided((3, 7), (9, 1), torch.int32)
    topk.run_plan(topk.Plan(256, 2), topk.Rows(**tensors), 16, out)
    assert launched_fields(kernel) == {
        **addresses(out=out, **tensors),
        **{"scores_row_stride": 60, "table_row_stride": 6, "out_row_stride": 9},
        **{"width": 50, "k": 7, "tables": 4, "pages": 5, "page_size": 16, "blocks": 2},
    }


def test_every_field_of_the_fp4_scores_gets_its_own_value(monkeypatch):
    """Of 37 heads, the last launch takes five."""
    monkeypatch.setattr(fp4_scores, "load", Mock(return_value=(kernel := Mock())))
    monkeypatch.setattr(cuda, "sms", lambda device: 132)
    q, weights = strided((6, 37, 128), (6000, 136, 1)), strided((6, 37), (40, 1), torch.float32)
    tensors = {
        "cache": strided((7, 1088), (1104, 1), torch.uint8),
        "page_table": strided((2, 9), (10, 1), torch.int32),
        "lengths": torch.zeros(6, dtype=torch.int32),
        "blocks": strided((6, 4), (11, 1), torch.int32),
    }
    out = strided((6, 32), (33, 1), torch.float32)
    fp4_scores.run_plan(fp4_scores.SINGLE_ROWS, fp4_scores.Scoring(q, weights, **tensors), 16, out)
    assert launched_fields(kernel) == {
        **addresses(q=q[:, 32:], weights=weights[:, 32:], out=out, **tensors),
        **{"q_row_stride": 6000, "q_head_stride": 136, "weights_row_stride": 40},
        **{"page_stride": 1104, "table_row_stride": 10, "blocks_row_stride": 11},
        **{"out_row_stride": 33, "requests": 2, "request_rows": 3, "heads": 5, "cache_pages": 7},
        **{"page_size": 16, "table_keys": 144, "row_blocks": 4, "float32_weights": 1},
    }
