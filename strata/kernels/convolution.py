"""Causal depthwise convolutions over a sequence's tokens.

A sequence's last inputs are kept in a ring, as in cpu/convolution.py: `rings` is f32 [sequences, RING, channels]. A
step's rows read it in parallel, so a later kernel writes it.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import silu
from strata.kernels.batch import BatchMetadata, load_span
from strata.kernels.launch import cdiv, launch
from strata.kernels.pdl import wait_for_inputs
from strata.ops import Convolution

_COLUMNS = 1024


def write_rings(x: Tensor, rings: Tensor, meta: BatchMetadata) -> None:
    """Put each span's last rows of x [rows, channels] in its ring, once they have been convolved."""
    _, ring, channels = rings.shape
    grid = (len(meta.spans), ring, cdiv(channels, _COLUMNS))
    launch(_write_rings, grid, x, rings, meta, PITCH=x.stride(0), CHANNELS=channels, RING=ring, BN=_COLUMNS)


def convolve_silu(x: Tensor, convolution: Convolution, tensors: Mapping[str, Tensor], meta: BatchMetadata) -> Tensor:
    rings, out = tensors["conv_inputs"], torch.empty_like(x)
    _, ring, channels = rings.shape
    shape = {"CHANNELS": channels, "REACH": convolution.reach, "STRIDE": convolution.stride, "RING": ring}
    grid = len(x), cdiv(channels, _COLUMNS)
    launch(_convolve_silu, grid, x, tensors["weight"], rings, meta, out, **shape, BN=_COLUMNS)
    write_rings(x, rings, meta)
    return out


def previous(x: Tensor | None, rings: Tensor, meta: BatchMetadata) -> Tensor:
    """Each row's predecessor in its sequence. Without x, every span is one row, and the rings are only read."""
    _, ring, channels = rings.shape
    out = rings.new_empty((len(meta.positions), channels))
    grid = len(out), cdiv(channels, _COLUMNS)
    launch(_previous, grid, rings if x is None else x, rings, meta, out, CHANNELS=channels, RING=ring, BN=_COLUMNS)
    if x is not None:
        write_rings(x, rings, meta)
    return out


@triton.jit
def _read_ring(
    rings: tl.tensor, span: tl.tuple, source: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, RING: tl.constexpr
) -> tl.tensor:
    """Row `source`, if it lies before its span: from the ring, or zeros before the sequence's start."""
    first, _, start, slot = span
    position = start + source - first
    at = rings + (slot * RING + tl.maximum(position, 0) % RING) * CHANNELS + channel
    return tl.load(at, (channel < CHANNELS) & (position >= 0) & (source < first), 0.0)


@triton.jit
def _input_row(
    x: tl.tensor,
    kept: tl.tensor,
    span: tl.tuple,
    source: tl.tensor,
    channel: tl.tensor,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Row `source` of x if it is in the span, and otherwise what was `kept` in the ring."""
    return tl.load(x + source.to(tl.int64) * PITCH + channel, (channel < CHANNELS) & (source >= span[0]), kept)


@triton.jit
def _previous(
    x: tl.tensor,
    rings: tl.tensor,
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
    kept = _read_ring(rings, span, row - 1, channel, CHANNELS, RING)
    values = _input_row(x, kept, span, row - 1, channel, CHANNELS, CHANNELS)
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, values, channel < CHANNELS)


@triton.jit
def load_history(
    conv_weight: tl.tensor,
    rings: tl.tensor,
    meta: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """The weights and the ring's inputs that `convolve` needs for some channels of a row."""
    span = load_span(meta, tl.load(meta.owners + row))
    terms: tl.tuple = ()
    for index in tl.static_range(REACH // STRIDE + 1):
        source = row + (index * STRIDE - REACH)
        weights = tl.load(conv_weight + index * CHANNELS + channel, channel < CHANNELS, 0.0)
        terms += ((source, weights, _read_ring(rings, span, source, channel, CHANNELS, RING)),)
    return span, terms


@triton.jit
def convolve(
    x: tl.tensor, history: tl.tuple, channel: tl.tensor, PITCH: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """The rows of x are PITCH apart. Order: from +0, each token's product, oldest first."""
    span, terms = history
    total = tl.zeros(channel.shape, tl.float32)
    for index in tl.static_range(len(terms)):
        source, weights, kept = terms[index]
        total += _input_row(x, kept, span, source, channel, PITCH, CHANNELS) * weights
    return total


@triton.jit
def _convolve_silu(
    x: tl.tensor,
    conv_weight: tl.tensor,
    rings: tl.tensor,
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
    history = load_history(conv_weight, rings, meta, row, channel, CHANNELS, REACH, STRIDE, RING)
    total = convolve(x, history, channel, CHANNELS, CHANNELS)
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, silu(total), channel < CHANNELS)


@triton.jit
def write_ring_row(
    x: tl.tensor,
    rings: tl.tensor,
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
    ring = rings + (slot * RING + (start + row - first) % RING) * CHANNELS
    tl.store(ring + channel, tl.load(x + row.to(tl.int64) * PITCH + channel, kept), kept)


@triton.jit
def _write_rings(
    x: tl.tensor,
    rings: tl.tensor,
    meta: tl.tuple,
    PITCH: tl.constexpr,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    span, channel = load_span(meta, tl.program_id(0)), tl.program_id(2) * BN + tl.arange(0, BN)
    write_ring_row(x, rings, span, span[0] + span[1] - 1 - tl.program_id(1), channel, PITCH, CHANNELS, RING)
