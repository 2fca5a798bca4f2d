"""The rates of rotary position embeddings, in decimal arithmetic, which is the same on every platform."""

from decimal import Context, Decimal, localcontext

import numpy as np
from numpy.typing import NDArray

from strata.models.reader import Reader

_TURN = Decimal("6.283185307179586476925286766559005768394")


def read_rates(reader: Reader, head_width: int) -> NDArray[np.int64]:
    """Each pair's rotation for one position, in 2**-64 turns: base**(-2i / rotated) over its divisors.

    A file with Llama 3's scaling has a divisor for each pair, and one with linear scaling has one for all.
    """
    rotated = reader.count("rope.dimension_count", head_width, least=2, most=head_width)
    if rotated % 2:
        reader.damaged(f"rotates {rotated} values of a head, where an even number is needed")
    factor = reader.positive("rope.scaling.factor", reader.positive("rope.scale_linear", 1.0))  # the older key
    stretch = factor if reader.word("rope.scaling.type", "linear") == "linear" else 1.0
    divisors = reader.floats("rope_freqs", rotated // 2) if reader.has("rope_freqs") else np.ones(rotated // 2)
    if divisors.min() <= 0:
        reader.damaged("has a divisor in rope_freqs.weight that is not positive")

    with localcontext(Context(prec=40)):
        base = Decimal(reader.positive("rope.freq_base", 10000.0))
        turns = [
            base ** (Decimal(-2 * pair) / rotated) / (Decimal(float(divisor)) * Decimal(stretch) * _TURN)
            for pair, divisor in enumerate(divisors)
        ]
        return np.array([round(turn * 2**64) % 2**64 for turn in turns], np.uint64).view(np.int64)
