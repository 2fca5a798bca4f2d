"""Causal depthwise convolutions over a sequence's tokens.

A sequence's last inputs are kept in a ring, by position. Rejected drafts there are overwritten before they are read.
"""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array, f32
from strata.ops import Convolution, Span


def read_ring(rings: Array, span: Span, count: int) -> Array:
    """The rows just before a span, oldest first. Those before a sequence's start are 0."""
    positions = np.arange(span.start - count, span.start)
    return np.where(positions[:, None] >= 0, rings[span.slot, positions % rings.shape[1]], f32(0))


def write_ring(rings: Array, span: Span, x: Array) -> None:
    """x is a span's last rows. Keep as many as its ring holds."""
    x = x[-rings.shape[1] :]
    rings[span.slot, np.arange(span.stop - len(x), span.stop) % rings.shape[1]] = x


def by_span(x: Array, spans: Sequence[Span]) -> list[tuple[Span, Array]]:
    ends = np.cumsum([len(span.tokens) for span in spans])
    return [(span, x[end - len(span.tokens) : end]) for span, end in zip(spans, ends, strict=True)]


def convolve(x: Array, convolution: Convolution, rings: Array, spans: Sequence[Span]) -> Array:
    """Order: from +0, add each token's rounded product, the oldest first."""
    out = np.zeros(x.shape, f32)
    for (span, rows), (_, total) in zip(by_span(x, spans), by_span(out, spans), strict=True):
        seen = np.concatenate([read_ring(rings, span, convolution.reach), rows])
        for index, weight in enumerate(convolution.weight):
            total += seen[index * convolution.stride :][: len(rows)] * weight
        write_ring(rings, span, rows)
    return out


def previous(x: Array | None, rings: Array, spans: Sequence[Span]) -> Array:
    """Each row's predecessor in its sequence. Without x, every span is one row, and nothing is kept."""
    if x is None:
        return np.concatenate([read_ring(rings, span, 1) for span in spans])
    earlier = []
    for span, rows in by_span(x, spans):
        earlier += [read_ring(rings, span, 1), rows[:-1]]
        write_ring(rings, span, rows)
    return np.concatenate(earlier)
