"""What a model keeps between steps: how a part declares it, and how it is saved.

A part names its arrays in its `state` method. The plan's sizes and both back ends' allocations follow from that. So do
the bytes of a saved page or sequence state: its entry of each array, in the order of the layers and then of the
declaration. They are the same on every device, and a pipeline's are those of its stages, end to end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from strata.errors import ram_errors
from strata.ops.capacity import Capacity

Scope = Literal["page", "sequence"]


@dataclass(frozen=True, slots=True)
class StateArray:
    """An array with one entry of this shape for each page of the KV pool, or for each running sequence."""

    scope: Scope
    shape: tuple[int, ...]
    dtype: str = "float32"
    ring: bool = False  # the token at position p is at p % shape[0]. Only a ring's shape depends on the drafts
    offloadable: bool = False  # a GPU may keep the pool's last pages in pinned RAM

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def entries(self, capacity: Capacity) -> int:
        return capacity.pages if self.scope == "page" else capacity.sequences


def ring(tokens: int, width: int) -> StateArray:
    """An f32 row for each of a sequence's last tokens."""
    return StateArray("sequence", (tokens, width), ring=True)


class ArrayStore:
    """Saves and loads entries of the state arrays of one scope.

    Each array is given as a list: uint8 [entries, bytes], and then likewise its last entries, if they are offloaded.
    """

    def __init__(self, arrays: Sequence[Sequence[Any]]) -> None:
        self._arrays = arrays
        self._sizes: list[int] = [pieces[0].shape[1] for pieces in arrays]
        self.entry_bytes = sum(self._sizes)

    @ram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        return np.concatenate([np.empty(0, np.uint8), *self._entries(index)])

    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        for entry, size in zip(self._entries(index), self._sizes, strict=True):
            entry[:], data = data[:size], data[size:]

    def _entries(self, index: int) -> list[Any]:
        return [near[index] if index < len(near) else far[0][index - len(near)] for near, *far in self._arrays]
