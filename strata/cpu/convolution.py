"""Causal convolutions over a sequence's tokens, each channel by itself."""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array, f32
from strata.ops import Convolution, Span


def new_tails(convolution: Convolution, sequences: int) -> Array:
    """Each sequence's last inputs, oldest first."""
    return np.zeros((sequences, convolution.reach, convolution.channels), f32)


def convolve(x: Array, convolution: Convolution, tails: Array, spans: Sequence[Span]) -> Array:
    """Order: from +0, add each tap's rounded product, the oldest first. Inputs before a sequence's start are 0."""
    out, first = np.zeros(x.shape, f32), 0
    for span in spans:
        count, tail = len(span.tokens), tails[span.slot]
        seen = np.concatenate([tail if span.start else np.zeros_like(tail), x[first : first + count]])
        for tap, weights in enumerate(convolution.taps):
            out[first : first + count] += seen[tap * convolution.stride :][:count] * weights
        tail[...] = seen[count:]
        first += count
    return out
