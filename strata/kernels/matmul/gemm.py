"""Matrix products for long steps: the weights are decoded once, and every block of rows reads them as plain bytes.

terms.py defines the sum, whose order is free.
"""

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_bits, as_float, side_by_side
from strata.kernels.constants import FINE, GROUP
from strata.kernels.decode import (
    await_codebook,
    decode_codes,
    decode_scale,
    fetch,
    fetch_codebook,
    row_exponents,
    split_stepped,
)
from strata.kernels.launch import AMD, cdiv, launch, multiprocessors
from strata.kernels.matmul.panels import Panel
from strata.kernels.matmul.terms import add_up, offset_term, store_product, term
from strata.numerics import power_of_two
from strata.ops import PACKED_ROWS, Quantized
from strata.quant.schemes import Scheme

_REGISTERS = 168  # for a thread, so that a multiprocessor holds three programs of four warps
_DECODED_ROWS = 128  # weight rows of one group, for each program. No tiling has more outputs


@dataclass(frozen=True, slots=True)
class GemmTiling:
    """A program takes `rows` activation rows and `outputs` weight rows.

    groups  of wide weights in one iteration of the loop, which must divide a row's. Quantized ones go one by one
    """

    rows: int
    outputs: int
    groups: int
    warps: int
    stages: int

    @classmethod
    def choose(cls, panel: Panel, rows: int, cores: int) -> "GemmTiling":
        """Wide weights need smaller tiles, since they have three sums for each output."""
        groups, scheme = panel.layout.groups, panel.layout.scheme
        if scheme.codes != "wide":  # offsets with halves need three registers for each output
            return cls(64, 32 if scheme.offset_reach and scheme.halves else 128, 1, 4, 4)
        if power_of_two(rows) // 64 * cdiv(panel.outputs, 64) < 2 * cores:
            return cls(64, 32, math.gcd(groups, 4), 4, 3)
        if groups <= 16:  # a short loop starts sooner with small loads
            return cls(64, 64, 1, 4, 4)
        if groups >= 64 and groups % 2 == 0:  # a long one is bound by reading L2, and taller tiles read less
            return cls(128, 64, 2, 8, 3 if AMD else 4)  # RDNA has 64 KB of shared memory
        return cls(64, 64, math.gcd(groups, 2), 4, 3 if groups < 64 else 4)


def decoding_pays(panel: Panel, rows: int, cores: int) -> bool:
    """Whether `gemm` beats `matmul`. For quantized weights its large tiles must come near to filling the GPU."""
    tiling = GemmTiling.choose(panel, rows, cores)
    tiles = power_of_two(rows) // tiling.rows * cdiv(panel.outputs, tiling.outputs)
    return rows > PACKED_ROWS and (panel.layout.scheme.codes == "wide" or tiles >= 2 * cores)


def gemm(
    x: Quantized[Tensor],
    weights: Tensor,
    panel: Panel,
    out: Tensor,
    tiling: GemmTiling | None = None,
    *,
    buffer: Tensor,
    gated: Tensor | None = None,
) -> None:
    """As matvec, without routes. The weights are decoded into the uint8 `buffer`, as many rows at a time as it holds.

    Nothing is allocated: buffers of other sizes among a step's temporaries would fragment their block.
    """
    layout, scheme = panel.layout, panel.layout.scheme
    tiling = tiling or GemmTiling.choose(panel, len(out), multiprocessors(out.device))
    x_scales = x_sums = None
    if scheme.codes != "wide":  # the loop over groups reads the scales of many rows at once, so make them contiguous
        x_scales, buffer = _transposed(x.scales, buffer)
    if scheme.offset_reach:
        x_sums, buffer = _transposed(x.sums.view(torch.int32)[..., 0], buffer)

    planes, factors = 2 if scheme.codes == "wide" or scheme.halves else 1, _scale_planes(scheme)
    most = len(buffer) // (layout.groups * (planes * GROUP.value + 4 * factors) * _DECODED_ROWS) * _DECODED_ROWS
    padded = min(cdiv(panel.outputs, _DECODED_ROWS) * _DECODED_ROWS, most)
    size = layout.groups * planes * padded * GROUP.value
    codes = buffer[:size].view(torch.int8)
    scales = buffer[size : size + layout.groups * factors * padded * 4].view(torch.int32)
    inputs = x, x_scales, x_sums, weights, codes, scales

    for first in range(0, panel.outputs, most):
        outputs, offset = min(panel.outputs - first, most), panel.offset + layout.matrix_bytes(first)
        piece = replace(panel, outputs=outputs, offset=offset, column=panel.column + first)
        grid = cdiv(outputs, _DECODED_ROWS), layout.groups
        launch(
            _decode,
            grid,
            weights,
            panel.codebook,
            codes,
            scales,
            padded,
            outputs,
            offset,
            layout=layout,
            BN=_DECODED_ROWS,
        )
        launch(
            _gemm,
            (cdiv(len(out), tiling.rows) * cdiv(outputs, tiling.outputs),),
            *inputs,
            gated,
            out,
            len(out),
            padded,
            **piece.arguments(x, out),
            tiling=tiling,
            warps=tiling.warps,
            stages=tiling.stages,
            registers=_REGISTERS,
        )


def _transposed(values: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
    """A copy at the start of `buffer`, and the rest of it from an aligned address."""
    copy = buffer[: values.nbytes].view(values.dtype).view(values.T.shape).copy_(values.T)
    return copy, buffer[cdiv(values.nbytes, 128) * 128 :]


@triton.constexpr_function
def _scale_planes(scheme: Scheme) -> int:
    """The scale, then the offset's, then the steps of the offset's halves."""
    if scheme.offset_reach:
        return 4 if scheme.halves else 2
    return 0 if scheme.codes == "wide" else 1


@triton.jit
def _decode(
    weights: tl.tensor,
    codebook: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    padded: tl.tensor,
    outputs: tl.tensor,
    offset: tl.tensor,
    layout: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """codes int8 [groups, planes, padded, 32], the high bytes first; scales int32 [groups, planes, padded]."""
    scheme: tl.constexpr = layout.scheme
    group, column = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    row = tl.minimum(column, outputs - 1)
    stored = fetch(weights + offset, row, group, layout)
    quads = decode_codes(stored, await_codebook(fetch_codebook(codebook, layout), layout), layout)
    if scheme.codes != "wide":
        exponent = row_exponents(weights + offset, row, layout)
        scale = decode_scale(stored, group, exponent, layout, False)
        factors: tl.tuple = (as_bits(scale[2]),)
        if scheme.offset_reach:
            first, second, shift = decode_scale(stored, group, exponent, layout, True)
            factors += (as_bits(shift), first, second)
        for i in tl.static_range(_scale_planes(scheme)):
            tl.store(scales + (group * _scale_planes(scheme) + i) * padded + column, factors[i])
        if scheme.halves:  # times its step, a weight needs two bytes
            quads = split_stepped(quads, scale)
    PLANES: tl.constexpr = len(quads) // 8
    for i in tl.static_range(PLANES):
        at = codes.to(tl.pointer_type(tl.int32)) + (group * PLANES + i).to(tl.int64) * padded * 8
        tl.store(
            at + column[:, None] * 8 + tl.arange(0, 8)[None, :],
            tl.reshape(side_by_side(quads[8 * i : 8 * i + 8]), (BN, 8)),
        )


@triton.jit(do_not_specialize=["rows"])
def _gemm(
    x: tl.tuple,
    x_scales: tl.tensor,
    x_sums: tl.tensor,
    weights: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    gated: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    outputs: tl.tensor,
    offset: tl.tensor,
    first_column: tl.tensor,
    pitch: tl.tensor,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    BM: tl.constexpr = tiling.rows
    BN: tl.constexpr = tiling.outputs
    BG: tl.constexpr = tiling.groups
    # Neighbouring programs share the larger operand's block, and L2 holds all of the smaller.
    down, across, program = tl.cdiv(rows, BM), tl.cdiv(outputs, BN), tl.program_id(0)
    wanted = tl.where(rows < outputs, program % down, program // across) * BM + tl.arange(0, BM)
    column = tl.where(rows < outputs, program // down, program % across) * BN + tl.arange(0, BN)
    row = tl.minimum(wanted, rows - 1)

    if scheme.codes == "wide":
        total = _wide_total(x.wide, codes, row, column, padded, G, BG)
    else:
        total = _code_terms(x, x_scales, codes, scales, row, column, rows, padded, layout)
        if scheme.offset_reach:  # in a loop of their own, since one loop with both runs out of registers
            total = _add_offset_terms(total, x_scales + row, x_sums + row, scales + column, rows, padded, layout)
    matrix, result = (weights + offset, outputs), (out, first_column, pitch)
    store_product(
        x, total, row[:, None], (wanted < rows)[:, None], column[None, :], matrix, gated, result, layout, ROW_USES
    )


@triton.jit
def _wide_total(
    wide: tl.tensor,
    codes: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    padded: tl.tensor,
    G: tl.constexpr,
    BG: tl.constexpr,
) -> tl.tensor:
    k, zero = tl.arange(0, BG * GROUP), tl.zeros((row.numel, column.numel), tl.int32)
    a = wide + row.to(tl.int64)[:, None] * (2 * G * GROUP) + k[None, :]
    b = codes + (k // GROUP * (2 * GROUP) * padded + k % GROUP)[:, None] + column[None, :] * GROUP
    top, middle, bottom = zero, zero, zero
    for _ in range(0, G, BG):
        high, low, w_high, w_low = tl.load(a), tl.load(a + G * GROUP), tl.load(b), tl.load(b + padded * GROUP)
        top = _dot(high, w_high, top)
        middle = _dot(low, w_high, _dot(high, w_low, middle))
        bottom = _dot(low, w_low, bottom)
        a, b = a + BG * GROUP, b + padded * (BG * 2 * GROUP)
    return add_up((top, middle, bottom))


@triton.jit
def _code_terms(
    x: tl.tuple,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    layout: tl.constexpr,
) -> tl.tensor:
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    k, zero = tl.arange(0, GROUP), tl.zeros((row.numel, column.numel), tl.int32)
    at = row.to(tl.int64)[:, None] * (G * GROUP) + k[None, :]
    b, total = codes + k[:, None] + column[None, :] * GROUP, zero
    for group in range(G):
        x_codes, w = tl.load(x.codes + at + group * GROUP), b + group * (2 if scheme.halves else 1) * GROUP * padded
        exact = _dot(x_codes, tl.load(w), zero)
        if scheme.halves:
            exact = _dot(x_codes, tl.load(w + padded * GROUP), exact << 8)
        if scheme.fine:
            exact = _dot(tl.load(x.rests + at + group * GROUP), tl.load(w), exact * FINE)
        dx = tl.load(x_scales + group * rows + row)[:, None]
        dw = as_float(tl.load(scales + group * _scale_planes(scheme) * padded + column))[None, :]
        total += term(exact, dw, dx, scheme.fine)
    return total


@triton.jit
def _add_offset_terms(
    total: tl.tensor,
    x_scales: tl.tensor,
    x_sums: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    layout: tl.constexpr,
) -> tl.tensor:
    scheme: tl.constexpr = layout.scheme
    ahead = tl.load(scales + padded), tl.load(x_sums), tl.load(x_scales)
    for group in tl.range(layout.groups, num_stages=1, loop_unroll_factor=2):
        loaded, following = ahead, tl.minimum(group + 1, layout.groups - 1)
        ahead = (
            tl.load(scales + padded * (following * _scale_planes(scheme) + 1)),
            tl.load(x_sums + rows * following),
            tl.load(x_scales + rows * following),
        )
        factors = scales + padded * (group * _scale_planes(scheme) + 1)
        shift = as_float(loaded[0])[None, :]
        steps = (shift, shift, shift)  # only the last counts without halves
        if scheme.halves:
            steps = tl.load(factors + padded)[None, :], tl.load(factors + 2 * padded)[None, :], shift
        sums, dx = loaded[1][:, None], loaded[2][:, None]
        total += offset_term(sums, steps, dx, scheme.halves)
    return total


@triton.jit
def _dot(codes: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(codes, weights, total, out_dtype=tl.int32)
