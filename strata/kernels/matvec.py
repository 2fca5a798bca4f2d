"""Matrix products for few rows, on dp4a: bound by reading the weights once."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_float
from strata.kernels.constants import FINE, TILE_ROWS
from strata.kernels.decode import decode_codes, decode_scale, fetch, row_exponents
from strata.kernels.launch import launch, warps_for
from strata.kernels.panels import Panel
from strata.kernels.ptx import dot4, gather, gather4
from strata.kernels.terms import offset_term, scale_back, term
from strata.numerics import power_of_two
from strata.ops import Operand

_BUSY_THREADS = 1 << 17  # about what a large GPU holds at once
_FEW_OUTPUTS = 768


@dataclass(frozen=True, slots=True)
class MatvecTiling:
    """A program takes `rows` activation rows and `outputs` weight rows, `groups` groups at a time."""

    rows: int
    outputs: int
    groups: int
    warps: int

    @classmethod
    def choose(cls, panel: Panel, rows: int, copies: int) -> "MatvecTiling":
        """A small product spreads its groups over threads to cut latency. A large one loops, to cut the reduction."""
        if copies * panel.outputs <= _FEW_OUTPUTS:  # too few programs for a card: each gets less, and L2 the repeats
            if (whole := power_of_two(panel.layout.groups)) <= 128:
                return cls(1, 16, max(whole, 8), warps_for(16 * max(whole, 8), 4))
            return cls(1, 4, min(whole, 512), warps_for(4 * whole, 4)) if rows == 1 else cls(2, 4, 256, 8)
        groups = min(max(power_of_two(panel.layout.groups), 8), 128 if rows == 1 else 64)
        while groups > 16 and copies * panel.outputs * groups // 4 > _BUSY_THREADS:
            groups //= 2
        return cls(min(power_of_two(rows), 8), 16, groups, warps_for(16 * groups, 4))


def matvec(
    x: Operand[Tensor],
    weights: Tensor,
    panel: Panel,
    out: Tensor,
    choices: Tensor | None = None,
    tiling: MatvecTiling | None = None,
) -> None:
    """Write a panel's columns of out [rows, outputs] = x times the weights' transpose. See terms.py for the sum.

    Without choices, `weights` is the matrix's bytes. With int32 choices [routes], it is each expert's int64 address
    (0 skips the route), `out` has a row for each route, and consecutive routes share x's rows equally.
    """
    rows = len(out)
    tiling = tiling or (MatvecTiling.choose(panel, rows, 1) if choices is None else MatvecTiling.choose(panel, 1, rows))
    assert choices is None or tiling.rows == 1
    launch(
        _matvec,
        (triton.cdiv(panel.outputs, tiling.outputs), triton.cdiv(rows, tiling.rows)),
        x,
        weights,
        panel.book,
        choices,
        out,
        rows,
        **panel.arguments(x, out),
        BM=tiling.rows,
        BN=tiling.outputs,
        BG=tiling.groups,
        warps=tiling.warps,
    )


@triton.jit
def _quads(words: tl.tensor) -> tl.tuple:
    return gather4(words) + gather4(words + 4)


@triton.jit
def _dot(w: tl.tuple, x: tl.tuple, total: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(w)):
        total = dot4(w[i], x[i], total)
    return total


@triton.jit(do_not_specialize=["rows", "outputs", "leftmost", "pitch"])
def _matvec(
    x: tl.tuple,
    weights: tl.tensor,
    book: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    offset: tl.tensor,
    leftmost: tl.tensor,
    pitch: tl.tensor,
    layout: tl.constexpr,
    SHARE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BG: tl.constexpr,
) -> None:
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    SUMS: tl.constexpr = 3 if scheme.codes == "wide" else 1
    first = tl.program_id(1) * BM
    if choices is not None:
        address = tl.load(weights + tl.load(choices + first))
        if address == 0:
            return
        base = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16) + offset
    else:
        base = weights + offset

    column = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    row = (
        column
        if BN <= TILE_ROWS
        else tl.minimum(column // TILE_ROWS, (outputs - 1) // TILE_ROWS) * TILE_ROWS + column % TILE_ROWS
    )
    exponent = row_exponents(base, row, layout)
    zero = tl.zeros((BG, BN), tl.int32)
    totals = (zero,) * (BM * SUMS)
    for start in range(0, G, BG):
        # Lanes past the last group read it again, and add nothing.
        wanted = start + tl.arange(0, BG)[:, None]
        group = wanted if G % BG == 0 else tl.minimum(wanted, G - 1)
        raw = fetch(base, row, group, layout)
        w = decode_codes(raw, book, layout)
        updated: tl.tuple = ()
        for m in tl.static_range(BM):
            source = tl.minimum(first + m, rows - 1) // SHARE
            if scheme.codes == "wide":
                words = x.wide.to(tl.pointer_type(tl.int32)) + (2 * source * G + group) * 8
                high, low = _quads(words), _quads(words + G * 8)
                sums = _dot(w[:8], high, zero), _dot(w, low + high, zero), _dot(w[8:], low, zero)
                for i in tl.static_range(3):
                    updated += (totals[3 * m + i] + (sums[i] if G % BG == 0 else tl.where(wanted < G, sums[i], 0)),)
            else:
                at = source * G + group
                codes = _quads(x.codes.to(tl.pointer_type(tl.int32)) + at * 8)
                dx = as_float(gather(x.scales.to(tl.pointer_type(tl.int32)), at))
                dx = dx if G % BG == 0 else tl.where(wanted < G, dx, 0.0)
                scale = decode_scale(raw, group, exponent, layout, False)
                if scheme.halves:
                    exact = _dot(w[:4], codes[:4], zero) * scale[0] + _dot(w[4:], codes[4:], zero) * scale[1]
                else:
                    exact = _dot(w, codes, zero)
                if scheme.fine:
                    exact = _dot(w, _quads(x.rests.to(tl.pointer_type(tl.int32)) + at * 8), exact * FINE)
                total = totals[m] + term(exact, scale[2], dx, scheme.fine)
                if scheme.offset_reach:
                    halves = gather(x.sums.to(tl.pointer_type(tl.int32)), at)
                    total += offset_term(halves, decode_scale(raw, group, exponent, layout, True), dx, scheme.halves)
                updated += (total,)
        totals = updated

    for m in tl.static_range(BM):
        reduced: tl.tuple = ()
        for i in tl.static_range(SUMS):
            reduced += (tl.sum(totals[SUMS * m + i], 0, keep_dims=True),)
        units = x.units + tl.minimum(first + m, rows - 1) // SHARE * 2
        product = scale_back(reduced, (G + BG - 1) // BG * BG, exponent, units, scheme)
        tl.store(
            out + (first + m).to(tl.int64) * pitch + leftmost + column, product, (column < outputs) & (first + m < rows)
        )
