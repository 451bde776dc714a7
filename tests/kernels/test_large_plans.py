"""A compress plan for more requests than there are programs."""

from unittest.mock import Mock

import torch

from nsa_plugin.kernels.compress import plan as planning


def test_programs_that_share_out_requests_write_every_row(arena, monkeypatch):
    count = 1100 if arena.device.type == "cuda" else 11
    monkeypatch.setattr(planning, "MAX_PROGRAMS", 3)
    news = (arena.permutation(count) % 7).tolist()
    lengths = [new + request % 5 for request, new in enumerate(news)]
    lengths[4] = -1  # this request is left out, but its tokens keep their place
    groups, writes, token = [], [], 0
    for request, (length, new) in enumerate(zip(lengths, news, strict=True)):
        for nth, position in enumerate(range(length - new, length) if length >= 0 else ()):
            writes.append([token + nth, request, position, 0, 8 * request])
            if position % 4 == 3:
                groups.append([token + nth, request, position, 7 - nth, 8 * request])
        token += new
    inputs = (arena.input("steps", values) for values in (lengths, news, range(0, 8 * count, 8)))
    plan = planning.plan_compress(*inputs, num_tokens=token)
    for rows, expected in ((plan.compress, groups), (plan.write, writes)):
        assert rows.tolist() == expected + [[0, 0, -1, 0, 0]] * (len(rows) - len(expected))


def test_the_programs_do_not_grow_with_the_batch(monkeypatch):
    """Each program reads the whole batch, so one for each request would cost its square."""
    monkeypatch.setattr(planning, "launch", launch := Mock())
    for count in (2048, 20_480):
        ones = torch.ones(count, dtype=torch.int32)
        planning.plan_compress(ones, 1, ones)
        assert launch.call_args.args[1] == (513,)
