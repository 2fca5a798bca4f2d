"""Rotary position embeddings. Their rates use decimal arithmetic, which gives the same bits on every platform."""

from decimal import Context, Decimal, localcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.layers.reader import Reader

MAX_HEAD_WIDTH = 256
TWO_PI = Decimal("6.283185307179586476925286766559005768394")


class Rope(NamedTuple):
    """How one layer's heads are rotated. `ops.Attention` defines the fields."""

    head_width: int
    rates: NDArray[np.int64]
    interleaved: bool = False


def read_rope(reader: Reader, *, interleaved: bool = False) -> Rope:
    """A file with Llama 3's scaling has a divisor for each pair, and one with linear scaling has one for all."""
    default_width = reader.width // reader.count("attention.head_count", per_layer=True)
    width = reader.count("attention.key_length", default_width, most=MAX_HEAD_WIDTH, per_layer=True)
    rotated = reader.count("rope.dimension_count", width, least=2, most=width, per_layer=True)
    if rotated % 2:
        reader.damaged(f"rotates {rotated} values of a head, where an even number is needed")
    factor = reader.positive("rope.scaling.factor", reader.positive("rope.scale_linear", 1.0))  # the older key
    stretch = factor if reader.string("rope.scaling.type", "linear") == "linear" else 1.0
    pairs = rotated // 2
    divisors = reader.root.floats("rope_freqs", pairs) if reader.root.has("rope_freqs") else np.ones(pairs)
    if divisors.min() <= 0:
        reader.damaged("has a divisor in rope_freqs.weight that is not positive")
    base = reader.positive("rope.freq_base", 10000.0)
    return Rope(width, rotation_rates(base, tuple(divisors.tolist()), stretch), interleaved)


@lru_cache  # decimal powers are slow, and most layers ask for the same ones
def rotation_rates(base: float, divisors: tuple[float, ...], stretch: float = 1.0) -> NDArray[np.int64]:
    """Pair i turns by base**(-i / pairs) / (divisors[i] * stretch) radians a position. The unit is 2**-64 turns."""
    with localcontext(Context(prec=40)):
        turns = [
            Decimal(base) ** (Decimal(-pair) / len(divisors)) / (Decimal(divisor) * Decimal(stretch) * TWO_PI)
            for pair, divisor in enumerate(divisors)
        ]
        return np.array([round(turn * 2**64) % 2**64 for turn in turns], np.uint64).view(np.int64)
