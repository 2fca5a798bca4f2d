"""Finding a cut in a list of distinct int64 keys, without sorting it."""

import triton
import triton.language as tl

from strata.kernels.constants import GREATEST_KEY, LEAST_KEY


@triton.jit
def scan_cut(listed: tl.tensor, masses: tl.tensor, length: tl.tensor, cut: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The mass (or, with None, the number) of the keys from `cut` up, the least of them, and the greatest below."""
    mass = tl.zeros((BLOCK,), tl.int64)
    above, below = mass + GREATEST_KEY, mass + LEAST_KEY
    for first in range(0, length, BLOCK):
        index = first + tl.arange(0, BLOCK)
        keys = tl.load(listed + index, index < length, LEAST_KEY)
        kept = (index < length) & (keys >= cut)
        mass += kept.to(tl.int64) if masses is None else tl.where(kept, tl.load(masses + index, index < length, 0), 0)
        above, below = tl.where(kept, tl.minimum(above, keys), above), tl.where(kept, below, tl.maximum(below, keys))
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def bisect(
    listed: tl.tensor,
    masses: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cut from `low` to `high` that keeps `target` mass. Each bound jumps to a key that is in the list."""
    while low < high:
        mass, above, below = scan_cut(listed, masses, length, (low >> 1) + (high >> 1) + 1, BLOCK)
        low, high = tl.where(mass >= target, above, low), tl.where(mass >= target, high, below)
    return low
