"""Pass float32 channels between programs through int32 zeros, with no fence and no endless wait.

A word's lowest bit says that it is complete, so a value loses that bit. Words end as zeros again,
whichever side comes first.
"""

import triton
import triton.language as tl

_GIVEN_UP = tl.constexpr(-1)
"""All ones: the first step of a late post leaves it so, and the second carries it round to zero."""


@triton.jit
def as_posted(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) & -2).to(tl.float32, bitcast=True)


@triton.jit
def post(words: tl.tensor, value: tl.tensor) -> None:
    tl.atomic_or(words, as_posted(value).to(tl.int32, bitcast=True), sem="relaxed")
    tl.atomic_add(words, 1, sem="relaxed")


@triton.jit
def collect(words: tl.tensor, PATIENCE: tl.constexpr) -> tl.tuple:
    """Look up to PATIENCE times. Return whether every word arrived, and if so their values."""
    seen, looks, complete = tl.zeros(words.shape, tl.int32), 0, 0
    while (complete == 0) & (looks < PATIENCE):
        seen = tl.load(words, volatile=True)
        complete, looks = tl.min(seen & 1, 0), looks + 1
    if complete != 0:
        tl.store(words, 0)
    else:
        tl.store(words, 0, (tl.atomic_xchg(words, _GIVEN_UP, sem="relaxed") & 1) != 0)
    return complete != 0, as_posted(seen.to(tl.float32, bitcast=True))
