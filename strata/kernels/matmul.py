"""Matrix products for many rows, on int8 tensor cores, decoding the weights on the way."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import sigmoid
from strata.kernels.constants import FINE, GROUP
from strata.kernels.decode import decode_codes, decode_scale, fetch, row_exponents, split_stepped, unpack
from strata.kernels.launch import launch
from strata.kernels.panels import Panel, Routes
from strata.kernels.terms import add_up, load_unit, offset_term, scale_back, term
from strata.ops import Operand


@dataclass(frozen=True, slots=True)
class MatmulTiling:
    """A program takes `rows` activation rows and `outputs` weight rows, a group at a time.

    The default has the 64 rows that Hopper's tensor cores ask for, and one decoding thread for each weight row.
    """

    rows: int = 64
    outputs: int = 128
    warps: int = 4
    stages: int = 3


def matmul(
    x: Operand[Tensor],
    weights: Tensor,
    panel: Panel,
    out: Tensor,
    routes: Routes | None = None,
    tiling: MatmulTiling | None = None,
    *,
    gated: Tensor | None = None,
) -> None:
    """As matvec, but with routes it takes each expert's together, from their lists."""
    rows, experts = len(out), 1 if routes is None else len(weights)
    most = rows if routes is None else len(routes.choices)
    tiling = tiling or MatmulTiling()
    blocks = triton.cdiv(min(4 * triton.cdiv(rows, experts), most), tiling.rows)  # a busier expert's programs loop
    launch(
        _matmul,
        (blocks, triton.cdiv(panel.outputs, tiling.outputs), experts),
        x,
        weights,
        panel.book,
        routes and routes.counts,
        routes and routes.lists,
        gated,
        out,
        most,
        **panel.arguments(x, out),
        BM=tiling.rows,
        BN=tiling.outputs,
        warps=tiling.warps,
        stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tuple,
    weights: tl.tensor,
    book: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    gated: tl.tensor,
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
) -> None:
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    if counts is not None:
        address = tl.load(weights + tl.program_id(2))
        count = tl.where(address == 0, 0, tl.load(counts + tl.program_id(2)))
        base = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16) + offset
    else:
        count, base = rows, weights + offset

    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    row = tl.minimum(column, outputs - 1)
    for first in range(tl.program_id(0) * BM, count, tl.num_programs(0) * BM):
        wanted = first + tl.arange(0, BM)[:, None]
        target = tl.minimum(wanted, count - 1)
        if counts is not None:
            target = tl.load(lists + tl.program_id(2) * rows + target)
        source = (target // SHARE).to(tl.int64)
        exponent = row_exponents(base, row, layout)
        totals = _accumulate(x, source, base, row, exponent, book, layout)
        product = scale_back(add_up(totals), G, exponent, load_unit(x.units + 2 * source, scheme), scheme)
        at, inside = target.to(tl.int64) * pitch + leftmost + column, (column < outputs) & (wanted < count)
        tl.store(out + at, product if gated is None else sigmoid(product) * tl.load(gated + at, inside, 0.0), inside)


@triton.jit
def _accumulate(
    x: tl.tuple,
    source: tl.tensor,
    base: tl.tensor,
    row: tl.tensor,
    exponent: tl.tensor,
    book: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    within = tl.arange(0, GROUP)[None, :]
    zero = tl.zeros((source.shape[0], row.shape[1]), tl.int32)
    totals = (zero,) * (3 if scheme.codes == "wide" else 1)
    ahead = fetch(base, row, 0, layout)
    for group in range(G):
        raw, ahead = ahead, fetch(base, row, tl.minimum(group + 1, G - 1), layout)
        quads = decode_codes(raw, book, layout)
        if scheme.codes == "wide":
            at = x.wide + (2 * source * G + group) * GROUP + within
            high, low, w_high, w_low = tl.load(at), tl.load(at + G * GROUP), unpack(quads[:8]), unpack(quads[8:])
            totals = (
                _dot(w_high, high, totals[0]),
                _dot(w_high, low, _dot(w_low, high, totals[1])),
                _dot(w_low, low, totals[2]),
            )
        else:
            at = source * G + group
            codes, dx = tl.load(x.codes + at * GROUP + within), tl.load(x.scales + at)
            scale = decode_scale(raw, group, exponent, layout, False)
            if scheme.halves:  # with its step, a weight needs two bytes
                stepped = split_stepped(quads, scale)
                exact = _dot(unpack(stepped[8:]), codes, _dot(unpack(stepped[:8]), codes, zero) << 8)
            else:
                w = unpack(quads)
                exact = _dot(w, codes, zero)
                if scheme.fine:
                    exact = _dot(w, tl.load(x.rests + at * GROUP + within), exact * FINE)
            total = totals[0] + term(exact, scale[2], dx, scheme.fine)
            if scheme.offset_reach:
                halves = tl.load(x.sums.to(tl.pointer_type(tl.int32)) + at)
                total += offset_term(halves, decode_scale(raw, group, exponent, layout, True), dx, scheme.halves)
            totals = (total,)
    return totals


@triton.jit
def _dot(weights: tl.tensor, codes: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(codes, tl.trans(weights), total, out_dtype=tl.int32)
