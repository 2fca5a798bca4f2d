"""Matrix products for few rows, on dp4a: bound by reading the weights once."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_float, side_by_side, sigmoid
from strata.kernels.constants import FINE, TILE_ROWS
from strata.kernels.decode import (
    await_codebook,
    decode_codes,
    decode_scale,
    fetch,
    fetch_codebook,
    row_exponents,
    split_runs,
)
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.matmul.panels import Panel, Routes
from strata.kernels.matmul.terms import add_up, load_unit, offset_term, scale_back, term
from strata.kernels.pdl import wait_before_exit, wait_for_inputs, wait_unless_beside
from strata.kernels.ptx import dot4, read, read4
from strata.numerics import power_of_two
from strata.ops import Quantized

MATVEC_ROWS = 8  # for more rows, the tensor cores are faster
_BUSY_THREADS, _ENOUGH_THREADS = 1 << 17, 40_000  # about what a large GPU holds at once, and what fills its memory bus
_FEW_OUTPUTS = 768


@dataclass(frozen=True, slots=True)
class MatvecTiling:
    """A program takes `rows` activation rows and `outputs` weight rows, `groups` groups at a time.

    outputs    at most a tile's rows, or else a divisor of the panel's
    lookahead  load the next weights before the arithmetic on these, at the cost of registers
    registers  for a thread. Left to itself, the assembler saves registers by loading too late
    """

    rows: int
    outputs: int
    groups: int
    warps: int
    lookahead: bool = False
    registers: int | None = None

    @classmethod
    def choose(cls, panel: Panel, rows: int, copies: int) -> "MatvecTiling":
        """A small product spreads its groups over threads to cut latency. A large one loops, to cut the reduction."""
        wide = panel.layout.scheme.codes == "wide"
        count, whole, rows = panel.layout.groups, power_of_two(panel.layout.groups), power_of_two(rows)
        if copies * panel.outputs <= _FEW_OUTPUTS:  # too few programs to fill a GPU, so make them smaller
            if whole <= 128:
                return cls(1 if wide else min(rows, 4), 8, max(whole, 16), warps_for(8 * max(whole, 16), 4))
            return (
                cls(1, 4, min(whole, 512), warps_for(4 * whole, 4))
                if rows == 1
                else cls(2 if rows > 4 else 1, 16, 128, 16)
            )
        if rows > 1 and whole <= 16:  # with such short rows, the sum across threads would be most of the time
            return cls(2, 16, 4, 2) if rows <= 4 else cls(4, 16, 2, 1)

        def threads(groups: int) -> int:
            return copies * -(-rows // 4) * panel.outputs * groups // 4

        groups = min(max(whole, 8), 64)
        most = _BUSY_THREADS // min(max(rows, 2), 3)  # more registers, fewer threads
        while groups > (16 if whole > 32 else 8) and (
            threads(groups) > most or (-count % groups > count // 4 and threads(groups // 2) >= _ENOUGH_THREADS)
        ):
            groups //= 2
        outputs = 8 if groups == 64 else 16  # with few tiles, halves of them share out more evenly
        warps, one_wave = warps_for(outputs * groups, 4), threads(groups) <= most
        if rows > 1 or wide or (copies == 1 and not one_wave):
            return cls(min(rows, 4), outputs, groups, warps)
        if copies == 1:
            return cls(1, outputs, groups, warps, registers=128)
        if not one_wave:  # few registers let more programs hide each other's waits
            if whole <= 32 and panel.outputs % 32 == 0:  # a program's start and end would outweigh such short rows
                return cls(1, 32, 4, 1, registers=80)
            return cls(1, outputs, groups, warps, registers=80)
        # All programs wait for their loads at the same time, so they look ahead.
        if groups == 16:  # a warp would spend too long decoding
            return cls(1, outputs, groups, 2 * warps, lookahead=True, registers=72)
        return cls(1, outputs, groups, warps, lookahead=True, registers=128)


def matvec(
    x: Quantized[Tensor],
    weights: Tensor,
    panel: Panel,
    out: Tensor,
    routes: Routes | None = None,
    tiling: MatvecTiling | None = None,
    *,
    bias: Tensor | None = None,
    gated: Tensor | None = None,
    beside: bool = False,
    routes_ready: bool = False,
) -> None:
    """Write a panel's columns of out [rows, outputs] = x times the weights' transpose. See terms.py for the sum.

    Without routes, `weights` is the matrix's bytes. With them, it is each expert's int64 address (0 skips the route, as
    a choice of -1 does), `out` has a row for each route, and consecutive routes share x's rows equally. Two routes that
    are partners take one program, which decodes their expert once.

    bias          [columns of out], which is added to the products
    gated         shaped as `out`, which then gets these values times the products' sigmoids
    beside        the launch before this one is for another panel of the same product (see kernels/pdl.py)
    routes_ready  the launch before this one wrote neither the choices nor the experts
    """
    rows = len(out)
    tiling = tiling or (MatvecTiling.choose(panel, rows, 1) if routes is None else MatvecTiling.choose(panel, 1, rows))
    assert routes is None or tiling.rows == 1
    assert tiling.outputs <= TILE_ROWS or panel.outputs % tiling.outputs == 0
    launch(
        _matvec,
        (cdiv(rows, tiling.rows), cdiv(panel.outputs, tiling.outputs)),  # neighbours share weights in L2
        x,
        weights,
        panel.codebook,
        routes and routes.choices,
        routes and routes.partners,
        bias,
        gated,
        out,
        rows,
        int(beside),
        int(beside or routes_ready),
        **panel.arguments(x, out),
        tiling=tiling,
        READ_ONCE=len(out if routes is None else routes.choices) == 1,
        warps=tiling.warps,
        registers=tiling.registers,
    )


@triton.jit
def _quads(words: tl.tensor) -> tl.tuple:
    return read4(words) + read4(words + 4)


@triton.jit
def _dot(w: tl.tuple, x: tl.tuple, total: tl.tensor, UNSIGNED: tl.constexpr = False) -> tl.tensor:
    for i in tl.static_range(len(w)):
        total = dot4(w[i], x[i], total, UNSIGNED)
    return total


@triton.jit
def _groups(start: tl.tensor, G: tl.constexpr, BG: tl.constexpr) -> tl.tuple:
    """Lanes past the last group read it again, and must add nothing."""
    wanted = start + tl.arange(0, BG)[:, None]
    return wanted if G % BG == 0 else tl.minimum(wanted, G - 1), wanted < G


@triton.jit(do_not_specialize=["rows", "beside", "routes_ready", "outputs", "first_column", "pitch"])
def _matvec(
    x: tl.tuple,
    weights: tl.tensor,
    codebook: tl.tensor,
    choices: tl.tensor,
    partners: tl.tensor,
    bias: tl.tensor,
    gated: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    beside: tl.tensor,
    routes_ready: tl.tensor,
    outputs: tl.tensor,
    offset: tl.tensor,
    first_column: tl.tensor,
    pitch: tl.tensor,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
    tiling: tl.constexpr,
    READ_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It starts to load its weights before it waits for the activations.

    READ_ONCE  no other program needs the same weights, so they are the first to leave the caches
    """
    first, partner = tl.program_id(0) * tiling.rows, 0
    if choices is not None:
        if routes_ready == 0:
            wait_for_inputs(PDL)
        expert = tl.load(choices + first, cache_modifier=".cg")
        if partners is not None:
            partner = tl.load(partners + first, cache_modifier=".cg")
        address = tl.load(weights + expert, (expert >= 0) & (partner >= 0), 0, cache_modifier=".cg")
        if address == 0:
            wait_unless_beside(beside != 0, PDL)
            wait_before_exit(PDL)
            return
        base = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16) + offset
    else:
        base = weights + offset

    matrix, result = (base, fetch_codebook(codebook, layout), outputs), (out, first_column, pitch)
    if partners is not None and partner > 0:
        pair = first, partner - first, rows
        _multiply(x, matrix, pair, bias, gated, result, beside, layout, ROW_USES, tiling, 2, READ_ONCE, PDL)
    else:
        block = first, 1, rows
        _multiply(x, matrix, block, bias, gated, result, beside, layout, ROW_USES, tiling, tiling.rows, READ_ONCE, PDL)
    wait_before_exit(PDL)


@triton.jit
def _multiply(
    x: tl.tuple,
    matrix: tl.tuple,
    block: tl.tuple,
    bias: tl.tensor,
    gated: tl.tensor,
    result: tl.tuple,
    beside: tl.tensor,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
    tiling: tl.constexpr,
    BM: tl.constexpr,
    READ_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program's columns of BM rows of the product. `block` is the first, their spacing, and where all rows end."""
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    SUMS: tl.constexpr = 3 if scheme.codes == "wide" else 1
    BN: tl.constexpr = tiling.outputs
    BG: tl.constexpr = tiling.groups
    AHEAD: tl.constexpr = 1 if tiling.lookahead and BG < G else 0
    RUN: tl.constexpr = max(min(BG * BN // (32 * tiling.warps), 4), 1)  # neighbouring weight rows of one thread
    base, book, outputs = matrix
    first, spacing, rows = block
    out, first_column, pitch = result
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    runs = tl.program_id(1) * (BN // RUN) + tl.arange(0, BN // RUN)[None, :]
    exponent = row_exponents(base, column, layout)
    fetched: tl.tuple = ()
    for i in tl.static_range(1 + AHEAD):
        fetched += (fetch(base, column, _groups(i * BG, G, BG)[0], layout, READ_ONCE, runs),)
    shift = None if bias is None else tl.load(bias + first_column + column, column < outputs, 0.0)
    book = await_codebook(book, layout)
    after_wait = wait_unless_beside(beside != 0, PDL)

    totals = (tl.zeros((BG, BN), tl.int32),) * (BM * SUMS)
    for start in range(0, G, BG):
        # This always holds. Without a branch here, the assembler scatters the loads that follow among the arithmetic.
        # A lookahead's loads are early enough anywhere, so for it the compiler drops the branch.
        if (start + beside >= 0) | tiling.lookahead:
            block_rows = first, spacing, rows, after_wait
            totals = _add_groups(totals, x, block_rows, fetched[0], book, exponent, start, layout, ROW_USES, BG)
        last, following = fetched[AHEAD], start + (1 + AHEAD) * BG
        if following < G:
            last = fetch(base, column, _groups(following, G, BG)[0], layout, READ_ONCE, runs)
        fetched = (fetched[1], last) if AHEAD else (last,)

    target = first + tl.arange(0, BM)[None, :] * spacing
    column, exponent = tl.reshape(column, (BN, 1)), tl.reshape(exponent, (BN, 1))
    at, inside = target.to(tl.int64) * pitch + first_column + column, (column < outputs) & (target < rows)
    unit = load_unit(x.units + tl.minimum(target, rows - 1) // ROW_USES * 2, scheme)
    value = None if gated is None else tl.load(gated + at, inside, 0.0)
    whole: tl.tuple = ()
    for m in tl.static_range(BM):
        whole += (add_up(totals[SUMS * m : SUMS * m + SUMS]),)
    total = tl.sum(tl.reshape(side_by_side(whole), (BG, BN, BM)), 0)
    product = scale_back(total, (G + BG - 1) // BG * BG, exponent, unit, scheme)
    if bias is not None:
        product += tl.reshape(shift, (BN, 1))
    tl.store(out + at, product if gated is None else sigmoid(product) * value, inside)


@triton.jit
def _add_groups(
    totals: tl.tuple,
    x: tl.tuple,
    block: tl.tuple,
    stored: tl.tuple,
    book: tl.tuple,
    exponent: tl.tensor,
    start: tl.tensor,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
    BG: tl.constexpr,
) -> tl.tuple:
    """`totals` [groups, outputs] after the groups from `start` on. A row has one, or three for wide weights."""
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    first, spacing, rows, after_wait = block
    group, real = _groups(start, G, BG)
    zero = tl.zeros(totals[0].shape, tl.int32)
    raw = split_runs(stored, layout)
    w = decode_codes(raw, book, layout, False)
    updated: tl.tuple = ()
    for m in tl.static_range(len(totals) // (3 if scheme.codes == "wide" else 1)):
        source = tl.minimum(first + m * spacing, rows - 1) // ROW_USES + after_wait
        if scheme.codes == "wide":
            words = x.wide.to(tl.pointer_type(tl.int32)) + (2 * source * G + group) * 8
            high, low = _quads(words), _quads(words + G * 8)
            sums = _dot(w[:8], high, zero), _dot(w, low + high, zero), _dot(w[8:], low, zero)
            for i in tl.static_range(3):
                updated += (totals[3 * m + i] + (sums[i] if G % BG == 0 else tl.where(real, sums[i], 0)),)
        else:
            at = source * G + group
            codes = _quads(x.codes.to(tl.pointer_type(tl.int32)) + at * 8)
            dx = as_float(read(x.scales.to(tl.pointer_type(tl.int32)) + at))
            dx = dx if G % BG == 0 else tl.where(real, dx, 0.0)
            scale = decode_scale(raw, group, exponent, layout, False)
            halves = read(x.sums.to(tl.pointer_type(tl.int32)) + at)
            # The codes' zero comes off once for all of a thread's weight rows, through the activations' sums.
            left, right = (halves << 16 >> 16) * -scheme.zero, (halves >> 16) * -scheme.zero
            if scheme.halves:
                exact = _dot(w[:4], codes[:4], zero + left) * scale[0] + _dot(w[4:], codes[4:], zero + right) * scale[1]
            else:
                exact = _dot(w, codes, zero + (left + right), scheme.codes == "levels")
            if scheme.fine:
                exact = _dot(w, _quads(x.rests.to(tl.pointer_type(tl.int32)) + at * 8), exact * FINE)
            total = totals[m] + term(exact, scale[2], dx, scheme.fine)
            if scheme.offset_reach:
                total += offset_term(halves, decode_scale(raw, group, exponent, layout, True), dx, scheme.halves)
            updated += (total,)
    return updated
