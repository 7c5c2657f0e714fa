"""mbarriers, and cursors in their rings."""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cutile.lowering.emit.prelude.arithmetic import execute, minimum, quotient, where
from cutile.lowering.emit.prelude.memory import in_block


def barriers(start: cute.Pointer, count: int, arrivals: int, thread: Int32) -> cute.Pointer:
    """The first warp's lanes set up one each at a time."""
    first = cute.recast_ptr(start, dtype=Int64)
    for done in range(0, count, 32):
        set_up = cute.arch.mbarrier_init
        cutlass.if_generate(thread < min(count - done, 32), set_up, input_args=[first + done + thread, arrivals])
    return first


def advance(slot: Int32, parity: Int32, depth: int) -> tuple[Int32, Int32]:
    laps = slot == depth - 1
    return where(laps, Int32(0), slot + 1), parity ^ Int32(laps)


def skip(slot: Int32, parity: Int32, depth: int, count: Int32) -> tuple[Int32, Int32]:
    laps = quotient(slot + count, Int32(depth))
    return slot + count - laps * depth, parity ^ (laps & 1)


def arrive(barrier: cute.Pointer, enabled: Boolean | bool = True) -> None:
    """It is PTX for the predicate: a branch around CuTe's arrival adds instructions to a walk's loop."""
    execute("mbarrier.arrive.shared::cta.b64 _, [{$r0}];", [barrier.toint()], enabled)


def expect(barrier: cute.Pointer, bytes: int) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, bytes)


def arrive_in_cluster(barrier: cute.Pointer, thread: Int32, blocks: int) -> None:
    """The first threads each arrive in one block. It is PTX for the predicate."""
    place = in_block(barrier.toint(), minimum(thread, Int32(blocks - 1)))
    execute("mbarrier.arrive.shared::cluster.b64 _, [{$r0}];", [place], thread < blocks)
