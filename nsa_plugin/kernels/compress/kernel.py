"""The compressor: pool, normalise, rotate and store each closed group, and update the state.

One kernel serves our plans and SGLang's. Its first programs keep tokens in the state, and the
rest take the groups: one program for a 4-token group, a team of them for a 128-token group.

SGLang makes its plans before the first layer and its weights never change, so both are read
while the kernel before this one is still running.
"""

import torch
import triton
import triton.language as tl

from nsa_plugin.arithmetic import cdiv
from nsa_plugin.kernels.common.launch import (
    INTERPRETED,
    await_previous,
    launch,
    pdl_options,
    programs_per_row,
)
from nsa_plugin.kernels.compress import mail
from nsa_plugin.kernels.compress.steps import (
    RING,
    Group,
    Layout,
    Target,
    Weights,
    finish,
    keep_token,
    load_bias,
    load_gain_and_turn,
    pool,
    read_group,
)

MEMBER_CHANNELS = 32
MEMBERS_PER_SM = 4
"""A member's warps are given the registers that let this many be resident."""
PATIENCE = 1 if INTERPRETED else 1024
"""How often a member looks for its team's channels before it pools them itself."""
_CHANNELS_ALONE = tl.constexpr(128 if INTERPRETED else 8)


@triton.jit
def _location(target: Target, group: Group, row: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return row if PLAN == RING else tl.load(target.out_loc + group.closing_token).to(tl.int64)


@triton.jit
def _whole_group(
    kv_score: tl.tensor,
    state: tl.tensor,
    layout: Layout,
    weights: Weights,
    target: Target,
    row: tl.tensor,
    PLAN: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sound, group = read_group(layout, row, PLAN, 4, 8)
    channel = tl.arange(0, HEAD)
    if sound:
        bias = load_bias(weights.ape, channel, PLAN, 4, 8, HEAD)
        gain_and_turn = load_gain_and_turn(weights, group.position, 4, HEAD, ROPE)
        await_previous(PDL)
        location = _location(target, group, row, PLAN)
        value = pool(kv_score, state, group, bias, channel, PLAN, 4, 8, HEAD, INVARIANT)
        finish(
            value, gain_and_turn, weights.eps, target, location,
            HEAD, PAGE_SIZE, PAGE_BYTES, INVARIANT,
        )  # fmt: skip
    elif PLAN == RING:
        tl.store(target.out + row * HEAD + channel, 0.0)


@triton.jit
def _pool_alone(
    kv_score: tl.tensor,
    state: tl.tensor,
    group: Group,
    ape: tl.tensor,
    PLAN: tl.constexpr,
    HEAD: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> tl.tensor:
    """All of a group's channels, a few at a time so that it takes few registers."""
    FEW: tl.constexpr = _CHANNELS_ALONE
    pooled = tl.zeros((HEAD // FEW, FEW), tl.float32)
    for piece in tl.range(HEAD // FEW, num_stages=1):
        channel = piece * FEW + tl.arange(0, FEW)
        bias = load_bias(ape, channel, PLAN, 128, 128, HEAD)
        value = pool(kv_score, state, group, bias, channel, PLAN, 128, 128, HEAD, INVARIANT)
        pooled = tl.where(tl.arange(0, HEAD // FEW)[:, None] == piece, value[None, :], pooled)
    return tl.reshape(pooled, (HEAD,))


@triton.jit
def _share_of_groups(
    kv_score: tl.tensor,
    state: tl.tensor,
    layout: Layout,
    weights: Weights,
    target: Target,
    mailbox: tl.tensor,
    program: tl.tensor,
    teams: tl.tensor,
    group_count: tl.tensor,
    PLAN: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    MEMBERS: tl.constexpr,
    PATIENCE: tl.constexpr,
    INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Pool this member's channels of each of its team's rows, then finish one of those rows.

    A team has up to MEMBERS rows. Its programs are neighbours in the grid, so they usually start
    together. Where they do not, a member stops waiting and pools the whole of its row itself.
    """
    team, member = program // MEMBERS, (program % MEMBERS).to(tl.int32)
    turn = tl.arange(0, MEMBERS)
    rows = team + turn * teams
    closes, _all = read_group(layout, tl.minimum(rows, group_count - 1), PLAN, 128, 128)
    to_do = tl.sum((closes & (rows < group_count)).to(tl.int32) << turn, 0)
    channel = member * (HEAD // MEMBERS) + tl.arange(0, HEAD // MEMBERS)
    if to_do != 0:
        bias = load_bias(weights.ape, channel, PLAN, 128, 128, HEAD)
        await_previous(PDL)
        left, row = to_do, team
        while left != 0:
            if left & 1:
                _sound, group = read_group(layout, row, PLAN, 128, 128)
                value = pool(kv_score, state, group, bias, channel, PLAN, 128, 128, HEAD, INVARIANT)
                mail.post(mailbox + row * HEAD + channel, value)
            left >>= 1
            row += teams

    mine = MEMBERS - 1 - member
    own_row, whole = team + mine * teams, tl.arange(0, HEAD)
    if (to_do >> mine) & 1:
        _own_is_sound, own = read_group(layout, own_row, PLAN, 128, 128)
        gain_and_turn = load_gain_and_turn(weights, own.position, 128, HEAD, ROPE)
        location = _location(target, own, own_row, PLAN)
        arrived, pooled = mail.collect(mailbox + own_row * HEAD + whole, PATIENCE)
        if not arrived:
            pooled = _pool_alone(kv_score, state, own, weights.ape, PLAN, HEAD, INVARIANT)
            pooled = mail.as_posted(pooled)
        finish(
            pooled, gain_and_turn, weights.eps, target, location,
            HEAD, PAGE_SIZE, PAGE_BYTES, INVARIANT,
        )  # fmt: skip
    elif PLAN == RING:
        tl.store(target.out + own_row * HEAD + whole, 0.0, own_row < group_count)


@triton.jit(
    do_not_specialize=[
        "write_count",
        "group_count",
        "teams",
        "state_rows",
        "tokens",
        "positions",
        "cache_pages",
    ]
)
def _compress_kernel(
    write_count: tl.tensor,
    group_count: tl.tensor,
    teams: tl.tensor,
    kv_score: tl.tensor,
    state: tl.tensor,
    groups: tl.tensor,
    writes: tl.tensor,
    ring_size: tl.tensor,
    state_rows: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    ape: tl.tensor,
    norm_weight: tl.tensor,
    freqs: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_loc: tl.tensor,
    cache_pages: tl.tensor,
    mailbox: tl.tensor,
    PLAN: tl.constexpr,
    RATIO: tl.constexpr,
    HEAD: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    MEMBERS: tl.constexpr,
    PATIENCE: tl.constexpr,
    INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    layout = Layout(groups, writes, ring_size, state_rows, tokens, positions)
    weights = Weights(ape, norm_weight, freqs, eps)
    target = Target(out, out_loc, cache_pages)
    # Our own plans may be the work of the kernel just before.
    await_previous(PDL and PLAN == RING)
    LATE: tl.constexpr = PDL and PLAN != RING
    if program < write_count:
        keep_token(kv_score, state, layout, program, PLAN, HEAD * (4 if RATIO == 4 else 2), LATE)
    elif RATIO == 4:
        row = program - write_count
        _whole_group(
            kv_score, state, layout, weights, target, row,
            PLAN, HEAD, ROPE, PAGE_SIZE, PAGE_BYTES, INVARIANT, LATE,
        )  # fmt: skip
    else:
        _share_of_groups(
            kv_score, state, layout, weights, target, mailbox, program - write_count, teams,
            group_count, PLAN, HEAD, ROPE, PAGE_SIZE, PAGE_BYTES, MEMBERS, PATIENCE, INVARIANT,
            LATE,
        )  # fmt: skip
    # Programs with no work leave without waiting, but this kernel must outlast the previous.
    if program == 0:
        await_previous(LATE)


def launch_compress(
    groups: torch.Tensor,
    writes: torch.Tensor,
    kv_score: torch.Tensor,
    state: torch.Tensor,
    ape: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs: torch.Tensor,
    eps: float,
    *,
    layout: int,
    disjoint: bool,
    out: torch.Tensor,
    ring_size: int = 0,
    out_loc: torch.Tensor | None = None,
    page_size: int = 0,
    mailbox: torch.Tensor | None = None,
    invariant: bool = False,
) -> None:
    """Launch once if the step's reads and writes of the state are disjoint, otherwise twice.

    `freqs` is `freqs_cis` viewed as real.
    """
    ratio, head, rows, device = ape.shape[0], norm_weight.shape[0], groups.shape[0], kv_score.device
    options: dict[str, int] = dict(pdl_options(device))
    if invariant:  # whether a product fuses with its sum also depends on which threads hold them
        options["enable_fp_fusion"] = False
    # Wide programs finish sooner; narrow ones move more bytes once they fill the GPU.
    if ratio == 4:
        options["num_warps"] = head // 128 if rows <= 1024 else 1
        teams, members, mailbox = rows, 1, None
    else:
        options |= (
            {"num_warps": 4, "maxnreg": 128} if rows <= 32 else {"num_warps": 2, "maxnreg": 255}
        )
        members = head // MEMBER_CHANNELS
        resident = programs_per_row(members, device, 2**16, MEMBERS_PER_SM)
        teams = max(min(rows, resident), cdiv(rows, members))
        if mailbox is None or len(mailbox) < rows * head:
            mailbox = torch.zeros(rows * head, dtype=torch.int32, device=device)
    operands = (
        rows,
        teams,
        kv_score,
        state,
        groups,
        writes,
        ring_size,
        state.shape[0],
        kv_score.shape[0],
        freqs.shape[0],
        ape,
        norm_weight,
        freqs,
        float(eps),
        out,
        out_loc,
        out.shape[0],
        mailbox,
        layout,
        ratio,
        head,
        2 * freqs.shape[1],
        page_size,
        out.shape[1],
        members,
        PATIENCE,
        invariant,
    )
    pooling, keeping = teams * members, writes.shape[0]
    launches = [(keeping, pooling)] if disjoint else [(0, pooling), (keeping, 0)]
    for write_count, programs in launches:
        if write_count + programs:
            grid = (write_count + programs,)
            launch(_compress_kernel, grid, device, write_count, *operands, **options)
