"""The form in which matrices lie in VRAM: tiles of 16 rows, each a run of planes with the rows innermost.

A thread's four neighbouring rows are one aligned load from any plane, and a warp's loads are contiguous. A tile holds
all that its rows need, so a matrix, or an expert, moves as plain bytes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.quant.planes import read_planes
from strata.quant.schemes import SCHEMES, Scheme
from strata.quant.types import StoredTensor, WeightType

TILE_ROWS = 16


@dataclass(frozen=True, slots=True)
class Plane:
    """Item (group // span, row) lies at start + (group // span * TILE_ROWS + row) * its size, in bytes."""

    start: int
    span: int


@dataclass(frozen=True, slots=True)
class TileLayout:
    scheme: Scheme
    groups: int
    words: tuple[Plane, ...]
    scales: tuple[Plane, ...]
    bytes: tuple[Plane, ...]
    exponents: Plane
    size: int

    def __hash__(self) -> int:
        """Cheap, since every launch looks its kernel up by the layout."""
        return self.size

    def matrix_bytes(self, rows: int) -> int:
        return -(-rows // TILE_ROWS) * self.size


@cache
def tile_layout(kind: WeightType, inputs: int) -> TileLayout:
    """The layout of rows of this type and length, found by splitting one row of zeros into planes."""
    blank = read_planes(StoredTensor.blank(kind, inputs))
    groups = numerics.whole_groups(inputs)
    arrays: list[NDArray[np.generic]] = [*blank.words, *blank.scales, *blank.bytes, blank.exponents]
    *starts, size = accumulate((array.nbytes * TILE_ROWS for array in arrays), initial=0)
    planes = iter(Plane(start, groups // array.size) for start, array in zip(starts, arrays, strict=True))
    words, scales, bytes_ = (tuple(next(planes) for _ in role) for role in (blank.words, blank.scales, blank.bytes))
    return TileLayout(SCHEMES[kind], groups, words, scales, bytes_, next(planes), size)


def tiled_bytes(parts: Iterable[StoredTensor]) -> int:
    """The size of some matrices, or of one expert's slice of each, as tiles."""
    return sum(tile_layout(part.type, part.shape[-1]).matrix_bytes(part.shape[-2]) for part in parts)
