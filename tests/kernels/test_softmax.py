from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nsa_plugin import log_softmax, softmax, softmax_and_logsoftmax
from nsa_plugin.check.cases.softmax import expect_softmax


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_three_agree_bit_for_bit_in_place_or_not_and_in_any_batch(dtype, arena):
    x = arena.input("x", arena.normal(3, 16_384) * 5, dtype)
    probs, logprobs = softmax_and_logsoftmax(x)
    expect_softmax("softmax", probs, x)
    expect_softmax("log_softmax", logprobs, x)
    for function, both in ((softmax, probs), (log_softmax, logprobs)):
        own = x.clone()
        assert function(own, inplace=True) is own
        assert torch.equal(own, both)
        assert torch.equal(function(x), both)
        assert torch.equal(function(x[1:2]), both[1:2])


@pytest.mark.parametrize("width", [129_280, 262_144])
def test_wide_rows_need_none_of_the_slack_that_check_allows(width, arena):
    x = arena.input("x", arena.normal(1, width) * 3)
    probs, logprobs = softmax_and_logsoftmax(x)
    expect_softmax("softmax", probs, x)
    expect_softmax("log_softmax", logprobs, x)


def test_logits_of_plus_and_minus_1000_in_one_row(arena):
    x = arena.input("x", [[1000.0, -1000.0, 1000.0] + [-1000.0] * 9000])
    probs, logprobs = softmax_and_logsoftmax(x)
    assert probs[0, :4].tolist() == [0.5, 0, 0.5, 0]
    assert logprobs[0, :2].tolist() == pytest.approx([-0.69314718, -2000.69314718], rel=1e-6)


def test_nan_and_empty_rows_behave_as_in_torch_and_stay_in_their_row(arena):
    x = arena.normal(4, 5000)
    x[0], x[1, 4500], x[2, 7] = -torch.inf, torch.nan, torch.inf
    probs = softmax(arena.input("x", x))
    assert probs.isnan().all(1).tolist() == [True, True, True, False]
    expect_softmax("softmax", probs, x.to(arena.device))


def test_broadcast_rows_can_be_read_but_not_overwritten(arena):
    x = arena.input("x", arena.normal(1, 100)).expand(3, -1)
    expect_softmax("softmax", softmax(x), x)
    with pytest.raises(ValueError, match="x has overlapping rows"):
        softmax(x, inplace=True)


@pytest.mark.parametrize("spoil", [lambda x: x[0], lambda x: x.T, lambda x: x.double(), list])
def test_bad_input_is_named(spoil, arena):
    with pytest.raises(ValueError, match=r"^x must"):
        softmax(spoil(arena.input("x", arena.normal(3, 4))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [softmax, log_softmax])
def test_the_bits_do_not_follow_the_layout(function, dtype, arena):
    """The first view is one element off alignment. It is read, and then overwritten."""
    x = arena.input("x", arena.normal(6, 16_384) * 4, dtype)
    aligned = function(x)
    expect_softmax(function.__name__, aligned, x)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    padded = x.new_empty(6, 16_385)[:, :-1].copy_(x)
    for view in (shifted, padded):
        assert torch.equal(function(view), aligned)
        assert torch.equal(function(view, True), aligned)


@pytest.mark.parametrize("dim", [-1, 0, 1])
def test_a_dim_is_not_taken_for_inplace(dim, arena):
    with pytest.raises(ValueError, match="takes no dim"):
        softmax(arena.input("x", arena.normal(2, 9)), dim)


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (softmax, lambda x: x.softmax(1)),
        (lambda x: log_softmax(x * 1, True), lambda x: x.log_softmax(1)),
        (
            lambda x: torch.add(*softmax_and_logsoftmax(x)),
            lambda x: x.softmax(1) + x.log_softmax(1),
        ),
    ],
)
def test_gradients_are_torchs(ours, torchs, arena):
    x, weights = arena.normal(2, 3, 50).to(arena.device)
    x = x.clone().requires_grad_()
    actual, expected = (torch.autograd.grad(f(x), x, weights)[0] for f in (ours, torchs))
    torch.testing.assert_close(actual, expected)


def test_overwriting_a_tensor_that_autograd_saved_is_noticed(arena):
    x, weights = (arena.normal(2, 9).to(arena.device) for _ in range(2))
    loss = (weights.requires_grad_() * x).sum()
    softmax(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_two_threads(arena):
    batches = arena.normal(16, 3, 5000).to(arena.device)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(softmax, batches))
    expect_softmax("softmax", torch.cat(results), batches.flatten(0, 1))


@pytest.mark.gpu
def test_rows_past_32_bits_under_a_graph(captured):
    x = torch.zeros(16_700, 129_280, dtype=torch.bfloat16, device="cuda")
    graph = captured(lambda: log_softmax(x, inplace=True))
    last = x[-2:].normal_().clone()
    graph.replay()
    expect_softmax("log_softmax", x[-2:], last)
