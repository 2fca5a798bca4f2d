"""Programmatic dependent launch (PDL), by which the kernels of a short step run concurrently.

Such a step is a thousand kernels of a few microseconds, so starting one costs as much as running it. With PDL, a
kernel starts as soon as the one before it has its inputs. The rules:

- Before `wait_for_inputs`, a kernel may read weights and anything else that the kernel before does not write.
- It writes nothing before that call, and every program makes the call before it returns.
- A small kernel may let the one after it `start_next` before it has its own inputs. That one may then read nothing
  early that the small kernel or the one before it writes, nor the one before that if it too started its next early.
- A kernel that shares its inputs with the one before, and touches nothing else of that one's, may run `beside` it.

Without PDL these functions do nothing, and kernels run one by one.
"""

import triton
import triton.language as tl

from strata.kernels.ptx import instruct


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    """Let the next kernel start now. A launch and its weights take longer to arrive than a small kernel runs."""
    if PDL:
        instruct("griddepcontrol.launch_dependents;")


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> tl.tensor:
    """Wait until all earlier kernels have ended. Returns 0, to add to the pointers of loads that could be moved up."""
    zero = 0
    if PDL:
        zero = instruct("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    return zero


@triton.jit
def wait_unless_beside(beside: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """As `wait_for_inputs`, unless it runs `beside` the kernel before. `wait_before_exit` must follow."""
    zero = 0
    if PDL:
        # The fence drops what L1 may hold of the inputs' addresses from an earlier use.
        if beside:  # noqa: SIM108
            zero = instruct("griddepcontrol.launch_dependents; fence.acquire.gpu;")
        else:
            zero = wait_for_inputs(PDL)
    return zero


@triton.jit
def wait_before_exit(PDL: tl.constexpr) -> None:
    """The next kernel waits for this one alone, so one program must wait for the kernel before to end."""
    if PDL:  # noqa: SIM102  (the outer test is settled at compile time)
        if tl.program_id(0) + tl.program_id(1) == 0:
            instruct("griddepcontrol.wait;")
