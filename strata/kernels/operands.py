"""The kernels that end in an operand for matrix products. A program holds one row, as [groups, 32].

The only sum is the norm's, in int64, so nothing depends on the tile or on other rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import binade, norm_factors, over, peak, quantize, rounded, sigmoid, silu, split_bytes
from strata.kernels.constants import FINE, GROUP, NARROW, WIDE
from strata.kernels.launch import launch, warps_for
from strata.ops import Operand


def make_operand(x: Tensor) -> Operand[Tensor]:
    """From f32 [rows, width]."""
    return _produce(_plain, x, x.shape[1])


def swiglu(gate_up: Tensor) -> Operand[Tensor]:
    """silu(gate) * up, from f32 [rows, 2 * width]."""
    return _produce(_swiglu, gate_up, gate_up.shape[1] // 2)


def gate_heads(x: Tensor, qkv: Tensor, width: int) -> Operand[Tensor]:
    """Each head of x times the sigmoid of the logits that follow its query in qkv."""
    return _produce(_gate_heads, x, x.shape[1], qkv, qkv.shape[1], width)


def add_norm(
    x: Tensor | None, y: Tensor, scale: float, gains: Tensor, epsilon: float
) -> tuple[Tensor, Operand[Tensor]]:
    """x + y * scale, and its RMS norm."""
    total = torch.empty_like(y)
    return total, _produce(_add_norm, y, y.shape[1], x, total, gains, scale, epsilon)


def _produce(kernel: Any, source: Tensor, width: int, *args: object) -> Operand[Tensor]:
    rows, groups = len(source), numerics.whole_groups(width)
    out = Operand(
        codes=source.new_empty((rows, groups * numerics.GROUP), dtype=torch.int8),
        rests=source.new_empty((rows, groups * numerics.GROUP), dtype=torch.int8),
        scales=source.new_empty((rows, groups)),
        sums=source.new_empty((rows, groups, 2), dtype=torch.int16),
        wide=source.new_empty((rows, 2, groups * numerics.GROUP), dtype=torch.int8),
        units=source.new_empty((rows, 2)),
    )
    tile = numerics.power_of_two(groups)
    launch(kernel, (rows,), out, source, *args, WIDTH=width, BG=tile, warps=warps_for(tile * numerics.GROUP, 4))
    return out


@triton.jit
def _place(WIDTH: tl.constexpr, BG: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, BG)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.program_id(0).to(tl.int64), column, column < WIDTH


@triton.jit
def _store(out: tl.tuple, x: tl.tensor, WIDTH: tl.constexpr, BG: tl.constexpr) -> None:
    G: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    row, column, padded = _place(G * GROUP, BG)
    group = tl.arange(0, BG)[:, None]
    tops = peak(x, 1)
    top = peak(tops, None)
    codes, steps = quantize(x, tops, NARROW)
    rests = rounded((x * over(NARROW, tops) - codes.to(tl.float32)) * FINE)
    wide, wide_unit = quantize(x, top, WIDE)
    high, low = split_bytes(wide)
    # Two int16 in a word. The bias stops a negative first sum from borrowing from the second.
    sums = tl.sum(tl.where(column % GROUP < GROUP // 2, codes, codes << 16), 1, keep_dims=True) + 0x8000 ^ 0x8000

    tl.store(out.codes + row * G * GROUP + column, codes.to(tl.int8), padded)
    tl.store(out.rests + row * G * GROUP + column, rests.to(tl.int8), padded)
    tl.store(out.scales + row * G + group, steps * over(1.0, binade(top)), group < G)
    tl.store(out.sums.to(tl.pointer_type(tl.int32)) + row * G + group, sums, group < G)
    tl.store(out.wide + 2 * row * G * GROUP + column, high, padded)
    tl.store(out.wide + (2 * row + 1) * G * GROUP + column, low, padded)
    tl.store(out.units + 2 * row, binade(top))
    tl.store(out.units + 2 * row + 1, wide_unit)


@triton.jit
def _plain(out: tl.tuple, x: tl.tensor, WIDTH: tl.constexpr, BG: tl.constexpr) -> None:
    row, column, inside = _place(WIDTH, BG)
    _store(out, tl.load(x + row * WIDTH + column, inside, 0.0), WIDTH, BG)


@triton.jit
def _swiglu(out: tl.tuple, gate_up: tl.tensor, WIDTH: tl.constexpr, BG: tl.constexpr) -> None:
    row, column, inside = _place(WIDTH, BG)
    gates = gate_up + 2 * row * WIDTH + column
    _store(out, silu(tl.load(gates, inside, 0.0)) * tl.load(gates + WIDTH, inside, 0.0), WIDTH, BG)


@triton.jit
def _gate_heads(
    out: tl.tuple,
    x: tl.tensor,
    qkv: tl.tensor,
    PITCH: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BG: tl.constexpr,
) -> None:
    row, column, inside = _place(WIDTH, BG)
    logits = tl.load(qkv + row * PITCH + column // HEAD * 2 * HEAD + HEAD + column % HEAD, inside, 0.0)
    _store(out, tl.load(x + row * WIDTH + column, inside, 0.0) * sigmoid(logits), WIDTH, BG)


@triton.jit
def _add_norm(
    out: tl.tuple,
    y: tl.tensor,
    x: tl.tensor,
    totals: tl.tensor,
    gains: tl.tensor,
    scale: tl.float32,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    BG: tl.constexpr,
) -> None:
    row, column, inside = _place(WIDTH, BG)
    gain = tl.load(gains + column, inside, 0.0)
    total = tl.load(y + row * WIDTH + column, inside, 0.0) * scale
    if x is not None:
        total += tl.load(x + row * WIDTH + column, inside, 0.0)
    tl.store(totals + row * WIDTH + column, total, inside)
    shrink, inverse = norm_factors(total, None, epsilon, WIDTH)
    _store(out, total * shrink * inverse * gain, WIDTH, BG)
