"""Kernels that reduce each of a row's equal parts by itself. Their sums are integers, so the tile changes no bit."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import binade, fixed, norm_factors, over, peak, sigmoid, unfixed
from strata.kernels.launch import launch, warps_for
from strata.kernels.pdl import wait_for_inputs
from strata.numerics import power_of_two


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, parts: int) -> Tensor:
    return _by_part(_rms_norm, x, parts, weight, epsilon)


def similarity_gate(keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
    return _by_part(_similarity_gate, keys, keys.shape[1] // value.shape[1], queries, value)


def _by_part(kernel: Any, x: Tensor, parts: int, *args: object) -> Tensor:
    """A program for each part of each row."""
    out, width = x.new_empty(x.shape), x.shape[1] // parts
    tile = power_of_two(width)
    launch(kernel, (len(x), parts), out, x, *args, WIDTH=width, BN=tile, warps=warps_for(tile, 4))
    return out


@triton.jit
def _part(WIDTH: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """The row, the part's columns, their offsets in the whole array, and which of them exist."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    return row, column, (row * tl.num_programs(1) + tl.program_id(1)) * WIDTH + column, column < WIDTH


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    _, column, at, inside = _part(WIDTH, BN)
    values, weight = tl.load(x + at, inside, 0.0), tl.load(weights + tl.program_id(1) * WIDTH + column, inside, 0.0)
    shrink, inverse = norm_factors(values, None, epsilon, WIDTH)
    tl.store(out + at, values * shrink * inverse * weight, inside)


@triton.jit
def _similarity_gate(
    out: tl.tensor,
    keys: tl.tensor,
    queries: tl.tensor,
    value: tl.tensor,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, column, at, inside = _part(WIDTH, BN)
    products = tl.load(keys + at, inside, 0.0) * tl.load(queries + at, inside, 0.0)
    unit = binade(peak(products, None))
    dot = unfixed(tl.sum(fixed(products * over(1.0, unit)), 0)) * unit
    score = tl.div_rn(dot, tl.sqrt_rn(tl.full((), WIDTH, tl.float32)))
    root = tl.sqrt_rn(tl.maximum(tl.abs(score), 1e-6, propagate_nan=tl.PropagateNan.ALL))
    root *= tl.where(score > 0, 1.0, tl.where(score < 0, -1.0, 0.0))
    tl.store(out + at, sigmoid(root) * tl.load(value + row * WIDTH + column, inside, 0.0), inside)
