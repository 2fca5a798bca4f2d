"""Noise from Philox4x32-10, as in cpu/sampling.py."""

import triton
import triton.language as tl

from strata.kernels.arithmetic import log, log_ratio
from strata.kernels.constants import PHILOX_ROUNDS


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor, purpose: tl.tensor) -> tl.tensor:
    """For a 64-bit seed, an int32 position and int32 token ids."""
    zero = tl.zeros_like(tokens)
    high, low, _, _ = tl.philox(seed, zero + position, tokens, zero + purpose, zero, PHILOX_ROUNDS)
    v = (high.to(tl.int64) << 30 | (low >> 2 | 1).to(tl.int64)).to(tl.float32) * 2.0**-62
    wait = tl.where(v < 0.25, log_ratio(tl.div_rn(v, 2.0 - v)), -log(tl.maximum(1.0 - v, 2.0**-25)))
    return -log(wait)


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor, purpose: tl.constexpr) -> tl.tensor:
    zero = tl.zeros_like(position)
    word, _, _, _ = tl.philox(seed, position, zero, zero + purpose, zero, PHILOX_ROUNDS)
    return (word >> 8).to(tl.float32) * 2.0**-24
