"""From a text's hidden rows to its vector or its score. The host does this, whichever device computed the rows.

The product of two f32 values is exact in f64, and `math.fsum` rounds a sum only once, so dot products have no order.
"""

import math

import numpy as np

from strata.cpu.arithmetic import Array, f32, sigmoid


class RowMean:
    """The mean of rows that arrive in chunks. Order: from +0, add the rows one by one, in f64."""

    def __init__(self) -> None:
        self.count = 0
        self._total: Array = np.zeros(1)

    def add(self, rows: Array) -> None:
        for row in rows:
            self._total = self._total + row
        self.count += len(rows)

    def result(self) -> Array:
        return (self._total / self.count).astype(f32)


def dot(x: Array, y: Array) -> float:
    """Of two f32 vectors: the exact sum, rounded once to f64."""
    return math.fsum((x.astype(np.float64) * y).tolist())


def unit_length(x: Array) -> Array:
    """An f32 vector divided by its Euclidean length, in f64. Zeros stay zeros."""
    length = math.sqrt(dot(x, x))
    return (x.astype(np.float64) / (length or 1)).astype(f32)


def relevance(row: Array, classifier: Array) -> float:
    """The probability of "yes". `classifier` has the weights of "yes", and then those of "no" if there are any."""
    yes, *no = (dot(row, weights) for weights in classifier)
    with np.errstate(over="ignore"):  # the exponential of a large negative margin, which gives 0
        return float(sigmoid(np.array([yes - sum(no)], f32))[0])
