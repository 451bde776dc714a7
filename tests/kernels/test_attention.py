import pytest
import torch

from nsa_plugin import masked_attention, sparse_mla_attention, store_fp8_kv
from nsa_plugin.check.arena import expect_close
from nsa_plugin.check.cases.masked import Prefill, Request
from nsa_plugin.check.cases.sparse_mla import Gather
from nsa_plugin.kernels.attention import portable
from nsa_plugin.reference import attention as reference


def test_both_forms_are_torchs_attention_under_the_same_selection(arena):
    """The multi-head form expands the latent, and the absorbed one folds that into the query."""
    latent, up = arena.normal(40, 576).bfloat16(), arena.normal(2, 256, 512) / 23
    q, picks = arena.normal(5, 2, 192).bfloat16(), arena.normal(5, 35).topk(12).indices.int()
    plain, v = torch.einsum("tc,hdc->thd", latent[:, :512].float(), up).bfloat16().split(128, 2)
    k = torch.cat([plain, latent[:, None, 512:].expand(-1, 2, -1)], 2)
    mask = torch.zeros(5, 40, dtype=torch.bool).scatter_(1, picks.long(), True)
    by_head = (tensor.double().transpose(0, 1) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask).transpose(0, 1)

    bounds = (torch.tensor([0, count]).int() for count in (5, 40))
    inputs = (tensor.to(arena.device) for tensor in (q, k, v, picks, *bounds))
    expect_close("masked", masked_attention(*inputs, 192**-0.5).cpu(), expected, 7e-3)
    absorbed = (
        torch.einsum("thd,hdc->thc", q[..., :128].float(), up[:, :128]).bfloat16().contiguous()
    )
    inputs = (tensor.to(arena.device) for tensor in (absorbed, q[..., 128:], latent, picks))
    mixed = sparse_mla_attention(*inputs, 192**-0.5).cpu().float()
    expect_close("gathered", torch.einsum("thc,hdc->thd", mixed, up[:, 128:]), expected, 2e-2)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda q: q.float(), "q_nope must be torch.bfloat16"),
        (1, lambda q: q[:1], "q_rope must have shape"),
        (2, lambda cache: cache[:, :576], "kv_cache must be contiguous"),
        (2, lambda cache: cache[:, :576].contiguous(), r"kv_cache must have shape \[any, 656\]"),
        (3, lambda slots: slots.long(), "slots must be torch.int32"),
        (4, lambda scale: float("nan"), "scale must be a number"),
    ],
)
def test_bad_arguments_of_the_gather_are_named(index, spoil, message, arena):
    arguments = [*Gather(2, 3, 8).inputs(arena, fp8=True), 0.1]
    arguments[index] = spoil(arguments[index])
    with pytest.raises(ValueError, match=message):
        sparse_mla_attention(*arguments)


def test_queries_and_cache_must_agree_on_their_rotary_channels(arena):
    q_nope, q_rope, cache, slots = Gather(2, 3, 8).inputs(arena, fp8=False)
    for rope, keys, message in (
        (q_rope[..., :0], cache, r"kv_cache must have shape \[any, 512\]"),
        (q_rope, cache[:, :512].contiguous(), r"kv_cache must have shape \[any, 576\]"),
        (q_rope[..., :0], cache.view(torch.uint8), "kv_cache must be torch.bfloat16"),
    ):
        with pytest.raises(ValueError, match=message):
            sparse_mla_attention(q_nope, rope, keys, slots, 0.1)


def test_other_head_sizes_are_refused(arena):
    with pytest.raises(ValueError, match=r"q and v must have heads of .* got \(128, 128\)"):
        masked_attention(*Prefill([Request(2, 2)], 2).inputs(arena, (128, 128)), 0.1)


@pytest.mark.parametrize("bounds", [[0, -5, 99], [7, 2**31 - 1, 3], [0, 0, 0]])
def test_impossible_bounds_stay_inside_the_tensors(bounds, arena):
    *tensors, cu_q, cu_k = Prefill([Request(4, 9), Request(3, 3)], 4).inputs(arena, (192, 128))
    wrong, out = (
        arena.input("bounds", bounds, torch.int32),
        arena.output_rows("out", 7, 2, 128, spare=8),
    )
    for pair in ((wrong, cu_k), (cu_q, wrong)):
        assert masked_attention(*tensors, *pair, 0.1, out=out).isfinite().all()


def test_nan_is_stored_as_nan(arena):
    keys, cache = arena.normal(1, 576).bfloat16(), arena.output("cache", 1, 656, dtype=torch.uint8)
    keys[0, 200] = torch.nan
    keys, slot = keys.to(arena.device), arena.input("slots", [0])
    store_fp8_kv(keys[:, :512], keys[:, 512:], cache, slot)
    row = reference.read_kv(cache, slot)[0]
    assert row[200].isnan() and row[:128].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("heads", [8, 16])
def test_a_full_gpu_gives_the_same_bits_every_time(heads, fp8, arena):
    """A refill that overtakes a tile's reads spoils about one row in a thousand here."""
    keys, q = (arena.normal(*shape, 576).bfloat16().cuda() for shape in ([4096], [4096, heads]))
    cache = reference.as_fp8_rows(keys[:, :512], keys[:, 512:]) if fp8 else keys
    slots = arena.normal(4096, 4096).cuda().topk(2048).indices.sort().values.int()
    inputs = (q[..., :512], q[..., 512:], cache, slots)
    first, *others = (sparse_mla_attention(*inputs, 0.1, splits=8) for _ in range(9))
    last_rows = (inputs[0][-8:], inputs[1][-8:], cache, slots[-8:])
    expect_close("out", first[-8:], reference.sparse_mla_attention(*last_rows, 0.1), 5e-3)
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.gpu
def test_the_kernels_for_other_gpus(arena):
    inputs = (*Gather(2, 5, 70).inputs(arena, fp8=True), 0.1)
    portable.sparse_mla(*inputs, out := torch.empty_like(inputs[0]))
    expect_close("gathered", out, reference.sparse_mla_attention(*inputs), 5e-3)
    inputs = (*Prefill([Request(20, 50), Request(3, 3)], 8).inputs(arena, (256, 256)), 0.1)
    portable.masked(*inputs, 50, out := torch.empty_like(inputs[0]))
    expect_close("masked", out, reference.masked_attention(*inputs), 5e-3)
