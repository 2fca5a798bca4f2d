"""A hyper-connection's two low-rank products, for a few rows of a decoding step and float weights.

Such a step is bound by the latency of its chain of kernels, not by their work. Both kernels here hold all their
weights in registers before their inputs are ready, and the activation between the products needs no kernel of its
own. The sums are those of matmul/terms.py. Every tensor has one element for each thread: see `ptx.mma`.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_bits, as_float, column_of, exp, over, silu
from strata.kernels.constants import GROUP, ROUNDER, TILE_ROWS, TINY, WIDE
from strata.kernels.decode import row_exponents
from strata.kernels.launch import launch
from strata.kernels.matmul.panels import Panel
from strata.kernels.matmul.terms import add_up, load_unit, scale_back, side_by_side
from strata.kernels.pdl import wait_for_inputs
from strata.kernels.ptx import mma, pick4, read4, shuffle, stream
from strata.numerics import power_of_two
from strata.ops import Quantized

_MOST_ROWS = 8
_MOST_DOWN_GROUPS, _MOST_UP_GROUPS = 320, 10  # in a row of weights: what the registers hold
_DOWN_WARPS, _UP_WARPS = 16, 4


def fits(rows: int, down: Sequence[Panel], up: Sequence[Panel], rank: int) -> bool:
    """Whether these kernels can do the products, and are quicker than `matvec`, which they are not for one row."""
    if [panel.layout.scheme.codes for panel in (*down, *up)] != ["wide", "wide"] or rank % GROUP.value:
        return False
    return (
        1 < rows <= _MOST_ROWS and down[0].layout.groups <= _MOST_DOWN_GROUPS and up[0].layout.groups <= _MOST_UP_GROUPS
    )


def project_down(x: Quantized[Tensor], weights: Tensor, panel: Panel, rank: int, scale: float) -> Tensor:
    """The product p, but silu(p * scale) in its first `rank` columns. Its rows are aligned to 16 bytes."""
    programs = triton.cdiv(panel.outputs, 4)
    out = x.units.new_empty((len(x.units), 4 * programs))
    warps = min(power_of_two(triton.cdiv(panel.layout.groups, 4)), _DOWN_WARPS)
    shape: dict[str, Any] = {"layout": panel.layout, "RANK": rank, "SCALE": scale, "WARPS": warps}
    launch(_project_down, (programs,), x, weights, out, len(out), **shape, warps=warps)
    return out[:, : panel.outputs]


def gate_up(projected: Tensor, weights: Tensor, panel: Panel, x: Tensor) -> Tensor:
    """Right after `project_down`: x times the sigmoid of the product with that result's first columns."""
    out = x.new_empty(x.shape)
    shape: dict[str, Any] = {
        "layout": panel.layout,
        "OUTPUTS": panel.outputs,
        "PITCH": projected.stride(0),
        "WARPS": _UP_WARPS,
    }
    grid = (triton.cdiv(panel.outputs, 16 * _UP_WARPS),)
    launch(_gate_up, grid, projected, weights, x, out, len(x), **shape, warps=_UP_WARPS)
    return out


@triton.jit(do_not_specialize=["rows"])
def _project_down(
    x: tl.tuple,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    layout: tl.constexpr,
    RANK: tl.constexpr,
    SCALE: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has four outputs, and takes four rows at a time.

    That fills only a quarter of the tensor cores' 8 x 8 results, so they multiply two runs of groups at once: g is
    4 * run + the output or the row. The results that mix the two runs are dropped.
    """
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    PARTS: tl.constexpr = (G + 4 * WARPS - 1) // (4 * WARPS)
    thread = tl.arange(0, 32 * WARPS)
    q, g, first_column = thread % 4, thread // 4 % 8, tl.program_id(0) * 4
    group = thread // 32 * 4 + g // 4 * 2 + q // 2  # in each part of the row, a thread has half of one group
    tile = (weights + first_column // TILE_ROWS * layout.size).to(tl.pointer_type(tl.int32))
    held: tl.tuple = ()
    for part in tl.static_range(PARTS):
        at = tile + (q % 2 * 4 * G + group + part * 4 * WARPS) * TILE_ROWS + (first_column % TILE_ROWS + g % 4)
        words: tl.tuple = ()
        for i in tl.static_range(8):  # high and low bytes in turn
            plane = at + (i // 2 + i % 2 * 8) * G * TILE_ROWS
            words += (tl.load(plane, group + part * 4 * WARPS < G, 0, cache_modifier=".cg"),)
        held += (words,)
    column, within = first_column + tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    exponent = row_exponents(weights, column, layout)
    wait_for_inputs(PDL)

    for first in range(0, rows, 4):
        codes = x.wide.to(tl.pointer_type(tl.int32)) + tl.minimum(first + g % 4, rows - 1) * (16 * G) + q % 2 * 4
        loaded: tl.tuple = ()
        for part in tl.static_range(PARTS):
            source = codes + tl.minimum(group + part * 4 * WARPS, G - 1) * 8
            loaded += ((stream(source, 4), stream(source + 8 * G, 4)),)
        unit = load_unit(x.units + tl.minimum(first + within, rows - 1) * 2, scheme)
        by_high = (tl.zeros_like(thread),) * 4
        by_low = by_high
        for part in tl.static_range(PARTS):
            for i in tl.static_range(2):
                by_high = mma(held[part][4 * i : 4 * i + 4], loaded[part][0][2 * i : 2 * i + 2], by_high)
                by_low = mma(held[part][4 * i : 4 * i + 4], loaded[part][1][2 * i : 2 * i + 2], by_low)
        sums: tl.tuple = ()
        for i in tl.static_range(2):
            sums += (tl.where(g // 4 == q // 2, add_up((by_high[i], by_high[i + 2] + by_low[i], by_low[i + 2])), 0),)
        # Over the warps and g's runs, then over q's runs. Triton 3.6 miscompiles a single sum over both.
        total = tl.sum(tl.sum(tl.reshape(side_by_side(sums), (2 * WARPS, 4, 2, 4)), 0), 1)
        product = scale_back(total, G, exponent, unit, scheme)
        result = tl.where(column < RANK, silu(product * SCALE), product)
        tl.store(out + (first + within) * 4 * tl.num_programs(0) + column, result, first + within < rows)


@triton.jit
def _larger(top: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.maximum(top, tl.abs(x), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _wide_quads(values: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Quantize four values, as a word of their high bytes and one of their low bytes."""
    raised: tl.tuple = ()
    for i in tl.static_range(4):
        raised += (as_bits(values[i] * factor + (ROUNDER + 128)),)  # the low 16 bits are the code + 128
    zero = tl.zeros(factor.shape, tl.int32)
    left, right = pick4(raised[0], raised[1], zero + 0x5140), pick4(raised[2], raised[3], zero + 0x5140)
    high, low = pick4(left, right, zero + 0x7632), pick4(left, right, zero + 0x5410)
    return high, low ^ ~0x7F7F7F7F


@triton.jit(do_not_specialize=["rows"])
def _gate_up(
    projected: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    layout: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A warp has a tile of weights and eight rows, which it quantizes for itself."""
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    thread = tl.arange(0, 32 * WARPS)
    q, g = thread % 4, thread // 4 % 8
    column = tl.minimum(tl.program_id(0) * WARPS + thread // 32, OUTPUTS // TILE_ROWS - 1) * TILE_ROWS + 2 * g
    tile = (weights + column // TILE_ROWS * layout.size).to(tl.pointer_type(tl.int32)) + 2 * g + q * G * TILE_ROWS
    held: tl.tuple = ()
    for group in tl.static_range(G):
        planes: tl.tuple = ()
        for i in tl.static_range(4):  # quads q and q + 4 of the high bytes, then of the low ones
            planes += stream(tile + (4 * i * G + group) * TILE_ROWS, 2)
        held += (planes,)
    targets: tl.tuple = ()
    for i in tl.static_range(4):  # in the order of `mma`'s results
        row = 2 * q + i % 2
        at, exponent = row * OUTPUTS + column + i // 2, row_exponents(weights, column + i // 2, layout)
        targets += ((at, row < rows, exponent, tl.load(x + at, row < rows, 0.0, cache_modifier=".cg")),)
    projected += wait_for_inputs(PDL)

    source = projected.to(tl.pointer_type(tl.int32)) + tl.minimum(g, rows - 1) * PITCH + 4 * q
    values: tl.tuple = ()
    for half in tl.static_range(2 * G):
        words = read4(source + half * (GROUP // 2))
        values += (as_float(words[0]), as_float(words[1]), as_float(words[2]), as_float(words[3]))
    tops = (tl.full(thread.shape, TINY, tl.float32),) * 4
    for half in tl.static_range(2 * G):
        four = values[4 * half : 4 * half + 4]
        tops = (
            _larger(tops[0], four[0]),
            _larger(tops[1], four[1]),
            _larger(tops[2], four[2]),
            _larger(tops[3], four[3]),
        )
    top = _larger(_larger(tops[0], tops[1]), _larger(tops[2], tops[3]))
    top = _larger(top, shuffle(top, thread % 32 ^ 1))
    top = _larger(top, shuffle(top, thread % 32 ^ 2))
    factor = over(WIDE, top)
    sums = ((tl.zeros_like(thread),) * 4,) * 3
    for group in tl.static_range(G):
        eight = values[8 * group : 8 * group + 8]
        quads = _wide_quads(eight[:4], factor), _wide_quads(eight[4:], factor)
        high, low, w_high, w_low = column_of(quads, 0), column_of(quads, 1), held[group][:4], held[group][4:]
        sums = mma(w_high, high, sums[0]), mma(w_high, low, mma(w_low, high, sums[1])), mma(w_low, low, sums[2])

    units = shuffle(top, 8 * q) * (1 / WIDE), shuffle(top, 8 * q + 4) * (1 / WIDE)
    denominators: tl.tuple = ()  # all four before any division, whose branches would keep them from overlapping
    for i in tl.static_range(4):
        denominators += (1.0 + exp(-scale_back(add_up(column_of(sums, i)), G, targets[i][2], units[i % 2], scheme)),)
    for i in tl.static_range(4):
        tl.store(out + targets[i][0], over(1.0, denominators[i]) * targets[i][3], targets[i][1])
