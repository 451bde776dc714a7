"""Keep our clusters clear of the one collective that can wait for them.

A cluster starts only once a group of SMs has room for all of its blocks. Collectives
of tensor parallelism run before or after our launches, in one order on every rank, and those of
two-batch overlap serve the other batch. But a pipeline's stage posts its receive for a batch's
tokens on a stream of its own, where it may spin before that batch's layers have run.
"""

from nsa_plugin.kernels.common import cuda
from nsa_plugin.serving.launch import Launch

RECEIVE_SMS = 32
"""A receive holds an SM for each NCCL channel that it uses. We allow for this many."""


def leave_room_for_receives(launch: Launch) -> None:
    if launch.flags.pp_size > 1:
        cuda.expect_held_sms(RECEIVE_SMS)
