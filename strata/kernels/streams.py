"""Several residual streams side by side, as in cpu/streams.py, which documents each step.

The sums are integers. The steps that end in an operand are in operands.py.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import binade, fixed, norm_factors, over, peak, sigmoid, silu, unfixed
from strata.kernels.convolution import Taps, convolve, keep_tails, recall
from strata.kernels.launch import launch, warps_for
from strata.kernels.places import Places
from strata.kernels.turns import await_turn
from strata.numerics import power_of_two


def inject(x: Tensor | None, y: Tensor, low: Tensor | None, streams: int) -> Tensor:
    return _by_stream(_inject, y, y.shape[1], streams, x, low, PITCH=0 if low is None else low.shape[1])


def stream_norm(x: Tensor, gains: Tensor, epsilon: float, streams: int) -> Tensor:
    return _by_stream(_stream_norm, x, x.shape[1] // streams, streams, gains, epsilon)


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
def injection(logit: tl.tensor, STREAMS: tl.constexpr) -> tl.tensor:
    """How much of a block's output a stream takes, from a pointer to its logit."""
    return sigmoid(tl.load(logit) * (1 / STREAMS)) * 2.0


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
    CHAINED: tl.constexpr,
) -> None:
    await_turn(CHAINED)
    row, column, at, inside = _cell(WIDTH, STREAMS, BN)
    total = tl.load(y + row * WIDTH + column, inside, 0.0)
    if x is not None:
        share = injection(low + row * PITCH + PITCH - STREAMS + tl.program_id(1), STREAMS)
        total = tl.load(x + at, inside, 0.0) + share * total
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
    CHAINED: tl.constexpr,
) -> None:
    await_turn(CHAINED)
    _, column, at, inside = _cell(WIDTH, STREAMS, BN)
    values, gain = tl.load(x + at, inside, 0.0), tl.load(gains + tl.program_id(1) * WIDTH + column, inside, 0.0)
    shrink, inverse = norm_factors(values, None, epsilon, WIDTH)
    tl.store(out + at, values * shrink * inverse * gain, inside)


@triton.jit
def _match(
    out: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
    value: tl.tensor,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_turn(CHAINED)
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
    CHAINED: tl.constexpr,
) -> None:
    await_turn(CHAINED)
    _, column, at, inside = _cell(WIDTH, STREAMS, BN)
    channel = tl.program_id(1) * WIDTH + column
    recalled = recall(taps, tails, places, tl.program_id(0), channel, STREAMS * WIDTH, REACH, STRIDE, RING)
    mixed = convolve(source, recalled, channel, STREAMS * WIDTH, STREAMS * WIDTH)
    tl.store(out + at, tl.load(x + at, inside, 0.0) + tl.load(y + at, inside, 0.0) + silu(mixed), inside)
