"""`fp4_index_scores` on keys that stock stored, beside stock's own scorer."""

import pytest
import torch

from nsa_plugin import fp4_index_scores
from nsa_plugin.check.arena import expect_close

pytestmark = [pytest.mark.gpu, pytest.mark.sglang("1.0.1")]


@pytest.mark.parametrize("page_size", [64, 128])
def test_stocks_keys_get_stocks_scores(page_size, arena):
    """The imports are here because older releases lack them."""
    from sglang.kernels.ops.attention.dsv4.fp4_indexer import fp4_index_logits_paged
    from sglang.kernels.ops.kvcache.dsv4_fp4_index_k_cache import store_fp4_index_k_cache
    from sglang.kernels.ops.quantization.fp4_fake_quant import fake_quant_fp4

    count, rows = 1024, 6
    table = arena.permutation(count // page_size).cuda()[None]
    slots = (table[..., None] * page_size + torch.arange(page_size).cuda()).flatten(1)
    keys = (arena.normal(count, 4, 32) * arena.normal(count, 4, 1).exp()).flatten(1)
    keys = fake_quant_fp4(keys.bfloat16().cuda())
    cache = torch.zeros(table.numel(), 68 * page_size, dtype=torch.uint8, device="cuda")
    store_fp4_index_k_cache(keys, cache, slots[0], page_size=page_size, rne=True)
    q = fake_quant_fp4(arena.normal(rows, 32, 128).bfloat16().cuda())
    weights = arena.normal(rows, 32).bfloat16().cuda()
    lengths = torch.full((rows,), count, dtype=torch.int32, device="cuda")

    ours = fp4_index_scores(q, weights, cache, page_size, table, lengths)
    exact = ((q.double() @ keys.double().T).relu() * weights.double()[..., None]).sum(1)
    expect_close("our scores", ours, exact, 1e-6)
    stock = fp4_index_logits_paged(
        q, weights, lengths * 0, slots, lengths, cache, page_size, count, 1
    )
    expect_close("stock's scores, which are rounded to bf16", stock, ours.double(), 1e-2)
