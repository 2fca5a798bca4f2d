"""Several residual streams side by side, as in cpu/streams.py, which documents each step.

The sums are integers, except the merge of the streams, which adds them in order.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import binade, fixed, norm_factors, over, peak, sigmoid, silu, unfixed
from strata.kernels.convolution import Taps, convolve, keep_tails
from strata.kernels.launch import launch, warps_for
from strata.kernels.places import Places
from strata.numerics import power_of_two

_MERGED = 256  # columns for each program


def inject(x: Tensor | None, y: Tensor, low: Tensor | None, streams: int) -> Tensor:
    return _by_stream(_inject, y, y.shape[1], streams, x, low, PITCH=0 if low is None else low.shape[1])


def stream_norm(x: Tensor, gains: Tensor, epsilon: float, streams: int) -> Tensor:
    return _by_stream(_stream_norm, x, x.shape[1] // streams, streams, gains, epsilon)


def squeeze(low: Tensor, rank: int, streams: int) -> Tensor:
    return _by_stream(_squeeze, low, rank, 1, PITCH=low.shape[1], SHARE=1 / streams)


def merge(x: Tensor, logits: Tensor, streams: int) -> Tensor:
    width = x.shape[1] // streams
    out, grid = x.new_empty((len(x), width)), (len(x), triton.cdiv(width, _MERGED))
    launch(_merge_streams, grid, out, x, logits, WIDTH=width, STREAMS=streams, BN=_MERGED)
    return out


def match(keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
    return _by_stream(_match, keys, value.shape[1], keys.shape[1] // value.shape[1], queries, value)


def add_convolved(x: Tensor, y: Tensor, source: Tensor, taps: Taps, places: Places, streams: int) -> Tensor:
    """x + y + silu(the convolution of source)."""
    shape = {"REACH": taps.convolution.reach, "STRIDE": taps.convolution.stride, "RING": taps.tails.shape[1]}
    out = _by_stream(
        _add_convolved, x, x.shape[1] // streams, streams, y, source, taps.weights, taps.tails, places, **shape
    )
    keep_tails(source, taps.tails, places)
    return out


def _by_stream(kernel: Any, x: Tensor, width: int, streams: int, *args: object, **constants: Any) -> Tensor:
    """A program for each row and each stream of the result."""
    out, tile = x.new_empty((len(x), streams * width)), power_of_two(width)
    launch(
        kernel,
        (len(x), streams),
        out,
        x,
        *args,
        **constants,
        WIDTH=width,
        STREAMS=streams,
        BN=tile,
        warps=warps_for(tile, 4),
    )
    return out


@triton.jit
def _cell(WIDTH: tl.constexpr, STREAMS: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """The row, the stream's columns, their places in the result, and which of them exist."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    return row, column, (row * STREAMS + tl.program_id(1)) * WIDTH + column, column < WIDTH


@triton.jit
def _inject(
    out: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    low: tl.tensor,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, column, at, inside = _cell(WIDTH, STREAMS, BN)
    total = tl.load(y + row * WIDTH + column, inside, 0.0)
    if x is not None:
        logit = tl.load(low + row * PITCH + PITCH - STREAMS + tl.program_id(1))
        total = tl.load(x + at, inside, 0.0) + sigmoid(logit * (1 / STREAMS)) * 2.0 * total
    tl.store(out + at, total, inside)


@triton.jit
def _stream_norm(
    out: tl.tensor,
    x: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    _, column, at, inside = _cell(WIDTH, STREAMS, BN)
    values, gain = tl.load(x + at, inside, 0.0), tl.load(gains + tl.program_id(1) * WIDTH + column, inside, 0.0)
    shrink, inverse = norm_factors(values, None, epsilon, WIDTH)
    tl.store(out + at, values * shrink * inverse * gain, inside)


@triton.jit
def _squeeze(
    out: tl.tensor,
    low: tl.tensor,
    PITCH: tl.constexpr,
    SHARE: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, column, at, inside = _cell(WIDTH, STREAMS, BN)
    tl.store(out + at, silu(tl.load(low + row * PITCH + column, inside, 0.0) * SHARE), inside)


@triton.jit
def _merge_streams(
    out: tl.tensor,
    x: tl.tensor,
    logits: tl.tensor,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    total, inside = tl.zeros((BN,), tl.float32), column < WIDTH
    for stream in tl.static_range(STREAMS):
        source = (row * STREAMS + stream) * WIDTH + column
        total += sigmoid(tl.load(logits + source, inside, 0.0)) * tl.load(x + source, inside, 0.0)
    tl.store(out + row * WIDTH + column, total * (1 / STREAMS), inside)


@triton.jit
def _match(
    out: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
    value: tl.tensor,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, column, at, inside = _cell(WIDTH, STREAMS, BN)
    products = tl.load(keys + at, inside, 0.0) * tl.load(queries + at, inside, 0.0)
    unit = binade(peak(products, None))
    score = tl.div_rn(
        unfixed(tl.sum(fixed(products * over(1.0, unit)), 0)) * unit, tl.sqrt_rn(tl.full((), WIDTH, tl.float32))
    )
    root = tl.sqrt_rn(tl.maximum(tl.abs(score), 1e-6, propagate_nan=tl.PropagateNan.ALL))
    root *= (score > 0).to(tl.float32) - (score < 0).to(tl.float32)
    tl.store(out + at, sigmoid(root) * tl.load(value + row * WIDTH + column, inside, 0.0), inside)


@triton.jit
def _add_convolved(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    source: tl.tensor,
    taps: tl.tensor,
    tails: tl.tensor,
    places: tl.tuple,
    REACH: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    _, column, at, inside = _cell(WIDTH, STREAMS, BN)
    channel = tl.program_id(1) * WIDTH + column
    mixed = convolve(
        source, taps, tails, places, tl.program_id(0), channel, STREAMS * WIDTH, STREAMS * WIDTH, REACH, STRIDE, RING
    )
    tl.store(out + at, tl.load(x + at, inside, 0.0) + tl.load(y + at, inside, 0.0) + silu(mixed), inside)
