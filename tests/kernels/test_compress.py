from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nsa_plugin import VerificationError, compress_attention, plan_compress
from nsa_plugin.check.arena import Arena, CheckFailure, expect_close
from nsa_plugin.check.cases.compress import Step, Trace, cache_shape, paged_plan, random_weights
from nsa_plugin.kernels.compress import compress_into_cache, kernel
from nsa_plugin.reference.compress import bias_as_loaded, compress_sequence, read_cache
from nsa_plugin.verify.comparison import confirm
from nsa_plugin.verify.compress import check_compress


def test_the_reference_against_the_definition_channel_by_channel():
    arena = Arena("cpu")
    tokens, (ape, gain, freqs) = arena.normal(9, 512).double(), random_weights(arena, 4, 128, 9)
    for group, actual in enumerate(compress_sequence(tokens, ape, gain, freqs)):
        row = torch.zeros(128, dtype=torch.float64)
        for channel in range(128):
            window = range(max(4 * group - 4, 0), 4 * group + 4)
            columns = [(p, channel + 128 * (p >= 4 * group)) for p in window]
            weights = torch.stack([tokens[p, 256 + c] + ape[p % 4, c] for p, c in columns]).exp()
            row[channel] = torch.stack([tokens[at] for at in columns]) @ weights / weights.sum()
        row *= gain / (row.square().mean() + 1e-6).sqrt()
        for pair in range(32):
            turned = complex(*row[64 + 2 * pair :][:2]) * complex(freqs[4 * group, pair])
            row[64 + 2 * pair], row[65 + 2 * pair] = turned.real, turned.imag
        torch.testing.assert_close(actual, row)


def test_a_plan_worked_out_on_paper(arena):
    lengths = arena.input("seq_lens", [13, 2, 9]), arena.input("extend_lens", [2, 0, 9])
    bases = arena.input("bases", [16, 0, 8])
    plan = plan_compress(*lengths, bases)
    assert plan.compress.tolist() == [[0, 0, 11, 7, 16], [5, 2, 3, 4, 8], [9, 2, 7, 0, 8]]
    assert plan.write[:, [0, 2]].tolist() == [[0, 11], [1, 12]] + [[p + 2, p] for p in range(1, 9)]
    padded = plan_compress(*lengths, bases, num_tokens=20)
    assert torch.equal(padded.compress[:3], plan.compress)
    assert torch.equal(padded.write[:10], plan.write)
    assert set(padded.compress[3:, 2].tolist() + padded.write[10:, 2].tolist()) == {-1}


@st.composite
def traces(draw):
    ratio, requests = draw(st.sampled_from([4, 128])), draw(st.integers(1, 3))
    depth, steps = draw(st.integers(2, 8)), []

    def each(values):
        return draw(st.lists(values, min_size=requests, max_size=requests))

    steps.append(Step(each(st.integers(max(ratio - 6, 1), 2 * ratio + 1))))
    for kind in draw(st.lists(st.sampled_from(["chunk", "decode", "draft"]), max_size=6)):
        if kind == "draft":
            steps.append(Step([depth] * requests, each(st.integers(1, depth))))
        else:
            steps.append(Step(each(st.integers(0, ratio + 5) if kind == "chunk" else st.just(1))))
    ring = (8 if ratio == 4 else 128) + depth - 2 + draw(st.integers(0, 9))
    head, dtype = draw(
        st.sampled_from([(128, torch.float32), (256, torch.bfloat16), (512, torch.float32)])
    )
    return Trace(ratio, head, steps, ring, dtype, draw(st.sampled_from([None, 0, 5])))


@given(trace=traces())
def test_any_split_equals_one_stateless_pass(trace, device):
    arena = Arena(device)
    trace.rows(compress_attention, arena)
    arena.check()


@pytest.mark.parametrize("depth", range(1, 9))
def test_deep_drafts_equal_never_speculating(depth, arena):
    """One request for each prefix from 8 to 15 and each accept count, in the least ring."""
    pairs = [(prefix, kept) for prefix in range(8, 16) for kept in range(1, depth + 1)]
    if (
        arena.device.type == "cpu"
    ):  # the interpreter is slow: every prefix, every count, not all pairs
        pairs = [(8 + index, 1 + index % depth) for index in range(8)]
    prefixes, kept = zip(*pairs, strict=True)
    steps = [Step(prefixes), Step([depth] * len(pairs), kept), *[Step([1] * len(pairs))] * 8]
    Trace(4, 128, steps, max(8, 6 + depth)).rows(compress_attention, arena)


@pytest.mark.parametrize(("ratio", "least"), [(4, 10), (128, 130)])
def test_a_ring_too_small_for_the_draft_is_refused(ratio, least, arena):
    inputs = (arena.input("seq_lens", [ratio + 2]), 4, arena.input("bases", [0]), ratio)
    with pytest.raises(ValueError, match=f"ring_size is {least - 1}.*at least {least}"):
        plan_compress(*inputs, ring_size=least - 1, draft_tokens=4)
    assert plan_compress(*inputs, draft_tokens=4).ring_size == least


def test_the_refused_ring_really_is_too_small(arena):
    with pytest.raises(CheckFailure):
        Trace(4, 128, [Step([10]), Step([4], [1]), Step([1])], 9).rows(compress_attention, arena)


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("ratio", [4, 128])
def test_nothing_to_compress(size, ratio, arena):
    Trace(ratio, 128, [Step([1] * size)], padding=0).rows(compress_attention, arena)


def one_step(arena, lengths=(8,), ratio=4):
    """Return `compress_attention`'s arguments for a prefill into NaN state."""
    width, ring = (512, 8) if ratio == 4 else (256, 128)
    seq_lens = arena.input("seq_lens", lengths)
    plan = plan_compress(seq_lens, seq_lens, torch.arange(len(lengths)).to(seq_lens) * ring, ratio)
    state = arena.output("state", len(lengths) * ring, width, dtype=torch.float32)
    kv_score = arena.input("kv_score", arena.normal(sum(lengths), width))
    return kv_score, state, plan, *random_weights(arena, ratio, 128, max(lengths))


@pytest.mark.parametrize(
    "row",
    [
        [8, 0, 7, 0, 0],
        [-1, 0, 7, 0, 0],
        [7, 0, -9, 0, 0],
        [7, 0, 7, 4, 1],
        [7, 0, 7, 4, -8],
        [7, 0, 7, 4, 2**31 - 1],
    ],
)
def test_malformed_rows_are_masked(row, arena):
    kv_score, state, plan, *weights = one_step(arena)
    only_groups = [[3, 0, 7, 0, 0], [7, 0, 6, 0, 0], [7, 0, 7, 8, 0], [7, 0, 7, -1, 0]]
    only_groups += [[7, 0, 2**31 - 1, 0, 0]]
    groups = arena.input("groups", [row, *only_groups], torch.int32)
    plan = replace(plan, compress=groups, write=groups[:1])
    out = arena.output("out", len(groups), 128, dtype=torch.float32)
    assert not compress_attention(kv_score, state, plan, *weights, out=out).any()
    assert state.isnan().all()


def test_impossible_requests_are_errors_on_the_host_and_left_out_on_the_device(arena):
    inputs = [
        arena.input("ints", v) for v in ([4, 2, 4, 4, 4], [4, 3, 4, -1, 4], [0, 8, -8, 24, 32])
    ]
    with pytest.raises(ValueError, match=r"extend_lens\[1\]"):
        plan_compress(*inputs)
    plan = plan_compress(*inputs, num_tokens=14)
    assert plan.write[plan.write[:, 2] >= 0, 1].tolist() == [0] * 4


def test_bad_input_is_named_and_changes_nothing(arena):
    names = ("kv_score", "state", "plan", "ape", "norm_weight", "freqs_cis")
    good = dict(zip(names, one_step(arena), strict=True))
    for name, value in [
        ("kv_score", good["kv_score"][:7]),
        ("kv_score", good["kv_score"].double()),
        ("state", good["state"][:, :256]),
        ("state", good["state"][:4]),
        ("plan", None),
        ("ape", good["ape"].view(8, 128)),
        ("norm_weight", good["norm_weight"][:64]),
        ("freqs_cis", good["freqs_cis"].real),
    ]:
        with pytest.raises(ValueError, match=f"^{name}"):
            compress_attention(**good | {name: value})
    assert good["state"].isnan().all()
    with pytest.raises(ValueError, match="ratio must be"):
        plan_compress(good["plan"].write[:, 0], 1, good["plan"].write[:, 0], 8)


def test_no_requests(arena):
    kv_score, state, _, *weights = one_step(arena)
    none = arena.input("none", [], torch.int32)
    rows = compress_attention(kv_score[:0], state, plan_compress(none, none, none), *weights)
    assert rows.shape == (0, 128)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_state_past_32_bits_in_either_dtype(state_dtype, arena):
    state = torch.empty(2**20 + 8, 2048, dtype=state_dtype, device=arena.device)
    tokens = arena.input("tokens", arena.normal(8, 2048).bfloat16().float())
    weights, base = random_weights(arena, 4, 512, 8), arena.input("base", [2**20])
    compress_attention(tokens[:6], state, plan_compress(base * 0 + 6, 6, base), *weights)
    rows = compress_attention(tokens[6:], state, plan_compress(base * 0 + 8, 2, base), *weights)
    expect_close("rows", rows[:1], compress_sequence(tokens, *weights)[1:], 1e-5)
    assert torch.equal(state[2**20 :].float(), tokens)


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(("ratio", "head"), [(4, 128), (4, 512), (128, 512)])
def test_the_replay_check_passes_a_right_step_and_names_a_wrong_one(ratio, head, decode, arena):
    ring, new = 16 if ratio == 4 else 256, 1 if decode else 4
    ape, gain, freqs = random_weights(arena, ratio, head, 300)
    width = 2 * ape.shape[1]
    state = arena.normal(2 * ring, width).to(arena.device)
    kv_score = arena.input("kv_score", arena.normal(2 * new, width))
    seq_lens, bases = arena.input("seq_lens", [130, 256]), arena.input("bases", [0, ring])
    groups, writes = paged_plan(plan_compress(seq_lens, new, bases, ratio, ring_size=ring), decode)
    *shape, page_size = cache_shape(ratio, head, 9)
    cache, out_loc = arena.output("cache", *shape, dtype=torch.uint8), torch.arange(1, 9).to(bases)
    weights = (bias_as_loaded(ape), gain, freqs)

    def step(*used):
        arguments = (kv_score, state, groups, writes, *used, out_loc, cache)
        compress_into_cache(*arguments, ratio=ratio, page_size=page_size, disjoint=True)

    def check():
        fixed = (("decode", 2, None), "layer 1", state, cache, page_size, (*weights, 1e-6))
        confirm(check_compress(*fixed, kv_score, out_loc, groups, writes))

    step(*weights)
    check()
    state[ring + 255 % ring, 9] += 1
    with pytest.raises(VerificationError, match=rf"layer 1 state\[row {2 * new - 1}, column 9\]"):
        check()
    step(weights[0].flip(0), gain, freqs)
    with pytest.raises(VerificationError, match="layer 1 cache"):
        check()


@pytest.mark.gpu
@pytest.mark.parametrize(("ratio", "prefix"), [(4, 6), (128, 126)])
def test_a_ragged_batch_gives_the_same_bits_every_time(ratio, prefix, arena):
    new = [3] * 104 + [2] * 24
    first, state, plan, *weights = one_step(arena, [prefix] * 128, ratio)
    weights[2] = random_weights(arena, ratio, 128, 200)[2]
    compress_attention(first, state, plan, *weights)
    tokens, counts = arena.normal(sum(new), first.shape[1]).cuda(), torch.tensor(new).cuda()
    plan = plan_compress(counts + prefix, counts, torch.arange(128).cuda() * plan.ring_size, ratio)
    results = [compress_attention(tokens, state.clone(), plan, *weights) for _ in range(200)]
    whole = map(torch.cat, zip(first.split(prefix), tokens.split(new), strict=True))
    expected = torch.cat([compress_sequence(sequence, *weights)[-1:] for sequence in whole])
    expect_close("rows", results[0], expected, 1e-5)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize(("ratio", "head"), [(4, 512), (4, 128), (128, 512)])
def test_long_prefills_then_a_wide_decode(ratio, head, arena):
    """These fill the GPU, so they take the other tiling, and teams take many groups each."""
    ring = 16 if ratio == 4 else 256
    Trace(ratio, head, [Step([70_000, 5]), Step([3, 300])]).rows(compress_attention, arena)
    Trace(ratio, head, [Step([20_000, 5])], ring, padding=9).cached(compress_into_cache, arena)
    steps = [Step([127 - request % 2 for request in range(200)]), *[Step([1] * 200)] * 2]
    Trace(ratio, head, steps, ring).cached(compress_into_cache, arena)


@pytest.mark.parametrize("patience", [0, 1])
def test_a_team_that_does_not_start_together_is_not_waited_for(patience, arena, monkeypatch):
    """The interpreter runs one program at a time, so there no later member has even started."""
    monkeypatch.setattr(kernel, "PATIENCE", patience)
    steps = [Step([127, 126, 127, 300]), *[Step([1] * 4)] * 2]
    Trace(128, 512, steps, 256).cached(compress_into_cache, arena)  # this checks the mailbox too


@pytest.mark.gpu
@pytest.mark.parametrize("ratio", [4, 128])
def test_planning_and_compressing_in_one_graph(ratio, arena, captured):
    ape, gain, freqs = random_weights(arena, ratio, 512, 400)
    tokens, ring = arena.normal(400, 2 * ape.shape[1]).cuda(), 8 if ratio == 4 else 128
    state, step = torch.zeros_like(tokens[:ring]), torch.zeros_like(tokens[:200])
    seq_lens, extend_lens, bases = torch.zeros(3, 1, dtype=torch.int64, device="cuda")
    out, rows = [], []

    def run():
        plan = plan_compress(seq_lens, extend_lens, bases, ratio, num_tokens=200)
        out[:] = [plan, compress_attention(step, state, plan, ape, gain, freqs)]

    graph = captured(run)
    for chunk in tokens.split([127, 1, 3, 200, 69]):
        step[: len(chunk)] = chunk
        seq_lens.add_(extend_lens.fill_(len(chunk)))
        graph.replay()
        rows.append(out[1][out[0].compress[:, 2] >= 0])
    expect_close("rows", torch.cat(rows), compress_sequence(tokens, ape, gain, freqs), 1e-5)


def test_an_exact_plan_that_cannot_be_carried_out_is_refused(arena):
    tokens, state, plan, ape, gain, freqs = one_step(arena, [9, 9], 4)
    with pytest.raises(ValueError, match="freqs_cis has 4 positions, but the plan needs 5"):
        compress_attention(tokens, state, plan, ape, gain, freqs[:4])
    with pytest.raises(ValueError, match="state has 15 rows, but the plan's rings need 16"):
        compress_attention(tokens, state[:15], plan, ape, gain, freqs)
    lengths = arena.input("lengths", [9, 9])
    with pytest.raises(ValueError, match="state_bases 0 and 1 give rings of 8 that overlap"):
        plan_compress(lengths, lengths, arena.input("bases", [1, 0]))


def cached_step(arena, prefix, new, head=512):
    """Return a step on a ring of 16, its check, and the tensors that they share."""
    ape, gain, freqs = random_weights(arena, 4, head, 30)
    state, kv_score = (arena.normal(rows, 4 * head).to(arena.device) for rows in (16, new))
    lengths = arena.input("lengths", [prefix + new])
    groups, writes = paged_plan(plan_compress(lengths, new, lengths * 0, ring_size=16), False)
    *shape, page_size = cache_shape(4, head, 20)
    cache, out_loc = (
        arena.output("cache", *shape, dtype=torch.uint8),
        torch.arange(1, 20).to(lengths),
    )
    weights = (bias_as_loaded(ape), gain, freqs)
    arguments = (kv_score, state, groups, writes, *weights, out_loc, cache)
    fixed = (("target_verify", 1, None), "layer 1", state, cache, page_size, (*weights, 1e-6))
    return SimpleNamespace(
        run=lambda: compress_into_cache(*arguments, ratio=4, page_size=page_size, disjoint=True),
        check=lambda: confirm(check_compress(*fixed, kv_score, out_loc, groups, writes)),
        kv_score=kv_score,
        cache=cache,
    )


def test_the_replay_check_notices_a_step_that_overwrote_its_own_window(arena):
    step = cached_step(arena, 7, 10)
    step.run()
    with pytest.raises(VerificationError, match="both read and written"):
        step.check()


def test_the_replay_check_takes_no_tolerance_from_the_cache(arena):
    step = cached_step(arena, 7, 1)
    step.run()
    step.check()
    step.cache[0, 576 : 576 + 448], step.cache[0, 64 * 576 + 8 :][:7] = 0, 200
    with pytest.raises(VerificationError, match="layer 1 cache"):
        step.check()


@pytest.mark.parametrize("head", [128, 512])
def test_nan_in_the_input_is_stored_and_not_blamed_on_the_kernel(head, arena):
    step = cached_step(arena, 7, 1, head)
    step.kv_score[0, head + 3] = torch.nan
    step.cache.zero_()
    step.run()
    step.check()
    assert read_cache(step.cache, arena.input("slot", [1]), head, 64)[0].isnan().all()
