"""The ops under `torch.compile` and autograd."""

import pytest
import torch

import nsa_plugin
from nsa_plugin.check.cases.paged_decode import attention_inputs
from nsa_plugin.check.cases.select import SELECTIONS
from nsa_plugin.reference.attention import sparse_attention
from tests.kernels.calls import CALLS, Call, as_tuple


def compiled(function, backend="aot_eager"):
    """The default backend adds only the generation of code, which takes many seconds."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("name", CALLS)
def test_an_op_compiles_into_one_graph(name, arena):
    call = CALLS[name](arena)
    result = compiled(lambda *arguments: call.op(*arguments))(*call.arguments)
    call.judge(result)
    if call.takes_out:
        out = tuple(map(torch.zeros_like, result)) if name == "gather_kv_pages" else result.zero_()
        compiled(lambda out, *arguments: call.op(*arguments, out=out))(out, *call.arguments)
        call.judge(out)


@pytest.mark.slow
def test_ops_among_generated_code_with_a_batch_size_that_varies(arena):
    def pipeline(scores, lengths):
        probs = nsa_plugin.softmax(scores * 2, inplace=True)
        return probs + 1, nsa_plugin.select_topk(probs, lengths, 4) * 2

    function = compiled(pipeline, "inductor")
    for rows in (2, 3, 5):
        scores = arena.normal(rows, 40).to(arena.device)
        shifted, picked = function(scores, scores.new_full((rows,), 40, dtype=torch.int32))
        torch.testing.assert_close(shifted, (scores * 2).softmax(1) + 1)
        assert torch.equal(picked.long(), scores.topk(4).indices.sort().values * 2)


def test_a_compiled_step_plans_and_keeps_its_state(arena):
    call = CALLS["compress_attention"](arena)
    tokens, state, _, *weights = call.arguments

    def step(tokens, state, lengths):
        plan = nsa_plugin.plan_compress(lengths, 9, lengths * 0)
        return nsa_plugin.compress_attention(tokens, state, plan, *weights)

    call.judge(compiled(step)(tokens, state, arena.input("lengths", [9]))[:2])
    assert torch.equal(state[:8], tokens[[8, 1, 2, 3, 4, 5, 6, 7]])


@pytest.mark.parametrize("name", ["compress_attention", "sparse_mla_attention", "masked_attention"])
def test_an_op_without_a_gradient_says_so(name, arena):
    call = CALLS[name](arena)
    first, *rest = call.arguments
    first = first.clone().requires_grad_()
    result = call.op(first, *rest)
    call.judge(result.detach())
    with pytest.raises(RuntimeError, match="no autograd formula"):
        result.sum().backward()
    with pytest.raises(ValueError, match="out cannot be given"):
        call.op(first, *rest, out=result.detach())


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if "softmax" not in name])
def test_an_op_can_be_captured(name, arena, captured):
    call = CALLS[name](arena)
    out = call.op(*call.arguments)
    graph = captured(lambda: call.op(*call.arguments, out=out))
    for tensor in as_tuple(out):
        tensor.zero_()
    graph.replay()
    call.judge(out)


@pytest.mark.gpu
def test_sparse_paged_decode_compiles(arena):
    inputs = attention_inputs(SELECTIONS["odd indices"], arena, 4)
    decode = nsa_plugin.SparsePagedDecode(2, 8, 2, 128, inputs[3].shape[1])
    Call(decode, inputs, sparse_attention(*inputs)).judge(compiled(lambda *x: decode(*x))(*inputs))
