"""The residual stream, and the RMSNorm that reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from strata.layers.reader import Reader
from strata.ops import Batch, Ops, Quantized, Sandwich, T


@dataclass(slots=True)
class Residual(Generic[T]):
    """The stream `rows + scale * update`, or as a `Sandwich` update says. The next norm does that sum in its kernel."""

    update: T | Sandwich[T]
    scale: float = 1.0
    rows: Any = None  # a T, from the first norm on

    def add(self, update: T | Sandwich[T], scale: float = 1.0) -> None:
        self.update, self.scale = update, scale


class RMSNorm:
    def __init__(
        self, reader: Reader, name: str, width: int | None = None, *, divisor: float = 1.0, suffix: str = ".weight"
    ) -> None:
        self.weight = reader.vector(reader.floats(name, width or reader.width, suffix=suffix) / np.float32(divisor))
        self.epsilon = reader.epsilon

    def __call__(self, ops: Ops[T, Batch], x: T, parts: int = 1) -> T:
        """Of each row, or of each of its equal `parts`."""
        return ops.rms_norm(x, self.weight, self.epsilon, parts)

    def read(self, ops: Ops[T, Batch], x: Residual[T]) -> Quantized[T]:
        """Add the stream's update to its rows, and return their norm as the input of a matrix product."""
        if isinstance(x.update, Sandwich):
            return read_sandwich(ops, x, [self])[0]
        x.rows, normed = ops.add_norm(x.rows, x.update, x.scale, self.weight, self.epsilon)
        del x.update  # frees its memory
        return normed


def read_sandwich(ops: Ops[T, Batch], x: Residual[T], norms: Sequence[RMSNorm]) -> tuple[Quantized[T], ...]:
    """As `RMSNorm.read` after a `Sandwich` update, for several norms at once."""
    assert isinstance(x.update, Sandwich)
    x.rows, normed = ops.sandwich_norm(x.rows, x.update, [norm.weight for norm in norms], norms[0].epsilon)
    del x.update
    return normed
