"""Causal convolutions over a sequence's tokens, each channel by itself.

A sequence's last inputs are kept in a ring, by position. It has room for a span's drafts beyond the convolution's
reach, so those that are rejected overwrite nothing that is needed, and are themselves overwritten before they are read.
"""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array, f32
from strata.ops import Capacity, Convolution, Span


def new_tails(ring: int, channels: int, capacity: Capacity) -> Array:
    return np.zeros((capacity.sequences, ring, channels), f32)


def recall(tails: Array, span: Span, reach: int) -> Array:
    """The inputs just before a span, oldest first. Those before a sequence's start are 0."""
    positions = np.arange(span.start - reach, span.start)
    return np.where(positions[:, None] >= 0, tails[span.slot, positions % tails.shape[1]], f32(0))


def keep(tails: Array, span: Span, x: Array) -> None:
    """Put the last of a span's inputs in its ring."""
    x = x[-tails.shape[1] :]
    tails[span.slot, np.arange(span.stop - len(x), span.stop) % tails.shape[1]] = x


def by_span(x: Array, spans: Sequence[Span]) -> list[tuple[Span, Array]]:
    ends = np.cumsum([len(span.tokens) for span in spans])
    return [(span, x[end - len(span.tokens) : end]) for span, end in zip(spans, ends, strict=True)]


def convolve(x: Array, convolution: Convolution, tails: Array, spans: Sequence[Span]) -> Array:
    """Order: from +0, add each tap's rounded product, the oldest first."""
    out = np.zeros(x.shape, f32)
    for (span, own), (_, total) in zip(by_span(x, spans), by_span(out, spans), strict=True):
        seen = np.concatenate([recall(tails, span, convolution.reach), own])
        for tap, weights in enumerate(convolution.weight):
            total += seen[tap * convolution.stride :][: len(own)] * weights
        keep(tails, span, own)
    return out


def previous(x: Array | None, tails: Array, spans: Sequence[Span]) -> Array:
    """Each row's predecessor in its sequence. Without x, every span is one row, and nothing is kept."""
    if x is None:
        return np.concatenate([recall(tails, span, 1) for span in spans])
    rows = []
    for span, own in by_span(x, spans):
        rows += [recall(tails, span, 1), own[:-1]]
        keep(tails, span, own)
    return np.concatenate(rows)
