"""strata.numerics as compile-time constants. Triton's cache sees these change, but not a module's attributes."""

import triton.language as tl

from strata import numerics
from strata.quant import tiles

GROUP = tl.constexpr(numerics.GROUP)
NARROW = tl.constexpr(numerics.NARROW)
FINE = tl.constexpr(numerics.FINE)
WIDE = tl.constexpr(numerics.WIDE)
ROUNDER = tl.constexpr(numerics.ROUNDER)
ROUNDER_BITS = tl.constexpr(numerics.ROUNDER_BITS)
TERM_ONE = tl.constexpr(2.0**numerics.TERM_BITS)
FIXED_ONE = tl.constexpr(numerics.FIXED_ONE)
TINY = tl.constexpr(numerics.TINY)
NORM_TINY = tl.constexpr(numerics.NORM_TINY)
SEGMENT = tl.constexpr(numerics.SEGMENT)
PARTITION = tl.constexpr(numerics.PARTITION)
NO_SCORE = tl.constexpr(numerics.NO_SCORE)
SHARE_BITS = tl.constexpr(numerics.SHARE_BITS)
WHOLE_SHARE = tl.constexpr(1 << numerics.SHARE_BITS)
LOGIT_LIMIT = tl.constexpr(numerics.LOGIT_LIMIT)
LOG2_E = tl.constexpr(numerics.LOG2_E)
LN_2 = tl.constexpr(numerics.LN_2)
SQRT_HALF_BITS = tl.constexpr(numerics.SQRT_HALF_BITS)
RADIANS_PER_TICK = tl.constexpr(numerics.RADIANS_PER_TICK)
GELU_LINEAR = tl.constexpr(numerics.GELU_LINEAR)
GELU_CUBIC = tl.constexpr(numerics.GELU_CUBIC)
CLAMPED_SLOPE = tl.constexpr(numerics.CLAMPED_SLOPE)
CLAMPED_LIMIT = tl.constexpr(numerics.CLAMPED_LIMIT)
UNCAPPED = tl.constexpr(numerics.UNCAPPED)
EXP2 = tl.constexpr(numerics.EXP2)
ATANH = tl.constexpr(numerics.ATANH)
SIN = tl.constexpr(numerics.SIN)
COS = tl.constexpr(numerics.COS)
PHILOX_ROUNDS = tl.constexpr(numerics.PHILOX_ROUNDS)
PURPOSE_ACCEPT = tl.constexpr(numerics.PURPOSE_ACCEPT)
PURPOSE_RESIDUAL = tl.constexpr(numerics.PURPOSE_RESIDUAL)
MAX_DRAFT_TOP_K = tl.constexpr(numerics.MAX_DRAFT_TOP_K)
LEAST_SHARE = tl.constexpr(numerics.LEAST_SHARE)

TILE_ROWS = tl.constexpr(tiles.TILE_ROWS)

INFINITY = tl.constexpr(float("inf"))
LAST_INDEX = tl.constexpr(2**31 - 1)
LEAST_KEY = tl.constexpr(-(2**63))
GREATEST_KEY = tl.constexpr(2**63 - 1)
