"""How the kernels of a short step overlap, by programmatic dependent launch.

Such a step is a thousand kernels of a few microseconds, so starting one costs as much as running it. When CHAINED,
a kernel starts as soon as the one before it has had its turn. It may then read weights, and anything else that the
one before does not write. It writes nothing until its own turn, and every program awaits that before it returns.

A kernel that shares its inputs with the one before, and touches nothing else of that one's, may run `beside` it.
Without CHAINED all of this does nothing, and kernels run one by one.
"""

import triton
import triton.language as tl

from strata.kernels.ptx import instruct


@triton.jit
def await_turn(CHAINED: tl.constexpr) -> tl.tensor:
    """Wait until all earlier kernels have ended. Returns 0, to add to the pointers of loads that could be moved up."""
    zero = 0
    if CHAINED:
        zero = instruct("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    return zero


@triton.jit
def share_turn(beside: tl.tensor, CHAINED: tl.constexpr) -> tl.tensor:
    """As `await_turn`, but if `beside`, take part in the turn of the kernel before. `end_shared_turn` must follow."""
    zero = 0
    if CHAINED:
        # The fence drops what L1 may hold of the inputs' addresses from an earlier use.
        if beside:  # noqa: SIM108
            zero = instruct("griddepcontrol.launch_dependents; fence.acquire.gpu;")
        else:
            zero = await_turn(CHAINED)
    return zero


@triton.jit
def end_shared_turn(CHAINED: tl.constexpr) -> None:
    """The next kernel waits for this one alone, so one program outstays the kernel before."""
    if CHAINED:  # noqa: SIM102  (the outer test is settled at compile time)
        if tl.program_id(0) + tl.program_id(1) == 0:
            instruct("griddepcontrol.wait;")
