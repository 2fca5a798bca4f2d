"""Rotary position embeddings."""

import numpy as np

from strata.cpu.arithmetic import Array, cos_sin
from strata.ops import Attention


def rotate(x: Array, positions: Array, attention: Attention) -> Array:
    """Rotate the pairs of x [rows, heads, width] in place, and return it."""
    count = len(attention.rates)
    cos, sin = (table[:, None] for table in cos_sin(positions, attention.rates))
    halves = np.s_[: 2 * count : 2, 1 : 2 * count : 2] if attention.interleaved else np.s_[:count, count : 2 * count]
    a, b = x[..., halves[0]], x[..., halves[1]]
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return x
