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
from strata.formats.planes import Planes, read_planes
from strata.formats.schemes import SCHEMES, Scheme
from strata.formats.types import StoredTensor, WeightType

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

    def matrix_bytes(self, rows: int) -> int:
        return -(-rows // TILE_ROWS) * self.size


@cache
def tile_layout(kind: WeightType, inputs: int) -> TileLayout:
    """The layout of rows of this type and length, found by taking one blank row apart."""
    blank = read_planes(StoredTensor.blank(kind, inputs))
    groups = numerics.whole_groups(inputs)
    arrays = _in_order(blank)
    *starts, size = accumulate((array.nbytes * TILE_ROWS for array in arrays), initial=0)
    planes = iter(Plane(start, groups // array.size) for start, array in zip(starts, arrays, strict=True))
    words, scales, small = (tuple(next(planes) for _ in role) for role in (blank.words, blank.scales, blank.bytes))
    return TileLayout(SCHEMES[kind], groups, words, scales, small, next(planes), size)


def tiled_bytes(parts: Iterable[StoredTensor]) -> int:
    """The size of some matrices, or of one expert's slice of each, as tiles."""
    return sum(tile_layout(part.type, part.shape[-1]).matrix_bytes(part.shape[-2]) for part in parts)


def write_tiles(tensor: StoredTensor, out: NDArray[np.uint8]) -> None:
    """Fill uint8 [..., layout.matrix_bytes(rows)] from [..., rows, inputs] matrices. Rows past the last are zeros."""
    data, inputs = tensor.data, tensor.shape[-1]
    if spare := -data.shape[-2] % TILE_ROWS:
        data = np.pad(data, [(0, 0)] * (data.ndim - 2) + [(0, spare), (0, 0)])
    data = data.reshape(-1, data.shape[-1])
    tiles = out.reshape(*out.shape[:-1], -1, tile_layout(tensor.type, inputs).size)
    start = 0
    for array in _in_order(read_planes(StoredTensor(tensor.name, tensor.type, (len(data), inputs), data))):
        source = array.reshape(*tiles.shape[:-1], TILE_ROWS, -1).swapaxes(-1, -2)
        stop = start + array[:TILE_ROWS].nbytes
        tiles[..., start:stop].view(array.dtype).reshape(source.shape)[...] = source
        start = stop


def _in_order(planes: Planes) -> list[NDArray[np.generic]]:
    return [*planes.words, *planes.scales, *planes.bytes, planes.exponents]
