"""The kernels that end in quantized activations. A program holds one row, in groups of 32.

The norms' sums are int64, and streams are added in order, so nothing depends on the tile or on other rows.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import (
    activate,
    binade,
    largest,
    norm_factors,
    norm_factors_of_parts,
    over,
    over_binade,
    peak,
    quantize,
    rounded,
    sigmoid,
    silu,
    split_bytes,
)
from strata.kernels.constants import FINE, GROUP, NARROW, WIDE
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.pdl import start_next, wait_for_inputs
from strata.ops import Activation, Quantized
from strata.quant import schemes

_STREAM_TILE = 2048
_SPLIT_ROWS, _SPLIT_GROUPS = 32, 16  # up to so many rows the GPU has idle cores, so a program stores so many groups


@dataclass(frozen=True, slots=True)
class Forms:
    """The fields of `Quantized` that some matrix reads: codes with their scales and sums, rests, and wide codes.

    The others are left without columns.
    """

    narrow: bool = True
    fine: bool = True
    wide: bool = True

    @classmethod
    def read_by(cls, used: set[schemes.Scheme]) -> "Forms":
        narrow = used - {schemes.WIDE}
        return cls(narrow=bool(narrow), fine=any(scheme.fine for scheme in narrow), wide=schemes.WIDE in used)


EVERY_FORM = Forms()


def quantize_activations(x: Tensor, forms: Forms = EVERY_FORM) -> Quantized[Tensor]:
    """From f32 [rows, width]."""
    (rows, width), groups = x.shape, numerics.whole_groups(x.shape[1])
    out, tile = allocate(x, width, forms), numerics.power_of_two(groups)
    if rows <= _SPLIT_ROWS and groups <= 16 * _SPLIT_GROUPS:
        tile = min(tile, _SPLIT_GROUPS)
    warps = warps_for(tile * numerics.GROUP, 4)
    launch(_quantize, (rows, cdiv(groups, tile)), out, x, WIDTH=width, FORMS=forms, BG=tile, warps=warps)
    return out


def glu(
    gate_up: Tensor,
    activation: Activation,
    forms: Forms = EVERY_FORM,
    biases: Tensor | None = None,
    choices: Tensor | None = None,
) -> Quantized[Tensor]:
    """The activation of f32 [rows, 2 * width]. With `biases` [experts, 2 * width], row i first gets that of choices[i].

    The launch before this one must not have written the choices.
    """
    return _produce(_glu, gate_up, gate_up.shape[1] // 2, forms, biases, choices, activation)


def gate_heads(x: Tensor, logits: Tensor, forms: Forms = EVERY_FORM) -> Quantized[Tensor]:
    """x times the sigmoid of logits [rows, heads, head width], which neither of the last two launches writes."""
    return _produce(_gate_heads, x, x.shape[1], forms, logits, *logits.stride()[:2], logits.shape[2])


def add_norm(
    x: Tensor | None, y: Tensor, scale: float, norm_weight: Tensor, epsilon: float, forms: Forms = EVERY_FORM
) -> tuple[Tensor, Quantized[Tensor]]:
    """x + y * scale, and its RMS norm."""
    total = torch.empty_like(y)
    return total, _produce(_add_norm, y, y.shape[1], forms, x, total, norm_weight, scale, epsilon)


def sandwich_norm(
    x: Tensor,
    outputs: tuple[Tensor, ...],
    branch_weights: tuple[Tensor, ...],
    output_weight: Tensor,
    scale: float,
    norm_weights: tuple[Tensor, ...],
    epsilon: float,
    forms: Forms,
) -> tuple[Tensor, tuple[Quantized[Tensor], ...]]:
    """As `Ops.sandwich_norm`. A row has a program for each of the `norm_weights`, which run side by side."""
    total, width = torch.empty_like(x), x.shape[1]
    outs = tuple(allocate(x, width, forms) for _ in norm_weights)
    tile = numerics.power_of_two(numerics.whole_groups(width))
    arguments = outs, total, x, outputs, branch_weights or None, output_weight, norm_weights, scale, epsilon
    warps = warps_for(tile * numerics.GROUP, 4)
    launch(_sandwich_norm, (len(x), len(outs)), *arguments, WIDTH=width, FORMS=forms, BG=tile, warps=warps)
    return total, outs


def inject_norm(
    x: Tensor, update: tuple[Tensor, Tensor] | None, weight: Tensor, epsilon: float, streams: int, forms: Forms
) -> tuple[Tensor, Tensor, Quantized[Tensor]]:
    """As `Ops.inject_norm`. With an update, the launch before this one must have written neither x nor the logits."""
    y, logits = update or (None, None)
    total, normed, out = torch.empty_like(x) if update else x, torch.empty_like(x), allocate(x, x.shape[1], forms)
    width, tall = x.shape[1] // streams, numerics.power_of_two(streams)
    wide, pitch = min(_STREAM_TILE // tall, numerics.power_of_two(width)), 0 if logits is None else logits.stride(0)
    shape = {"PITCH": pitch, "WIDTH": width, "STREAMS": streams, "BS": tall, "BN": wide}
    arguments = out, x, y, logits, total, normed, weight, epsilon
    launch(_inject_norm, (len(x),), *arguments, **shape, FORMS=forms, warps=warps_for(tall * wide, 4))
    return total, normed, out


def scaled_silu(x: Tensor, scale: float, forms: Forms) -> Quantized[Tensor]:
    """silu(x * scale). x may be a slice of wider rows."""
    return _produce(_scaled_silu, x, x.shape[1], forms, x.stride(0), scale)


def mean_of_streams(x: Tensor, streams: int, forms: Forms) -> Quantized[Tensor]:
    """Order: from +0, add streams 0, 1, ..."""
    return _produce(_mean_of_streams, x, x.shape[1] // streams, forms, streams)


def allocate(source: Tensor, width: int, forms: Forms) -> Quantized[Tensor]:
    """Room for as many rows as `source` has."""
    rows, groups = len(source), numerics.whole_groups(width)
    narrow, fine, wide = (groups if wanted else 0 for wanted in (forms.narrow, forms.fine, forms.wide))
    return Quantized(
        codes=source.new_empty((rows, narrow * numerics.GROUP), dtype=torch.int8),
        rests=source.new_empty((rows, fine * numerics.GROUP), dtype=torch.int8),
        scales=source.new_empty((rows, narrow)),
        sums=source.new_empty((rows, narrow, 2), dtype=torch.int16),
        wide=source.new_empty((rows, 2, wide * numerics.GROUP), dtype=torch.int8),
        units=source.new_empty((rows, 2)),
    )


def _produce(kernel: Any, source: Tensor, width: int, forms: Forms, *args: object) -> Quantized[Tensor]:
    out, tile = allocate(source, width, forms), numerics.power_of_two(numerics.whole_groups(width))
    warps = warps_for(tile * numerics.GROUP, 4)
    launch(kernel, (len(source),), out, source, *args, WIDTH=width, FORMS=forms, BG=tile, warps=warps)
    return out


@triton.jit
def _row_tile(WIDTH: tl.constexpr, BG: tl.constexpr) -> tl.tuple:
    """The program's row, its columns as [groups, 32], and which of them exist."""
    column = tl.arange(0, BG)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.program_id(0).to(tl.int64), column, column < WIDTH


@triton.jit
def _store_groups(
    out: tl.tuple,
    x: tl.tensor,
    top: tl.tensor,
    group: tl.tensor,
    real: tl.tensor,
    G: tl.constexpr,
    FORMS: tl.constexpr,
) -> None:
    """x is [groups, 32], `top` the peak of its whole row, and `group` and `real` [groups, 1]."""
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)[None, :]
    column = group * GROUP + within
    if FORMS.narrow:
        tops = peak(x, 1)
        codes, steps = quantize(x, tops, NARROW)
        # Two int16 in a word. The bias stops a negative first sum from borrowing from the second.
        sums = tl.sum(tl.where(within < GROUP // 2, codes, codes << 16), 1, keep_dims=True) + 0x8000 ^ 0x8000
        tl.store(out.codes + row * G * GROUP + column, codes.to(tl.int8), real)
        tl.store(out.scales + row * G + group, steps * over_binade(top), real)
        tl.store(out.sums.to(tl.pointer_type(tl.int32)) + row * G + group, sums, real)
        if FORMS.fine:
            rests = rounded((x * over(NARROW, tops) - codes.to(tl.float32)) * FINE)
            tl.store(out.rests + row * G * GROUP + column, rests.to(tl.int8), real)
    if FORMS.wide:
        high, low = split_bytes(quantize(x, top, WIDE)[0])
        tl.store(out.wide + 2 * row * G * GROUP + column, high, real)
        tl.store(out.wide + (2 * row + 1) * G * GROUP + column, low, real)


@triton.jit
def _store_units(out: tl.tuple, top: tl.tensor) -> None:
    tl.store(out.units + 2 * tl.program_id(0), binade(top))
    tl.store(out.units + 2 * tl.program_id(0) + 1, top * (1 / WIDE))


@triton.jit
def store_row(out: tl.tuple, x: tl.tensor, WIDTH: tl.constexpr, FORMS: tl.constexpr) -> None:
    """Quantize the program's row, which x holds as [groups, 32] with zeros for padding."""
    G: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group, top = tl.arange(0, x.shape[0])[:, None], peak(peak(x, 1), None)
    _store_groups(out, x, top, group, group < G, G, FORMS)
    _store_units(out, top)


@triton.jit
def _quantize(
    out: tl.tuple, x: tl.tensor, WIDTH: tl.constexpr, FORMS: tl.constexpr, BG: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Each of a row's programs finds the whole row's peak, and stores BG of its groups."""
    start_next(PDL)
    G: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    row, column, _ = _row_tile(WIDTH, BG)
    first = tl.program_id(1) * BG if BG < G else 0
    wait_for_inputs(PDL)
    values = tl.load(x + row * WIDTH + first * GROUP + column, first * GROUP + column < WIDTH, 0.0)
    parts: tl.tuple = (values,)
    for start in tl.static_range(0, WIDTH if BG < G else 0, BG * GROUP):
        parts += (tl.load(x + row * WIDTH + start + column, start + column < WIDTH, 0.0),)
    group, top = first + tl.arange(0, BG)[:, None], peak(largest(parts), None)
    _store_groups(out, values, top, group, group < G, G, FORMS)
    _store_units(out, top)


@triton.jit
def _glu(
    out: tl.tuple,
    gate_up: tl.tensor,
    biases: tl.tensor,
    choices: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    row, column, inside = _row_tile(WIDTH, BG)
    gates = gate_up + 2 * row * WIDTH + column
    if biases is not None:
        expert = tl.maximum(tl.load(choices + row, cache_modifier=".cg"), 0)  # a row of padding has -1
        gate_bias = tl.load(biases + 2 * expert * WIDTH + column, inside, 0.0)
        up_bias = tl.load(biases + (2 * expert + 1) * WIDTH + column, inside, 0.0)
    wait_for_inputs(PDL)
    gate, up = tl.load(gates, inside, 0.0), tl.load(gates + WIDTH, inside, 0.0)
    if biases is not None:
        gate += gate_bias
        up += up_bias
    store_row(out, activate(gate, up, ACTIVATION), WIDTH, FORMS)


@triton.jit
def _gate_heads(
    out: tl.tuple,
    x: tl.tensor,
    logits: tl.tensor,
    PITCH: tl.constexpr,
    HEAD_PITCH: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    row, column, inside = _row_tile(WIDTH, BG)
    at = logits + row * PITCH + column // HEAD * HEAD_PITCH + column % HEAD
    gate = sigmoid(tl.load(at, inside, 0.0, cache_modifier=".cg"))
    wait_for_inputs(PDL)
    store_row(out, tl.load(x + row * WIDTH + column, inside, 0.0) * gate, WIDTH, FORMS)


@triton.jit
def _add_norm(
    out: tl.tuple,
    y: tl.tensor,
    x: tl.tensor,
    totals: tl.tensor,
    norm_weight: tl.tensor,
    scale: tl.float32,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    row, column, inside = _row_tile(WIDTH, BG)
    weight = tl.load(norm_weight + column, inside, 0.0)
    wait_for_inputs(PDL)
    total = tl.load(y + row * WIDTH + column, inside, 0.0) * scale
    if x is not None:
        total += tl.load(x + row * WIDTH + column, inside, 0.0)
    tl.store(totals + row * WIDTH + column, total, inside)
    store_row(out, _normed(total, weight, epsilon, WIDTH), WIDTH, FORMS)


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, epsilon: tl.float32, WIDTH: tl.constexpr) -> tl.tensor:
    shrink, inverse = norm_factors(x, None, epsilon, WIDTH)
    return x * shrink * inverse * weight


@triton.jit
def _sandwich_norm(
    outs: tl.tuple,
    totals: tl.tensor,
    x: tl.tensor,
    outputs: tl.tuple,
    branch_weights: tl.tuple,
    output_weight: tl.tensor,
    norm_weights: tl.tuple,
    scale: tl.float32,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    row, column, inside = _row_tile(WIDTH, BG)
    at, reader = row * WIDTH + column, tl.program_id(1)
    out, norm_weight = outs[0], norm_weights[0]
    for i in tl.static_range(1, len(outs)):
        if reader == i:
            out, norm_weight = outs[i], norm_weights[i]
    weight, update_weight = tl.load(norm_weight + column, inside, 0.0), tl.load(output_weight + column, inside, 0.0)
    if branch_weights is not None:
        first_weight = tl.load(branch_weights[0] + column, inside, 0.0)
        second_weight = tl.load(branch_weights[1] + column, inside, 0.0)
    wait_for_inputs(PDL)

    residual, y = tl.load(x + at, inside, 0.0), tl.load(outputs[0] + at, inside, 0.0)
    if branch_weights is not None:
        second = tl.load(outputs[1] + at, inside, 0.0)
        y = _normed(y, first_weight, epsilon, WIDTH) + _normed(second, second_weight, epsilon, WIDTH)
    total = (residual + _normed(y, update_weight, epsilon, WIDTH)) * scale
    tl.store(totals + at, total, inside & (reader == 0))
    store_row(out, _normed(total, weight, epsilon, WIDTH), WIDTH, FORMS)


@triton.jit
def _inject_norm(
    out: tl.tuple,
    x: tl.tensor,
    y: tl.tensor,
    logits: tl.tensor,
    totals: tl.tensor,
    normed: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.float32,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    FORMS: tl.constexpr,
    BS: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The row is held as parts of [streams, BN], so that little of it is padding. A stream is whole groups."""
    start_next(PDL)
    PARTS: tl.constexpr = (WIDTH + BN - 1) // BN
    row, stream, column = tl.program_id(0).to(tl.int64), tl.arange(0, BS)[:, None], tl.arange(0, BN)[None, :]
    at, start = stream * WIDTH + column, row * STREAMS * WIDTH
    inside: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(PARTS):
        inside += ((stream < STREAMS) & (column + i * BN < WIDTH),)
        weights += (tl.load(norm_weight + at + i * BN, inside[i], 0.0),)
    if y is None:
        wait_for_inputs(PDL)
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS):
        parts += (tl.load(x + start + at + i * BN, inside[i], 0.0, cache_modifier=".cg"),)
    if y is not None:
        logit = tl.load(logits + row * PITCH + tl.minimum(stream, STREAMS - 1), cache_modifier=".cg")
        share = sigmoid(logit * (1 / STREAMS)) * 2.0
        wait_for_inputs(PDL)
        sums: tl.tuple = ()
        for i in tl.static_range(PARTS):
            sums += (parts[i] + share * tl.load(y + row * WIDTH + stream * 0 + column + i * BN, inside[i], 0.0),)
        parts = sums

    shrink, inverse = norm_factors_of_parts(parts, 1, epsilon, WIDTH)
    norms: tl.tuple = ()
    for i in tl.static_range(PARTS):
        norms += (parts[i] * shrink * inverse * weights[i],)
    top, index = peak(largest(norms), None), tl.arange(0, BS * BN // GROUP)[:, None]
    for i in tl.static_range(PARTS):
        owner, group = index // (BN // GROUP), index % (BN // GROUP) + i * BN // GROUP
        real, grouped = (owner < STREAMS) & (group < WIDTH // GROUP), tl.reshape(norms[i], (BS * BN // GROUP, GROUP))
        _store_groups(out, grouped, top, owner * (WIDTH // GROUP) + group, real, STREAMS * WIDTH // GROUP, FORMS)
        tl.store(normed + start + at + i * BN, norms[i], inside[i])
        if y is not None:
            tl.store(totals + start + at + i * BN, parts[i], inside[i])
    _store_units(out, top)


@triton.jit
def _scaled_silu(
    out: tl.tuple,
    x: tl.tensor,
    PITCH: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    row, column, inside = _row_tile(WIDTH, BG)
    wait_for_inputs(PDL)
    store_row(out, silu(tl.load(x + row * PITCH + column, inside, 0.0) * SCALE), WIDTH, FORMS)


@triton.jit
def _mean_of_streams(
    out: tl.tuple,
    x: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    row, column, inside = _row_tile(WIDTH, BG)
    wait_for_inputs(PDL)
    total = tl.zeros(column.shape, tl.float32)
    for stream in tl.static_range(STREAMS):
        total += tl.load(x + (row * STREAMS + stream) * WIDTH + column, inside, 0.0)
    store_row(out, total * (1 / STREAMS), WIDTH, FORMS)
