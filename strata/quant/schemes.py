"""What the planes of each weight type mean. Both decoders, numpy and Triton, are written against this table.

A group of 32 weights decodes to int8 codes, integer steps (ggml's sub-block scales) and f32 scales:

    weight = code * step * scale  +  offset_step * offset_scale

A type with `halves` has a step for each 16 weights. Float types are re-coded as int16 (`WIDE`) when they are read.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from strata.quant.types import WeightType


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    """How a type's codes and steps are stored, and how large they get.

    codes   "bits": `low` bits and then `high` more, less `zero`; "levels": four bits that pick one of IQ4_LEVELS;
            "quads", "octets": indices into a codebook of runs of 4 or 8; "wide": a high and a low signed byte
    signs   of a codebook type. "stored": a word of 32; "parity": 28, each octet's eighth making its count even;
            "shift": one for each octet, which moves it down by two
    index   where a codebook index has its bits beyond 8. "bytes": the first byte planes; "signs": the sign word's top
    steps   "bytes": a signed byte each; "nibbles": two to a byte; "signs": the sign word's top nibble
    odd     a stored step s stands for 2s + 1
    fine    int8 activations would cause most of the error, so products also add the activations' rounding residuals
    factor  a power of two that multiplies the stored scale
    reach   the largest |code * step|
    offset_reach  the largest offset step; 0 for a type without offsets
    """

    codes: str
    reach: int
    low: int = 0
    high: int = 0
    zero: int = 0
    signs: str = ""
    index: str = ""
    steps: str = ""
    odd: bool = False
    halves: bool = False
    fine: bool = False
    factor: float = 1.0
    offset_reach: int = 0


def _bits(
    low: int, high: int, zero: int, reach: int, steps: str = "", *, halves: bool = False, offsets: int = 0
) -> Scheme:
    return Scheme(
        codes="bits", low=low, high=high, zero=zero, reach=reach, steps=steps, halves=halves, offset_reach=offsets
    )


def _codebook(codes: str, signs: str, index: str, steps: str, factor: float, reach: int) -> Scheme:
    halves = codes == "octets" and steps == "nibbles"
    return Scheme(
        codes=codes, signs=signs, index=index, steps=steps, odd=True, halves=halves, factor=factor, reach=reach
    )


WIDE = Scheme(codes="wide", reach=0)

SCHEMES: Mapping[WeightType, Scheme] = {
    WeightType.F32: WIDE,
    WeightType.F16: WIDE,
    WeightType.BF16: WIDE,
    WeightType.Q8_0: Scheme(codes="bits", low=8, fine=True, reach=128),
    WeightType.Q4_0: _bits(4, 0, 8, 8),
    WeightType.Q4_1: _bits(4, 0, 0, 15, offsets=1),
    WeightType.Q5_0: _bits(4, 1, 16, 16),
    WeightType.Q5_1: _bits(4, 1, 0, 31, offsets=1),
    WeightType.Q2_0: _bits(2, 0, 1, 2),
    WeightType.Q2_K: _bits(2, 0, 0, 3 * 15, "nibbles", halves=True, offsets=15),
    WeightType.Q3_K: _bits(2, 1, 4, 4 * 32, "bytes", halves=True),
    WeightType.Q4_K: _bits(4, 0, 0, 15 * 63, "bytes", offsets=63),
    WeightType.Q5_K: _bits(4, 1, 0, 31 * 63, "bytes", offsets=63),
    WeightType.Q6_K: _bits(4, 2, 32, 32 * 128, "bytes", halves=True),
    WeightType.IQ4_NL: Scheme(codes="levels", low=4, reach=127),
    WeightType.IQ4_XS: Scheme(codes="levels", low=4, steps="bytes", reach=127 * 32),
    WeightType.IQ3_S: _codebook("quads", "stored", "bytes", "nibbles", 1.0, 15 * 31),
    WeightType.IQ3_XXS: _codebook("quads", "parity", "", "signs", 0.25, 62 * 31),
    WeightType.IQ2_S: _codebook("octets", "stored", "bytes", "nibbles", 0.125, 43 * 31),
    WeightType.IQ2_XS: _codebook("octets", "parity", "signs", "nibbles", 0.125, 43 * 31),
    WeightType.IQ2_XXS: _codebook("octets", "parity", "", "signs", 0.125, 43 * 31),
    WeightType.IQ1_M: _codebook("octets", "shift", "bytes", "nibbles", 0.125, 9 * 15),
}
