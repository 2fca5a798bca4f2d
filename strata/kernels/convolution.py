"""Causal convolutions over a sequence's tokens, as pieces of other kernels.

A sequence's last REACH inputs are kept in a ring, by position. Rows read it side by side, so a later kernel must be the
one that writes it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.places import load_span
from strata.ops import Convolution


def new_tails(convolution: Convolution, sequences: int, device: torch.device) -> Tensor:
    return torch.empty((sequences, convolution.reach, convolution.channels), dtype=torch.float32, device=device)


@triton.jit
def convolve(
    x: tl.tensor,
    taps: tl.tensor,
    tails: tl.tensor,
    places: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Some channels of one row of x, whose rows are PITCH apart. Order: from +0, each tap's product, oldest first."""
    first, _, start, slot = load_span(places, tl.load(places.owners + row))
    total, inside = tl.zeros(channel.shape, tl.float32), channel < CHANNELS
    for tap in tl.static_range(REACH // STRIDE + 1):
        source = row + (tap * STRIDE - REACH)
        position = start + source - first
        kept = tails + (slot * REACH + tl.maximum(position, 0) % REACH) * CHANNELS
        at = tl.where(source >= first, x + source.to(tl.int64) * PITCH, kept)
        total += tl.load(at + channel, inside & (position >= 0), 0.0) * tl.load(
            taps + tap * CHANNELS + channel, inside, 0.0
        )
    return total


@triton.jit
def keep_tail(
    x: tl.tensor,
    tails: tl.tensor,
    places: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
) -> None:
    """Put some channels of a row in the ring, if it is among its span's last."""
    first, length, start, slot = load_span(places, tl.load(places.owners + row))
    kept = (channel < CHANNELS) & (row >= first + length - REACH)
    ring = tails + (slot * REACH + (start + row - first) % REACH) * CHANNELS
    tl.store(ring + channel, tl.load(x + row.to(tl.int64) * PITCH + channel, kept), kept)
