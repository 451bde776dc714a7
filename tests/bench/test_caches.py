"""What a pool holds after a fill. integration/ finds these buffers in SGLang's own pools."""

import pytest
import torch

from nsa_plugin.bench import caches

SLOTS, WRITTEN, PAGES = 64, 32, 512


@pytest.fixture(autouse=True)
def in_several_parts(monkeypatch):
    monkeypatch.setattr(caches, "_WORDS_AT_ONCE", 100_000)
    torch.manual_seed(0)


def test_every_token_gets_values_of_its_own_with_each_channels_distribution():
    buffer, means = torch.zeros(4096, 1, 576, dtype=torch.bfloat16), torch.arange(576) % 7
    buffer[0], buffer[64:364] = torch.nan, torch.randn(300, 1, 576) + means
    assert caches.spread_values(buffer)
    rows = buffer[1:, 0].float()
    assert len(rows.unique(dim=0)) == len(rows)
    assert (rows.mean(0) - means).abs().max() < 0.3 and (rows.std(0) - 1).abs().max() < 0.3


def index_pages(keys):
    """Store keys as DeepSeek does: in FP8, each with a scale that is a power of two."""
    scales = (keys.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    codes = (keys / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return torch.cat([codes.flatten(1), scales.flatten(1).view(torch.uint8)], dim=1)


def keys_of(pages):
    codes = pages[:, : SLOTS * 128].contiguous().view(torch.float8_e4m3fn).float().view(-1, 128)
    return codes * pages[:, SLOTS * 128 :].contiguous().view(torch.float32).view(-1, 1)


def tokens_read(keys, queries):
    """Return how many tokens any query selects, if each takes 256."""
    return len((queries @ keys.T).topk(256).indices.unique())


def test_queries_select_as_widely_among_spread_keys_as_among_real_ones():
    real, queries = index_pages(torch.randn(PAGES, SLOTS, 128)), torch.randn(64, 128)
    pages = torch.zeros_like(real)
    pages[0], pages[1 : 1 + WRITTEN] = 0xFF, real[:WRITTEN]
    pages[1 + WRITTEN, :128] = real[0, :128]  # a page with one token
    assert caches.spread_index_keys(pages)
    keys = keys_of(pages[1:])
    assert len(keys.unique(dim=0)) == len(keys) and keys.norm(dim=1).min() > 8
    expected = tokens_read(keys_of(real[1:]), queries)
    assert tokens_read(keys, queries) == pytest.approx(expected, rel=0.03)
    caches.spread_values(pages)  # which parts keys from their scales
    assert tokens_read(keys_of(pages[1:]), queries) < 0.7 * expected


def test_fp4_keys_keep_their_magnitudes_and_scales():
    page = torch.randint(1, 256, (SLOTS * 68,), dtype=torch.uint8)
    pages = torch.zeros(16, SLOTS * 68, dtype=torch.uint8)
    pages[3] = page
    assert caches.spread_index_keys(pages)
    codes, scales = pages[1:].split([SLOTS * 64, SLOTS * 4], dim=1)
    assert ((codes ^ page[: SLOTS * 64]).unique() == torch.tensor([0, 0x08, 0x80, 0x88])).all()
    assert (scales == page[SLOTS * 64 :]).all()


@pytest.mark.parametrize("spread", [caches.spread_values, caches.spread_index_keys])
def test_a_buffer_that_no_prefill_wrote_is_left(spread):
    pages = torch.zeros(8, SLOTS * 132, dtype=torch.uint8)
    assert not spread(pages) and not pages.any()
