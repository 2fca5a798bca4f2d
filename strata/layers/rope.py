"""Rotary position embeddings. Their rates use decimal arithmetic, which gives the same bits on every platform."""

import math
from decimal import Context, Decimal, localcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.layers.reader import Reader

MAX_HEAD_WIDTH = 256  # of DeltaNet and the indexer
TWO_PI = Decimal("6.283185307179586476925286766559005768394")

_PRECISE = Context(prec=40)


class Rope(NamedTuple):
    """How one layer's heads are rotated. `ops.Attention` defines the fields."""

    head_width: int
    rates: NDArray[np.int64]
    interleaved: bool = False
    magnitude: float = 1.0
    sections: tuple[int, int, int] | None = None


class Yarn(NamedTuple):
    """YaRN stretches a context `factor` times, by slowing the pairs that turn seldom within the original one.

    A pair with over `beta_fast` turns there keeps its rate, and one with under `beta_slow` has it divided by `factor`.
    The pairs between are on a ramp, whose limits are rounded outwards to whole pairs if `truncate`.
    """

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool

    @property
    def context(self) -> int:
        return min(round(self.original_context * self.factor), numerics.MAX_CONTEXT)

    @property
    def suffix(self) -> str:
        """For the fingerprint: the two settings that a user can change."""
        return f"-yarn-{np.format_float_positional(np.float32(self.factor), trim='-')}x{self.original_context}"

    @property
    def magnitude(self) -> float:
        with localcontext(_PRECISE):
            return float(np.float32(float(1 + Decimal(self.factor).ln() / 10)))

    def speeds(self, base: float, pairs: int) -> list[Decimal]:
        """What each pair's rate is multiplied by."""
        with localcontext(_PRECISE):
            low, high = (
                pairs * (self.original_context / (Decimal(turns) * TWO_PI)).ln() / Decimal(base).ln()
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
            low, high = max(low, Decimal(0)), min(high, Decimal(2 * pairs - 1))
            length = high - low or Decimal("0.001")
            ramp = [min(max((pair - low) / length, Decimal(0)), Decimal(1)) for pair in range(pairs)]
            return [1 - slowed + slowed / Decimal(self.factor) for slowed in ramp]


def read_rope(reader: Reader, *, interleaved: bool = False, truncate: bool = True) -> Rope:
    """A file with Llama 3's scaling has a divisor for each pair, and one with linear scaling has one for all.

    A divisor of 1e30 leaves a pair unturned. `truncate` is the family's choice for YaRN, if the file makes none.
    """
    width, pairs = _read_widths(reader)
    factor = reader.positive("rope.scaling.factor", reader.positive("rope.scale_linear", 1.0))  # the older key
    stretch = factor if reader.string("rope.scaling.type", "linear") == "linear" else 1.0
    divisors = reader.root.floats("rope_freqs", pairs) if reader.root.has("rope_freqs") else np.ones(pairs)
    if divisors.min() <= 0:
        reader.damaged("has a divisor in rope_freqs.weight that is not positive")
    base = reader.positive("rope.freq_base", 10000.0)
    yarn = read_yarn(reader, truncate=truncate)
    if yarn and reader.root.has("rope_freqs"):
        reader.refuse("scales its RoPE by rope_freqs.weight, which cannot be combined with YaRN")
    if yarn and base <= 1:
        reader.damaged(f"has a RoPE base of {base}, where YaRN needs more than 1")
    rates = rotation_rates(base, tuple(divisors.tolist()), stretch, yarn)
    return Rope(width, rates, interleaved, yarn.magnitude if yarn else 1.0)


def read_mrope(reader: Reader) -> Rope:
    """For a family whose image tokens have three positions. Unless the file says otherwise, none of them runs out."""
    rope = read_rope(reader)
    pairs = len(rope.rates)
    t, y, x, *_ = (min(max(size, 0), pairs) for size in [*reader.integers("rope.dimension_sections"), *[pairs] * 3])
    return rope._replace(sections=(t, y, x))


def read_window_rope(reader: Reader) -> Rope:
    """For a family whose layers with a sliding window have keys of their own, ending in "_swa", and no scaling."""
    width, pairs = _read_widths(reader, "_swa")
    return Rope(width, rotation_rates(reader.positive("rope.freq_base_swa", 10000.0), (1.0,) * pairs))


def read_yarn(reader: Reader, *, truncate: bool = True) -> Yarn | None:
    factor = reader.positive("rope.scaling.factor", 1.0)
    if reader.string("rope.scaling.type", "linear") != "yarn" or factor == 1:
        return None
    if factor < 1:
        reader.damaged(f"has a YaRN factor of {factor}, where at least 1 is needed")
    trained = reader.count("context_length", most=numerics.MAX_CONTEXT)
    original = reader.count("rope.scaling.original_context_length", 0, least=0, most=numerics.MAX_CONTEXT)
    return Yarn(
        factor=factor,
        original_context=original or trained,
        beta_fast=reader.positive("rope.scaling.yarn_beta_fast", 32.0),
        beta_slow=reader.positive("rope.scaling.yarn_beta_slow", 1.0),
        truncate=reader.flag("rope.scaling.yarn_truncate", truncate),
    )


def _read_widths(reader: Reader, suffix: str = "") -> tuple[int, int]:
    """A head's values, and how many pairs of them are rotated."""
    default = reader.width // reader.count("attention.head_count", per_layer=True)
    width = reader.count(f"attention.key_length{suffix}", default, most=numerics.MAX_ATTENTION_WIDTH, per_layer=True)
    rotated = reader.count(f"rope.dimension_count{suffix}", width, least=2, most=width, per_layer=True)
    if rotated % 2:
        reader.damaged(f"rotates {rotated} values of a head, where an even number is needed")
    return width, rotated // 2


@lru_cache  # decimal powers are slow, and most layers ask for the same ones
def rotation_rates(
    base: float, divisors: tuple[float, ...], stretch: float = 1.0, yarn: Yarn | None = None
) -> NDArray[np.int64]:
    """Pair i turns by base**(-i / pairs) / (divisors[i] * stretch) radians a position. The unit is 2**-64 turns."""
    with localcontext(_PRECISE):
        turns = [
            Decimal(base) ** (Decimal(-pair) / len(divisors)) / (Decimal(divisor) * Decimal(stretch) * TWO_PI)
            for pair, divisor in enumerate(divisors)
        ]
        if yarn:
            turns = [turn * speed for turn, speed in zip(turns, yarn.speeds(base, len(turns)), strict=True)]
        return np.array([round(turn * 2**64) % 2**64 for turn in turns], np.uint64).view(np.int64)
