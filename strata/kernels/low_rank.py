"""A hyper-connection's read, for a short step and float weights.

Such a step is bound by the latency of its chain of kernels, not by their work. So each kernel here spreads a row over
as many programs as it can, and both products hold all their weights in registers before their inputs are ready. The
sums are those of matmul/terms.py. In the products every tensor has one element for each thread: see `ptx.mma`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.activations import Forms, allocate, store_row
from strata.kernels.arithmetic import (
    as_bits,
    as_float,
    column_of,
    exp,
    halvings,
    largest,
    norm_factors_of_parts,
    over,
    peak,
    side_by_side,
    sigmoid,
    silu,
)
from strata.kernels.constants import GROUP, ROUNDER, TILE_ROWS, WIDE
from strata.kernels.decode import row_exponents
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.matmul.panels import Panel
from strata.kernels.matmul.terms import add_up, load_unit, scale_back
from strata.kernels.pdl import start_next, wait_for_inputs
from strata.kernels.ptx import mma, pick4, read, read4, stream
from strata.numerics import power_of_two, whole_groups
from strata.ops import Quantized

_MOST_ROWS = 128
_MOST_RANK = 320  # the registers hold rows of so many weights
_NORM_COLUMNS, _NORM_WARPS = 512, 8
_DOWN_WARPS, _DOWN_PAIRS = 8, 2  # a warp takes so many pairs of groups
_WIDE_ONLY = Forms(narrow=False, fine=False)


def fits(rows: int, down: Sequence[Panel], up: Sequence[Panel], rank: int, streams: int) -> bool:
    """Whether these kernels can do the read. A warp takes each stream, so their number must be a power of two."""
    floats = [panel.layout.scheme.codes for panel in (*down, *up)] == ["wide", "wide"]
    return floats and rows <= _MOST_ROWS and rank <= _MOST_RANK and streams in (2, 4, 8)


def norm_streams(
    x: Tensor, update: tuple[Tensor, Tensor] | None, weight: Tensor, epsilon: float, streams: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `activations.inject_norm`, but its last result is the peak of each normed stream, f32 [rows, streams]."""
    y, logits = update or (None, None)
    total, normed, peaks = torch.empty_like(x) if update else x, torch.empty_like(x), x.new_empty((len(x), streams))
    width, pitch = x.shape[1] // streams, 0 if logits is None else logits.stride(0)
    shape: dict[str, Any] = {"PITCH": pitch, "WIDTH": width, "STREAMS": streams, "BN": _NORM_COLUMNS}
    arguments = x, y, logits, total, normed, peaks, weight, epsilon
    launch(_norm_streams, (len(x), streams), *arguments, **shape, warps=_NORM_WARPS)
    return total, normed, peaks


def project_down(
    normed: Tensor, peaks: Tensor, weights: Tensor, panel: Panel, rank: int
) -> tuple[Quantized[Tensor], Tensor]:
    """The product p: silu(p / streams) of its first `rank` columns, and the other columns as they are."""
    (rows, streams), tiles = peaks.shape, cdiv(panel.outputs, TILE_ROWS.value)
    parts = cdiv(panel.layout.groups, 2 * _DOWN_PAIRS * _DOWN_WARPS)
    sums = normed.new_empty((rows, parts, tiles * TILE_ROWS.value), dtype=torch.int64)
    shape: dict[str, Any] = {"layout": panel.layout, "STREAMS": streams}
    tiling: dict[str, Any] = {"WARPS": _DOWN_WARPS, "PAIRS": _DOWN_PAIRS, "FEW": rows <= 2}
    launch(_project_down, (tiles, parts), normed, peaks, weights, sums, rows, **shape, **tiling, warps=_DOWN_WARPS)

    activated, rest = allocate(normed, rank, _WIDE_ONLY), normed.new_empty((rows, panel.outputs - rank))
    tile = power_of_two(whole_groups(panel.outputs))
    shape |= {"PARTS": parts, "OUTPUTS": panel.outputs, "RANK": rank, "FORMS": _WIDE_ONLY, "BG": tile}
    launch(_activate, (rows,), activated, rest, sums, peaks, weights, **shape, warps=warps_for(tile * GROUP.value, 1))
    return activated, rest


def gate_up(activated: Quantized[Tensor], weights: Tensor, panel: Panel, normed: Tensor, streams: int) -> Tensor:
    """The mean of the streams, each value times the sigmoid of its product. Order: from +0, add streams 0, 1, ..."""
    rows, width = len(normed), panel.outputs // streams
    out = normed.new_empty((rows, width))
    shape: dict[str, Any] = {"layout": panel.layout, "WIDTH": width, "STREAMS": streams, "FEW": rows <= 2}
    launch(_gate_up, (width // TILE_ROWS.value,), activated, weights, normed, out, rows, **shape, warps=streams)
    return out


@triton.jit
def _norm_streams(
    x: tl.tensor,
    y: tl.tensor,
    logits: tl.tensor,
    totals: tl.tensor,
    normed: tl.tensor,
    peaks: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.float32,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one stream of one row, in parts of BN, so that little of it is padding."""
    start_next(PDL)
    PARTS: tl.constexpr = (WIDTH + BN - 1) // BN
    row, index, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BN)
    at = (row * STREAMS + index) * WIDTH + column
    weights: tl.tuple = ()
    for i in tl.static_range(PARTS):
        weights += (tl.load(norm_weight + index * WIDTH + column + i * BN, column + i * BN < WIDTH, 0.0),)
    if y is None:
        wait_for_inputs(PDL)
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS):
        parts += (tl.load(x + at + i * BN, column + i * BN < WIDTH, 0.0, cache_modifier=".cg"),)
    if y is not None:
        share = sigmoid(tl.load(logits + row * PITCH + index, cache_modifier=".cg") * (1 / STREAMS)) * 2.0
        wait_for_inputs(PDL)
        sums: tl.tuple = ()
        for i in tl.static_range(PARTS):
            sums += (parts[i] + share * tl.load(y + row * WIDTH + column + i * BN, column + i * BN < WIDTH, 0.0),)
        parts = sums
        for i in tl.static_range(PARTS):
            tl.store(totals + at + i * BN, parts[i], column + i * BN < WIDTH)

    shrink, inverse = norm_factors_of_parts(parts, None, epsilon, WIDTH)
    norms: tl.tuple = ()
    for i in tl.static_range(PARTS):
        norms += (parts[i] * shrink * inverse * weights[i],)
        tl.store(normed + at + i * BN, norms[i], column + i * BN < WIDTH)
    tl.store(peaks + row * STREAMS + index, peak(largest(norms), None))


@triton.jit
def _row_peak(peaks: tl.tensor, row: tl.tensor, STREAMS: tl.constexpr) -> tl.tensor:
    tops: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        tops += (as_float(read(peaks.to(tl.pointer_type(tl.int32)) + row * STREAMS + i)),)
    return largest(tops)


@triton.jit
def _hold(tile: tl.tensor, first: tl.tensor, thread: tl.tensor, G: tl.constexpr, PAIRS: tl.constexpr) -> tl.tuple:
    """A warp's weights, for PAIRS pairs of groups from group `first` on. Groups past the last hold zeros.

    Thread 4g + q has the q-th quarter of each pair, in rows 2g and 2g + 1 of the tile. For each pair there is its place
    in a row, in quads, and for each of its two `mma` the quads of high bytes and then those of low bytes.
    """
    q = thread % 4
    held: tl.tuple = ()
    for pair in tl.static_range(PAIRS):
        wanted = first + 2 * pair + q // 2
        group = tl.minimum(wanted, G - 1)
        at = tile.to(tl.pointer_type(tl.int32)) + (q % 2 * 4 * G + group) * TILE_ROWS + thread // 4 % 8 * 2
        steps: tl.tuple = ()
        for step in tl.static_range(2):
            quads: tl.tuple = ()
            for i in tl.static_range(4):
                rows = stream(at + (i // 2 * 8 + 2 * step + i % 2) * G * TILE_ROWS, 2)
                quads += (tl.where(wanted < G, rows[0], 0), tl.where(wanted < G, rows[1], 0))
            steps += (quads,)
        held += ((group * 8 + q % 2 * 4, steps),)
    return held


@triton.jit
def _source_row(first: tl.tensor, rows: tl.tensor, thread: tl.tensor, FEW: tl.constexpr) -> tl.tensor:
    """The row whose codes a thread gives to `mma`, in a run of eight. With FEW, the run repeats two rows."""
    return tl.minimum(first + thread // 4 % (2 if FEW else 8), rows - 1)


@triton.jit
def _multiply(held: tl.tuple, codes: tl.tuple, thread: tl.tensor, FEW: tl.constexpr) -> tl.tuple:
    """A thread's int64 totals, at their `_place`. For each pair, `codes` has four quads of high bytes and four of low.

    With FEW, four threads get the same four results, so each keeps one.
    """
    sums = ((tl.zeros_like(thread),) * 4,) * 4  # one for each pair of bytes, so that none waits for another
    for pair in tl.static_range(len(held)):
        for step in tl.static_range(2):
            w_high, w_low = held[pair][1][step][:4], held[pair][1][step][4:]
            high, low = codes[pair][0][2 * step : 2 * step + 2], codes[pair][1][2 * step : 2 * step + 2]
            sums = (
                mma(w_high, high, sums[0]),
                mma(w_high, low, sums[1]),
                mma(w_low, high, sums[2]),
                mma(w_low, low, sums[3]),
            )
    totals: tl.tuple = ()
    for i in tl.static_range(4):
        totals += (add_up((sums[0][i], sums[1][i] + sums[2][i], sums[3][i])),)
    if FEW:
        odd = thread % 2 != 0
        totals = (tl.where(thread % 4 < 2, tl.where(odd, totals[1], totals[0]), tl.where(odd, totals[3], totals[2])),)
    return totals


@triton.jit
def _place(result: tl.tensor, FEW: tl.constexpr) -> tl.tuple:
    """The row in its run and the column in its tile of a warp's `result`-th total, counted thread by thread."""
    row = result % 2 if FEW else result // 4 % 4 * 2 + result % 2
    column = result // 2 if FEW else result // 16 * 2 + result // 2 % 2
    return row, column


@triton.jit
def _by_warp(values: tl.tuple, WARPS: tl.constexpr) -> tl.tuple:
    """From each thread's values, a tensor for each warp that has its threads' values in turn."""
    COUNT: tl.constexpr = 32 * len(values)
    parts = (tl.permute(tl.reshape(side_by_side(values), (WARPS, COUNT)), 1, 0),)
    for _ in tl.static_range(halvings(WARPS)):
        halves: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            halves += (tl.split(tl.reshape(parts[i], (COUNT, parts[i].shape[1] // 2, 2))),)
        parts = column_of(halves, 0) + column_of(halves, 1)
    flat: tl.tuple = ()
    for i in tl.static_range(WARPS):
        flat += (tl.reshape(parts[i], (COUNT,)),)
    return flat


@triton.jit
def _wide_quads(words: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Quantize the bits of four f32, as a word of their high bytes and one of their low bytes."""
    raised: tl.tuple = ()
    for i in tl.static_range(4):
        raised += (as_bits(as_float(words[i]) * factor + (ROUNDER + 128)),)  # the low 16 bits are the code + 128
    zero = tl.zeros(factor.shape, tl.int32)
    left, right = pick4(raised[0], raised[1], zero + 0x5140), pick4(raised[2], raised[3], zero + 0x5140)
    high, low = pick4(left, right, zero + 0x7632), pick4(left, right, zero + 0x5410)
    return high, low ^ ~0x7F7F7F7F


@triton.jit(do_not_specialize=["rows"])
def _project_down(
    normed: tl.tensor,
    peaks: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    rows: tl.int32,
    layout: tl.constexpr,
    STREAMS: tl.constexpr,
    WARPS: tl.constexpr,
    PAIRS: tl.constexpr,
    FEW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has one tile of outputs and one part of the groups, whose values it quantizes for itself."""
    start_next(PDL)
    G: tl.constexpr = layout.groups
    tile, part, thread = tl.program_id(0), tl.program_id(1), tl.arange(0, 32 * WARPS)
    held = _hold(weights + tile * layout.size, (part * WARPS + thread // 32) * 2 * PAIRS, thread, G, PAIRS)
    after_wait = wait_for_inputs(PDL)

    for first in range(0, 1 if FEW else rows, 8):
        source = _source_row(first, rows, thread, FEW) + after_wait
        top = _row_peak(peaks, source, STREAMS)
        values: tl.tuple = ()
        for pair in tl.static_range(PAIRS):
            at = normed.to(tl.pointer_type(tl.int32)) + source * G * GROUP + held[pair][0] * 4
            values += ((read4(at), read4(at + 4), read4(at + 8), read4(at + 12)),)
        factor = over(WIDE, top)
        codes: tl.tuple = ()
        for pair in tl.static_range(PAIRS):
            quads: tl.tuple = ()
            for i in tl.static_range(4):
                quads += (_wide_quads(values[pair][i], factor),)
            codes += ((column_of(quads, 0), column_of(quads, 1)),)
        totals = _multiply(held, codes, thread, FEW)
        total = tl.sum(tl.reshape(side_by_side(totals), (WARPS, 32 * len(totals))), 0)
        row, column = _place(tl.arange(0, total.numel), FEW)
        tiles = ((first + row) * tl.num_programs(1) + part) * tl.num_programs(0) + tile
        tl.store(sums + tiles * TILE_ROWS + column, total, first + row < rows)


@triton.jit
def _activate(
    out: tl.tuple,
    rest: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    weights: tl.tensor,
    layout: tl.constexpr,
    STREAMS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    scheme: tl.constexpr = layout.scheme
    PITCH: tl.constexpr = (OUTPUTS + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    row, column = tl.program_id(0), tl.arange(0, BG)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    exponent = row_exponents(weights, tl.minimum(column, OUTPUTS - 1), layout)
    row += wait_for_inputs(PDL)

    total = tl.zeros(column.shape, tl.int64)
    for part in tl.static_range(PARTS):
        total += tl.load(sums + (row * PARTS + part) * PITCH + column, column < OUTPUTS, 0)
    product = scale_back(total, layout.groups, exponent, _row_peak(peaks, row, STREAMS) * (1 / WIDE), scheme)
    tl.store(rest + row * (OUTPUTS - RANK) + column - RANK, product, (column >= RANK) & (column < OUTPUTS))
    store_row(out, tl.where(column < RANK, silu(product * (1 / STREAMS)), 0.0), RANK, FORMS)


@triton.jit(do_not_specialize=["rows"])
def _gate_up(
    x: tl.tuple,
    weights: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    layout: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    FEW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has the same tile of columns in all streams, with a warp for each stream."""
    start_next(PDL)
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    RESULTS: tl.constexpr = 1 if FEW else 4
    thread = tl.arange(0, 32 * STREAMS)
    first_output = thread // 32 * WIDTH + tl.program_id(0) * TILE_ROWS
    held = _hold(weights + first_output // TILE_ROWS * layout.size, 0, thread, G, (G + 1) // 2)
    targets: tl.tuple = ()
    for i in tl.static_range(RESULTS):
        row, column = _place(thread % 32 * RESULTS + i, FEW)
        targets += ((row, first_output + column, row_exponents(weights, first_output + column, layout)),)
    after_wait = wait_for_inputs(PDL)

    for first in range(0, 1 if FEW else rows, 8):
        words = x.wide.to(tl.pointer_type(tl.int32)) + (_source_row(first, rows, thread, FEW) + after_wait) * (16 * G)
        codes: tl.tuple = ()
        for pair in tl.static_range(len(held)):
            codes += ((read4(words + held[pair][0]), read4(words + held[pair][0] + 8 * G)),)
        factors: tl.tuple = ()
        for i in tl.static_range(RESULTS):
            source = tl.minimum(first + targets[i][0], rows - 1)
            value = tl.load(normed + source * STREAMS * WIDTH + targets[i][1])
            factors += ((load_unit(x.units + 2 * source, scheme), value),)
        totals = _multiply(held, codes, thread, FEW)
        denominators: tl.tuple = ()  # all before any division, whose branches would keep them from overlapping
        for i in tl.static_range(RESULTS):
            denominators += (1.0 + exp(-scale_back(totals[i], G, targets[i][2], factors[i][0], scheme)),)
        gated: tl.tuple = ()
        for i in tl.static_range(RESULTS):
            gated += (over(1.0, denominators[i]) * factors[i][1],)
        streams, total = _by_warp(gated, STREAMS), tl.zeros((32 * RESULTS,), tl.float32)
        for i in tl.static_range(STREAMS):
            total += streams[i]
        target, within = _place(tl.arange(0, total.numel), FEW)
        at = out + (first + target) * WIDTH + tl.program_id(0) * TILE_ROWS + within
        tl.store(at, total * (1 / STREAMS), first + target < rows)
