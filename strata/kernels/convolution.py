"""Causal convolutions over a sequence's tokens.

A sequence's last REACH inputs are kept in a ring, by position. Rows read it side by side, so a later kernel writes it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.launch import launch
from strata.kernels.places import Places, load_span
from strata.ops import Convolution

_COLUMNS = 1024


@dataclass(frozen=True, slots=True)
class Taps:
    """A convolution's weights, and its rings: f32 [sequences, reach, channels]."""

    convolution: Convolution
    weights: Tensor
    tails: Tensor

    @classmethod
    def allocate(cls, convolution: Convolution, sequences: int, device: torch.device) -> "Taps":
        weights = torch.tensor(convolution.taps, device=device)
        return cls(convolution, weights, weights.new_empty((sequences, convolution.reach, convolution.channels)))


def keep_tails(x: Tensor, taps: Taps, places: Places) -> None:
    """Put each span's last rows of x [rows, channels] in its ring, once they have been convolved."""
    _, reach, channels = taps.tails.shape
    grid = (len(places.spans), reach, triton.cdiv(channels, _COLUMNS))
    launch(_keep_tails, grid, x, taps.tails, places, PITCH=x.stride(0), CHANNELS=channels, REACH=reach, BN=_COLUMNS)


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
def _keep_tails(
    x: tl.tensor,
    tails: tl.tensor,
    places: tl.tuple,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    first, length, start, slot = load_span(places, tl.program_id(0))
    offset, channel = length - 1 - tl.program_id(1), tl.program_id(2) * BN + tl.arange(0, BN)
    kept = (channel < CHANNELS) & (offset >= 0)
    ring = tails + (slot * REACH + (start + offset) % REACH) * CHANNELS
    tl.store(ring + channel, tl.load(x + (first + offset).to(tl.int64) * PITCH + channel, kept), kept)
