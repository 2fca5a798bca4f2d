"""The residual stream, and the RMSNorm that reads it."""

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from strata.layers.reader import Reader
from strata.ops import Batch, Ops, Quantized, T


@dataclass(slots=True)
class Residual(Generic[T]):
    """The stream `rows + scale * update`. The next norm does that sum in its own kernel."""

    update: T
    scale: float = 1.0
    rows: Any = None  # a T, from the first norm on

    def add(self, update: T, scale: float = 1.0) -> None:
        self.update, self.scale = update, scale


class RMSNorm:
    def __init__(self, reader: Reader, name: str, width: int | None = None, *, divisor: float = 1.0) -> None:
        self.weight = reader.vector(reader.floats(name, width or reader.width) / np.float32(divisor))
        self.epsilon = reader.epsilon

    def __call__(self, ops: Ops[T, Batch], x: T, parts: int = 1) -> T:
        """Of each row, or of each of its equal `parts`."""
        return ops.rms_norm(x, self.weight, self.epsilon, parts)

    def read(self, ops: Ops[T, Batch], x: Residual[T]) -> Quantized[T]:
        """Add the stream's update to its rows, and return their norm as the input of a matrix product."""
        x.rows, normed = ops.add_norm(x.rows, x.update, x.scale, self.weight, self.epsilon)
        del x.update  # frees its memory
        return normed
