"""Copies of the numpy back end's pages and sequence states."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.cpu.arithmetic import Array
from strata.errors import ram_errors


class CpuStore:
    """An entry is one index on the first axis of each array."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self.entry_bytes = sum(array[0].nbytes for array in arrays)

    @ram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        return np.concatenate([np.empty(0, np.uint8), *(own[index].ravel().view(np.uint8) for own in self._arrays)])

    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        for array in self._arrays:
            entry = array[index]
            entry[...], data = data[: entry.nbytes].view(entry.dtype).reshape(entry.shape), data[entry.nbytes :]
