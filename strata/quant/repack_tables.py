"""Tables that tell the repacking kernel where each bit of a quantized row goes in its tile.

Splitting blocks into planes only moves, repeats and inverts bits, once a type's expansion has been applied, if it has
one. So the tables are found by running `split_expanded` on a few probe rows, and `blocks` stays the only module that
knows a block's layout.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata.quant.blocks import EXPANSIONS, split_expanded
from strata.quant.planes import scale_values, term_exponents
from strata.quant.tiles import TILE_ROWS, tile_layout
from strata.quant.types import WeightType

NO_EXPONENT, DAMAGED = -128, 127
MAGNITUDES = 1 << 15  # of an f16. An e8m0 has 256


@dataclass(frozen=True, slots=True, eq=False)
class RepackTables:
    """For each byte of a row's planes:

    sources    int32 [8, bytes]  for each bit, the bit of the stored row, once expanded, that it repeats; -1 for none
    flips      int32 [bytes]     the bits that are then inverted
    places     int32 [2, bytes]  where in the tile the first row's byte lies, and how far the next row's is from it

    exponents  int8 [scale planes, magnitudes]  the exponent for a plane's largest scale. A row takes the greatest of
               these, or `blank` if each magnitude is stored as 0 (NO_EXPONENT). An infinity or a NaN gives DAMAGED.
    """

    sources: NDArray[np.int32]
    flips: NDArray[np.int32]
    places: NDArray[np.int32]
    exponents: NDArray[np.int8]
    blank: int


def find_repack_tables(kind: WeightType, inputs: int) -> RepackTables:
    layout = tile_layout(kind, inputs)
    growth = EXPANSIONS[kind].shape[1] if kind in EXPANSIONS else 1
    bits = 8 * growth * kind.row_bytes(inputs)
    # Probe k sets each bit whose index, counted from 1, has bit k set. The last probe is all zeros.
    digits = np.arange(bits.bit_length() + 1)[:, None]
    probes = np.packbits(np.arange(1, bits + 1) >> digits & 1, axis=1, bitorder="little")
    words, byte_planes, scales = split_expanded(kind, probes.reshape(-1, growth * kind.block_bytes))
    planes = [np.ascontiguousarray(plane.reshape(len(probes), -1)) for plane in (*words, *scales, *byte_planes)]
    seen = np.hstack([plane.view(np.uint8) for plane in planes])
    numbers = (np.unpackbits(seen ^ seen[-1], axis=1, bitorder="little").astype(np.int32) << digits).sum(axis=0)

    places = []
    for plane, where in zip(planes, (*layout.words, *layout.scales, *layout.bytes), strict=True):
        item, byte = np.divmod(np.arange(plane[0].nbytes), plane.itemsize)
        places.append([where.start + item * TILE_ROWS * plane.itemsize + byte, np.full_like(byte, plane.itemsize)])

    if layout.scheme.scale == "e8m0":
        magnitudes = scale_values(layout.scheme, np.arange(256, dtype=np.uint8))
    else:
        magnitudes = scale_values(layout.scheme, np.arange(MAGNITUDES, dtype=np.uint16).view(np.float16))
    finite = np.isfinite(magnitudes)
    alone = np.eye(len(layout.scales))[..., None] * np.where(finite, magnitudes, 0).astype(np.float64)
    exponents = np.array([term_exponents(layout.scheme, peaks, layout.groups) for peaks in alone])
    blank = int(exponents[0, 0])
    exponents[:, 0], exponents[:, ~finite] = NO_EXPONENT, DAMAGED
    return RepackTables(
        np.ascontiguousarray(numbers.reshape(-1, 8).T - 1, np.int32),
        seen[-1].astype(np.int32),
        np.hstack(places).astype(np.int32),
        exponents,
        blank,
    )
