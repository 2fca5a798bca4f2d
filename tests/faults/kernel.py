"""The least kernel that Triton can cache."""

import triton
import triton.language as tl


@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 32), 1)
