"""Pools one sequence's hidden rows, as its prompt is prefilled chunk by chunk."""

import numpy as np
from numpy.typing import NDArray

from strata.cpu.pooling import RowMean
from strata.engine.requests import Pooling


class Pooler:
    """Every pooling is a mean: of all the prompt's rows, or of only its first or last. No row is kept."""

    def __init__(self, pooling: Pooling, length: int) -> None:
        self._positions = {"first": range(1), "last": range(length - 1, length), "mean": range(length)}[pooling]
        self._mean = RowMean()

    @property
    def missing(self) -> range:
        """The positions whose rows it still needs. A preempted sequence may compute the others again."""
        return self._positions[self._mean.count :]

    def wants(self, stop: int) -> bool:
        """Whether it needs a row of the chunk that ends at `stop`."""
        return bool(self.missing) and self.missing.start < stop

    def add(self, start: int, hidden: NDArray[np.float32]) -> bool:
        """Take what it needs of the rows from position `start` on. False if one of those is not finite."""
        rows = hidden[self.missing.start - start : self.missing.stop - start]
        if not np.isfinite(rows).all():
            return False
        self._mean.add(rows)
        return True

    def result(self) -> NDArray[np.float32]:
        assert not self.missing
        return self._mean.result()
