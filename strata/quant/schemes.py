"""What the planes of each weight type mean. Both decoders, numpy and Triton, are written against this table.

A group of 32 weights decodes to int8 codes, integer steps (ggml's sub-block scales) and f32 scales:

    weight = code * step * scale  +  offset_step * offset_scale

A type with `halves` has a step for each 16 weights. Float types are re-coded as int16 (`WIDE`) when they are read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from strata.quant.codebooks import IQ4_LEVELS, MXFP4_LEVELS
from strata.quant.types import WeightType


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    """How a type's codes and steps are stored, and how large they get.

    codes   "bits": `low` bits and then `high` more, less `zero`; "levels": four bits that pick one of `levels`;
            "quads", "octets": indices into a codebook of `entries` runs of 4 or 8; "wide": a high and a low signed byte
    zero    of "levels" is not stored. The kernels add it to make them unsigned
    signs   of a codebook type. "stored": a word of 32; "parity": 28, each octet's eighth making its count even;
            "shift": a bit that moves an octet's codes down by two, stored beside the index
    index   where a codebook index has its bits beyond 8. "bytes": the first byte plane; "signs": the sign word's top.
            With shifts, the first two byte planes make 16 bits. "nibbles": three bits and a shift for each octet;
            "triples": three bits for each octet, three for the step, and one shift for the whole group
    steps   "bytes": a signed byte each; "nibbles": two to a byte; "signs": the sign word's top nibble;
            "triples": with the index
    odd     a stored step s stands for 2s + 1
    fine    int8 activations would cause most of the error, so products also add the activations' rounding residuals
    scale   how a scale is stored. "f16"; "e8m0": a byte e for 2**(e - 127), except that 255 is NaN
    factor  a power of two that multiplies the stored scale
    reach   the largest |code * step|
    offset_reach  the largest offset step; 0 for a type without offsets
    """

    codes: str
    reach: int
    low: int = 0
    high: int = 0
    zero: int = 0
    levels: tuple[int, ...] = ()
    entries: int = 0
    signs: str = ""
    index: str = ""
    steps: str = ""
    odd: bool = False
    halves: bool = False
    fine: bool = False
    scale: str = "f16"
    factor: float = 1.0
    offset_reach: int = 0

    @property
    def scale_bytes(self) -> int:
        return 1 if self.scale == "e8m0" else 2


_bits = partial(Scheme, codes="bits")
_levels = partial(Scheme, codes="levels", low=4, zero=128)
_quads = partial(Scheme, codes="quads", odd=True)
_octets = partial(Scheme, codes="octets", odd=True, factor=0.125)

WIDE = Scheme(codes="wide", reach=0)

SCHEMES: Mapping[WeightType, Scheme] = {
    WeightType.F32: WIDE,
    WeightType.F16: WIDE,
    WeightType.BF16: WIDE,
    WeightType.Q8_0: _bits(low=8, fine=True, reach=128),
    WeightType.Q4_0: _bits(low=4, zero=8, reach=8),
    WeightType.Q4_1: _bits(low=4, reach=15, offset_reach=1),
    WeightType.Q5_0: _bits(low=4, high=1, zero=16, reach=16),
    WeightType.Q5_1: _bits(low=4, high=1, reach=31, offset_reach=1),
    WeightType.Q2_0: _bits(low=2, zero=1, reach=2),
    WeightType.Q2_K: _bits(low=2, steps="nibbles", halves=True, reach=3 * 15, offset_reach=15),
    WeightType.Q3_K: _bits(low=2, high=1, zero=4, steps="bytes", halves=True, reach=4 * 32),
    WeightType.Q4_K: _bits(low=4, steps="bytes", reach=15 * 63, offset_reach=63),
    WeightType.Q5_K: _bits(low=4, high=1, steps="bytes", reach=31 * 63, offset_reach=63),
    WeightType.Q6_K: _bits(low=4, high=2, zero=32, steps="bytes", halves=True, reach=32 * 128),
    WeightType.IQ4_NL: _levels(levels=IQ4_LEVELS, reach=127),
    WeightType.IQ4_XS: _levels(levels=IQ4_LEVELS, steps="bytes", reach=127 * 32),
    WeightType.IQ3_S: _quads(entries=512, signs="stored", index="bytes", steps="nibbles", reach=15 * 31),
    WeightType.IQ3_XXS: _quads(entries=256, signs="parity", steps="signs", factor=0.25, reach=62 * 31),
    WeightType.IQ2_S: _octets(entries=1024, signs="stored", index="bytes", steps="nibbles", halves=True, reach=43 * 31),
    WeightType.IQ2_XS: _octets(entries=512, signs="parity", index="signs", steps="nibbles", halves=True, reach=43 * 31),
    WeightType.IQ2_XXS: _octets(entries=256, signs="parity", steps="signs", reach=43 * 31),
    WeightType.IQ1_M: _octets(entries=2048, signs="shift", index="nibbles", steps="nibbles", halves=True, reach=9 * 15),
    WeightType.MXFP4: _levels(levels=MXFP4_LEVELS, scale="e8m0", factor=0.5, reach=12),
    WeightType.IQ1_S: _octets(entries=2048, signs="shift", index="triples", steps="triples", reach=9 * 15),
    WeightType.TQ1_0: _bits(low=2, zero=1, reach=2),  # its planes are TQ2_0's
    WeightType.TQ2_0: _bits(low=2, zero=1, reach=2),
}
