"""An encoder's operations on one patch at a time. A program holds one row, and all its sums have a fixed order."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.activations import Forms, _normed, _row_tile, allocate, store_row
from strata.kernels.arithmetic import activate, binade, exp, fixed, over, over_binade, peak, polynomial, unfixed
from strata.kernels.constants import NORMAL_TAIL, NORMAL_TAIL_SLOPE
from strata.kernels.launch import launch, warps_for
from strata.ops import Quantized
from strata.ops.vision import Gelu

Norm = tuple[Tensor, Tensor, float]  # a LayerNorm's weight, bias and epsilon


def quantize(x: Tensor, forms: Forms, scaling: tuple[Tensor, Tensor] | None = None) -> Quantized[Tensor]:
    """Of x, or of x * scale + shift. Unlike a step's, it is one kernel for any number of rows."""
    out = allocate(x, x.shape[1], forms)
    launch(_quantize_patches, (len(x),), out, x, scaling, FORMS=forms, **_row_shape(x))
    return out


def interpolate(table: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
    """Order: from +0, add table[corners[:, i]] * weights[:, i] for i = 0, 1, 2, 3."""
    out = table.new_empty((len(corners), table.shape[1]))
    launch(_interpolate, (len(out),), out, table, corners, weights, **_row_shape(out))
    return out


def add_norm(x: Tensor, y: Tensor, bias: Tensor, norm: Norm, forms: Forms) -> tuple[Tensor, Quantized[Tensor]]:
    """x + (y + bias), and its LayerNorm."""
    total, out = torch.empty_like(x), allocate(x, x.shape[1], forms)
    launch(_add_layer_norm, (len(x),), out, x, y, bias, total, *norm, FORMS=forms, **_row_shape(x))
    return total, out


def final_norm(x: Tensor, y: Tensor, bias: Tensor, norm: Norm) -> Tensor:
    """The LayerNorm of x + (y + bias), as f32."""
    normed = torch.empty_like(x)
    launch(_add_layer_norm, (len(x),), None, x, y, bias, normed, *norm, FORMS=None, **_row_shape(x))
    return normed


def gelu(x: Tensor, bias: Tensor, form: Gelu, forms: Forms) -> Quantized[Tensor]:
    out = allocate(x, x.shape[1], forms)
    launch(_gelu, (len(x),), out, x, bias, FORM=form, FORMS=forms, **_row_shape(x))
    return out


def _row_shape(x: Tensor) -> dict[str, Any]:
    """An image has rows enough to fill the GPU, so a row gets few warps, which spend less on its reductions."""
    groups = numerics.power_of_two(numerics.whole_groups(x.shape[1]))
    return {"WIDTH": x.shape[1], "BG": groups, "warps": warps_for(groups * numerics.GROUP, 16)}


@triton.jit
def _quantize_patches(
    out: tl.tuple, inputs: tl.tensor, scaling: tl.tuple, WIDTH: tl.constexpr, FORMS: tl.constexpr, BG: tl.constexpr
) -> None:
    row, column, inside = _row_tile(WIDTH, BG)
    x = tl.load(inputs + row * WIDTH + column, inside, 0.0)
    if scaling is not None:
        x = x * tl.load(scaling[0] + column, inside, 0.0) + tl.load(scaling[1] + column, inside, 0.0)
    store_row(out, x, WIDTH, FORMS)


@triton.jit
def _interpolate(
    out: tl.tensor, table: tl.tensor, corners: tl.tensor, weights: tl.tensor, WIDTH: tl.constexpr, BG: tl.constexpr
) -> None:
    row, column, inside = _row_tile(WIDTH, BG)
    total = tl.zeros(column.shape, tl.float32)
    for i in tl.static_range(4):
        corner = tl.load(table + tl.load(corners + 4 * row + i) * WIDTH + column, inside, 0.0)
        total += corner * tl.load(weights + 4 * row + i)
    tl.store(out + row * WIDTH + column, total, inside)


@triton.jit
def _add_layer_norm(
    out: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    floats: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
) -> None:
    """`floats` gets the sum, or else the norm if there is no quantized `out`."""
    row, column, inside = _row_tile(WIDTH, BG)
    at = row * WIDTH + column
    total = tl.load(x + at, inside, 0.0) + (tl.load(y + at, inside, 0.0) + tl.load(bias + column, inside, 0.0))
    top = peak(total, None)
    shrunk_sum = unfixed(tl.sum(fixed(total * over_binade(top))))
    mean = tl.div_rn(shrunk_sum, tl.full((), WIDTH, tl.float32)) * binade(top)
    normed = _normed(tl.where(inside, total - mean, 0.0), tl.load(norm_weight + column, inside, 0.0), epsilon, WIDTH)
    normed += tl.load(norm_bias + column, inside, 0.0)
    if out is None:
        tl.store(floats + at, normed, inside)
    else:
        tl.store(floats + at, total, inside)
        store_row(out, normed, WIDTH, FORMS)


@triton.jit
def _gelu(
    out: tl.tuple,
    inputs: tl.tensor,
    bias: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
) -> None:
    row, column, inside = _row_tile(WIDTH, BG)
    x = tl.load(inputs + row * WIDTH + column, inside, 0.0) + tl.load(bias + column, inside, 0.0)
    if FORM == "tanh":
        y = activate(x, 1.0, "gelu")
    else:
        t = over(1.0, tl.abs(x) * NORMAL_TAIL_SLOPE + 1.0)
        tail = polynomial(t, NORMAL_TAIL) * t * exp(x * x * -0.5)
        y = x * tl.where(x < 0, tail, 1.0 - tail)
    store_row(out, y, WIDTH, FORMS)
