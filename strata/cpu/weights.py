"""Weights for numpy: slabs of rows, decoded from the mapped file and kept while a budget lasts."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from strata import numerics
from strata.cpu.activations import Form
from strata.cpu.decode import decode
from strata.cpu.processes import Processes
from strata.cpu.products import Groups
from strata.cpu.shared_file import Handle
from strata.mapping import release
from strata.ops import Matrix
from strata.quant.schemes import SCHEMES, WIDE
from strata.quant.types import StoredTensor, WeightType

LEAST_WEIGHTS, _MOST_WEIGHTS = 1 << 16, 1 << 20  # of a slab. Each costs some twenty calls of numpy
_LEAST_ROWS = 32


@dataclass(frozen=True, slots=True, eq=False)
class Slab:
    """Some rows of a matrix, or of one expert's: one task of a product, and what is decoded and kept as one."""

    tensor: StoredTensor
    expert: int | None
    first: int
    rows: int
    column: int  # of the product, where its outputs start
    form: Form  # of the activations that it reads
    weights: int

    def stored(self) -> StoredTensor:
        whole = self.tensor if self.expert is None else self.tensor[self.expert]
        return whole.rows(slice(self.first, self.first + self.rows))

    @property
    def decoded_bytes(self) -> int:
        return self.rows * _decoded_row_bytes(self.tensor.type, self.tensor.shape[-1])


def slabs(matrix: Matrix, expert: int | None = None, *, pieces: int = 1) -> list[Slab]:
    """At least so many `pieces`, if the matrix is large enough."""
    weights = min(max(matrix.outputs * matrix.inputs // pieces, LEAST_WEIGHTS), _MOST_WEIGHTS)
    height = max(numerics.power_of_two(weights // matrix.inputs + 1) // 2, _LEAST_ROWS)
    found, column = [], 0
    for part in matrix.parts:
        rows, scheme = part.shape[-2], SCHEMES[part.type]
        form: Form = "wide" if scheme is WIDE else "fine" if scheme.fine else "narrow"
        for first in range(0, rows, height):
            count = min(height, rows - first)
            found.append(Slab(part, expert, first, count, column + first, form, count * matrix.inputs))
        column += rows
    return found


def decoded_bytes(parts: Iterable[StoredTensor]) -> int:
    """The size of some matrices, or of one expert's slice of each, once decoded."""
    return sum(part.shape[-2] * _decoded_row_bytes(part.type, part.shape[-1]) for part in parts)


@cache
def _decoded_row_bytes(kind: WeightType, inputs: int) -> int:
    return decode(StoredTensor.blank(kind, inputs)).nbytes


class DecodedSlabs:
    """Decoded slabs within a budget of bytes. With `evict`, the least recently used make room for new ones.

    Without it, they may be kept where some `processes` can read them, and then have `handles`.
    """

    def __init__(self, budget: int, *, evict: bool, processes: Processes | None = None, pieces: int = 1) -> None:
        assert not (evict and processes)
        self.processes = processes
        self.handles: dict[Slab, Handle] = {}
        self.slabs = cache(partial(slabs, pieces=pieces))
        self._free = self._budget = budget
        self._evict = evict
        self._kept: OrderedDict[Slab, Groups] = OrderedDict()
        self._lock = threading.Lock()

    def fitting(self, wanted: list[Slab]) -> list[Slab]:
        """As many of the first slabs as the budget holds."""
        ends = np.cumsum([slab.decoded_bytes for slab in wanted])
        return wanted[: np.searchsorted(ends, self._budget, side="right")]

    def __contains__(self, slab: Slab) -> bool:
        return slab in self._kept

    def get(self, slab: Slab) -> Groups:
        with self._lock:
            if (groups := self._kept.get(slab)) is not None:
                self._kept.move_to_end(slab)
                return groups
        stored = slab.stored()
        groups = decode(stored)
        release(stored.data)
        with self._lock:
            while self._evict and self._free < groups.nbytes <= self._budget:
                self._free += self._kept.popitem(last=False)[1].nbytes
            if groups.nbytes > self._free or slab in self._kept:
                return groups
            self._kept[slab] = groups
            self._free -= groups.nbytes
        if self.processes:
            self._kept[slab], self.handles[slab] = self.processes.file.keep(groups)
        return groups
