"""Causal convolutions over a sequence's tokens.

A sequence's last inputs are kept in a ring, as in cpu/convolution.py. Rows read it side by side, so a later kernel
writes it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import silu
from strata.kernels.batch import BatchMetadata, load_span
from strata.kernels.launch import launch
from strata.kernels.pdl import wait_for_inputs
from strata.ops import Capacity, Convolution

_COLUMNS = 1024


def new_tails(ring: int, channels: int, capacity: Capacity, device: torch.device) -> Tensor:
    """Each sequence's ring: f32 [sequences, ring, channels]."""
    return torch.empty((capacity.sequences, ring, channels), dtype=torch.float32, device=device)


@dataclass(frozen=True, slots=True)
class Taps:
    """A convolution's weights, and its rings."""

    convolution: Convolution
    weights: Tensor
    tails: Tensor

    @classmethod
    def allocate(cls, convolution: Convolution, capacity: Capacity, device: torch.device) -> "Taps":
        tails = new_tails(convolution.ring(capacity.drafts), convolution.channels, capacity, device)
        return cls(convolution, torch.tensor(convolution.weight, device=device), tails)


def keep_tails(x: Tensor, tails: Tensor, meta: BatchMetadata) -> None:
    """Put each span's last rows of x [rows, channels] in its ring, once they have been convolved."""
    _, ring, channels = tails.shape
    grid = (len(meta.spans), ring, triton.cdiv(channels, _COLUMNS))
    launch(_keep_tails, grid, x, tails, meta, PITCH=x.stride(0), CHANNELS=channels, RING=ring, BN=_COLUMNS)


def convolve_silu(x: Tensor, taps: Taps, meta: BatchMetadata) -> Tensor:
    (_, ring, channels), out = taps.tails.shape, torch.empty_like(x)
    shape = {"CHANNELS": channels, "REACH": taps.convolution.reach, "STRIDE": taps.convolution.stride, "RING": ring}
    grid = len(x), triton.cdiv(channels, _COLUMNS)
    launch(_convolve_silu, grid, x, taps.weights, taps.tails, meta, out, **shape, BN=_COLUMNS)
    keep_tails(x, taps.tails, meta)
    return out


def previous(x: Tensor | None, tails: Tensor, meta: BatchMetadata) -> Tensor:
    """Each row's predecessor in its sequence. Without x, every span is one row, and nothing is kept."""
    (_, ring, channels), rows = tails.shape, len(meta.positions)
    out, grid = tails.new_empty((rows, channels)), (rows, triton.cdiv(channels, _COLUMNS))
    launch(_previous, grid, tails if x is None else x, tails, meta, out, CHANNELS=channels, RING=ring, BN=_COLUMNS)
    if x is not None:
        keep_tails(x, tails, meta)
    return out


@triton.jit
def _kept(
    tails: tl.tensor, span: tl.tuple, source: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, RING: tl.constexpr
) -> tl.tensor:
    """Row `source`, if it lies before its span: from the ring, or zeros before the sequence's start."""
    first, _, start, slot = span
    position = start + source - first
    at = tails + (slot * RING + tl.maximum(position, 0) % RING) * CHANNELS + channel
    return tl.load(at, (channel < CHANNELS) & (position >= 0) & (source < first), 0.0)


@triton.jit
def _earlier(
    x: tl.tensor,
    kept: tl.tensor,
    span: tl.tuple,
    source: tl.tensor,
    channel: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Row `source` of x, as if the span went on backwards."""
    return tl.load(x + source.to(tl.int64) * PITCH + channel, (channel < CHANNELS) & (source >= span[0]), kept)


@triton.jit
def _previous(
    x: tl.tensor,
    tails: tl.tensor,
    meta: tl.tuple,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, channel = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    span = load_span(meta, tl.load(meta.owners + row))
    values = _earlier(
        x, _kept(tails, span, row - 1, channel, CHANNELS, RING), span, row - 1, channel, CHANNELS, CHANNELS
    )
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, values, channel < CHANNELS)


@triton.jit
def recall(
    taps: tl.tensor,
    tails: tl.tensor,
    meta: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """All that `convolve` needs for some channels of one row, beside this step's own rows."""
    span = load_span(meta, tl.load(meta.owners + row))
    terms: tl.tuple = ()
    for tap in tl.static_range(REACH // STRIDE + 1):
        source, weights = (
            row + (tap * STRIDE - REACH),
            tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, 0.0),
        )
        terms += ((source, weights, _kept(tails, span, source, channel, CHANNELS, RING)),)
    return span, terms


@triton.jit
def convolve(
    x: tl.tensor, recalled: tl.tuple, channel: tl.tensor, PITCH: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """The rows of x are PITCH apart. Order: from +0, each tap's product, oldest first."""
    span, terms = recalled
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(len(terms)):
        source, weights, kept = terms[tap]
        total += _earlier(x, kept, span, source, channel, PITCH, CHANNELS) * weights
    return total


@triton.jit
def _convolve_silu(
    x: tl.tensor,
    taps: tl.tensor,
    tails: tl.tensor,
    meta: tl.tuple,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, channel = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    recalled = recall(taps, tails, meta, row, channel, CHANNELS, REACH, STRIDE, RING)
    total = convolve(x, recalled, channel, CHANNELS, CHANNELS)
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, silu(total), channel < CHANNELS)


@triton.jit
def keep_row(
    x: tl.tensor,
    tails: tl.tensor,
    span: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Put some channels of a row of x in the ring, if it is one of its span's last."""
    first, length, start, slot = span
    kept = (channel < CHANNELS) & (row >= tl.maximum(first, first + length - RING))
    ring = tails + (slot * RING + (start + row - first) % RING) * CHANNELS
    tl.store(ring + channel, tl.load(x + row.to(tl.int64) * PITCH + channel, kept), kept)


@triton.jit
def _keep_tails(
    x: tl.tensor,
    tails: tl.tensor,
    meta: tl.tuple,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    span, channel = load_span(meta, tl.program_id(0)), tl.program_id(2) * BN + tl.arange(0, BN)
    keep_row(x, tails, span, span[0] + span[1] - 1 - tl.program_id(1), channel, PITCH, CHANNELS, RING)
