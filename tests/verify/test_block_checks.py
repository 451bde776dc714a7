"""The checks of block-sparse models pass the references' results, and nothing that is wrong."""

import pytest
import safetensors.torch
import torch

from nsa_plugin import VerificationError
from nsa_plugin.cli import main
from nsa_plugin.verify.block_attention import compare_gathered
from nsa_plugin.verify.block_rows import RawBatch, SampledRows
from nsa_plugin.verify.block_selection import Rule, compare_blocks
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.dump import save_dump
from nsa_plugin.verify.report import Place

PLACE, PAGE = Place("decode", 1), 8
PAGE_STARTS = torch.tensor([[24, 8, 32, 16]])
SCORES = [3.0, 1.0, 5.0, 5.0, 4.0, 2.0, torch.nan, torch.nan]
"""Of the blocks of 4 tokens. The row sees 26 tokens, so block 6 is open."""
POOLED, FORCED = Rule(4, 3, is_pooled=True), Rule(4, 3, first_blocks=1, last_blocks=1)


def one_row(length=26, is_real=True):
    lengths, real = torch.tensor([length]), torch.tensor([is_real])
    batch = RawBatch(PAGE_STARTS, PAGE, lengths, torch.tensor([1]), real)
    return SampledRows.of(batch, torch.tensor([0]))


def check_selection(rule, blocks, **row):
    slots = (PAGE_STARTS[0, :, None] + torch.arange(PAGE)).flatten()
    keys = torch.zeros(40 // rule.tokens_per_key, 1, 2)
    keys[slots // rule.tokens_per_key, 0, 0] = torch.tensor(SCORES).repeat_interleave(4)
    q, blocks = torch.tensor([[[1.0, 0.0]]]), torch.tensor([[blocks]], dtype=torch.int32)
    confirm(compare_blocks(PLACE, "selection", one_row(**row), rule, keys, q, blocks))


@pytest.mark.parametrize(
    ("rule", "blocks", "row"),
    [
        (POOLED, [2, 3, 4, 6], {}),
        (POOLED, [4, 2, 3, -1], {"length": 24}),
        (POOLED, [0, -1, -1, 1], {"length": 5}),
        (FORCED, [0, 2, 6], {}),
        (FORCED, [0, 3, 6], {}),  # a tie
        (FORCED, [7, 7, 7], {"is_real": False}),
    ],
)
def test_a_right_selection_passes(rule, blocks, row):
    check_selection(rule, blocks, **row)


@pytest.mark.parametrize(
    ("rule", "blocks", "block", "times"),
    [
        (POOLED, [0, 2, 3, 6], 0, 1),  # a worse block
        (POOLED, [2, 3, 4, -1], 6, 0),  # no open block
        (POOLED, [2, 3, -1, 6], 4, 0),  # too few
        (POOLED, [2, 3, 3, 6], 3, 2),
        (POOLED, [2, 3, 4, 6, 7], 7, 1),  # in the future
        (POOLED, [2, 3, 4, 6, 99], 8, 1),  # past the table
        (FORCED, [2, 3, 6], 0, 0),
        (FORCED, [0, 2, 3, 6], 2, 1),  # both sides of a tie
        (FORCED, [0, 4, 6], 4, 1),
    ],
)
def test_a_wrong_selection_fails_at_its_block(rule, blocks, block, times):
    with pytest.raises(VerificationError) as failure:
        check_selection(rule, blocks)
    assert (failure.value.column, failure.value.actual) == (block, times)
    assert failure.value.expected != times


@pytest.fixture
def dump(tmp_path):
    """Block 5 lies at slot 36, and not at 20."""
    blocks, gathered = torch.tensor([[[0, 5, 7, -1]], [[24, 20, -1, -1]]], dtype=torch.int32)
    with pytest.raises(VerificationError, match=r"column 1\] expected 36, actual 20") as failure:
        confirm(compare_gathered(PLACE, "slots", one_row(), 4, 40, blocks[None], gathered[None]))
    return save_dump(failure.value, tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        {"page_starts": torch.tensor([24], dtype=torch.int32)},
        {"blocks": torch.zeros(3, dtype=torch.int32)},
        {"actual": torch.zeros(4, dtype=torch.int32)},
    ],
)
def test_a_damaged_dump_of_gathered_slots_is_refused(damage, dump):
    with safetensors.safe_open(dump, "pt") as file:
        header = file.metadata()
    assert header["kind"] == "gathered_blocks"
    safetensors.torch.save_file(safetensors.torch.load_file(dump) | damage, f"{dump}.new", header)
    assert main(["replay", f"{dump}.new"]) == 2
