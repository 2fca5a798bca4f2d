"""Matrix products for many rows, on int8 tensor cores.

A warp is the unit of work. Its threads decode weights straight into the registers that the tensor cores read, and use
them for up to eight runs of eight activation rows. So every tensor in the loop has one element for each thread, and a
tuple of tensors is a thread's registers: see `ptx.mma`. terms.py defines the sum, whose order is free.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import column_of, halvings, side_by_side
from strata.kernels.constants import FINE, GROUP, TILE_ROWS
from strata.kernels.decode import (
    await_codebook,
    decode_quarter,
    decode_scale,
    fetch_codebook,
    fetch_quarters,
    quads_adjoin,
    thread_exponents,
)
from strata.kernels.launch import cdiv, launch, multiprocessors
from strata.kernels.matmul.fragments import arrange, fragment_words, load_fragments
from strata.kernels.matmul.panels import BLOCK_WORDS, Panel, Routes
from strata.kernels.matmul.terms import add_up, offset_term, store_product, term
from strata.kernels.pdl import wait_before_exit, wait_for_inputs, wait_unless_beside
from strata.kernels.ptx import mma
from strata.numerics import power_of_two
from strata.ops import Quantized

# A warp's activation rows and weight rows, from the fastest on a large product to the one that makes most programs.
# Quantized weights must be decoded again for each block of rows, but wide ones must be read again, which costs more.
_QUANTIZED_TILES = (32, 32), (16, 32)
_WIDE_TILES = (32, 32), (16, 16), (8, 16)
_LONG_GROUPS = 64  # in a row, from which it pays to split them among four warps
_BUSY_WARPS = 9  # on one multiprocessor, to hide the latency of loads


@dataclass(frozen=True, slots=True)
class MatmulTiling:
    """A warp takes `rows` activation rows (a power of two from 8 to 64, or 24) and `outputs` weight rows (16 or 32).

    output_warps  of a program, which share its activations
    group_warps   of a program, which split the groups of the same weight rows
    unroll        groups in one iteration of the loop: 1 or 2. Times `group_warps`, it must divide a row's groups
    lookahead     whether activations are loaded an iteration ahead, as weights always are
    arranged      whether the routes' activations are first copied into fragments (see fragments.py). Not with lookahead
    registers     for a thread. Left to itself, the assembler saves registers by loading too late
    """

    rows: int
    outputs: int
    output_warps: int
    group_warps: int
    unroll: int = 1
    lookahead: bool = False
    arranged: bool = False
    registers: int | None = None

    @classmethod
    def dense(cls, panel: Panel, rows: int, cores: int) -> "MatmulTiling":
        """The largest tile that gives most of the GPU's `cores` a program. If that is few warps, split the groups.

        The choices are few, since each is one more kernel to compile for every type of weights.
        """
        groups, wide, padded = panel.layout.groups, panel.layout.scheme.codes == "wide", max(power_of_two(rows), 16)
        for tile_rows, tile_outputs in _WIDE_TILES if wide else _QUANTIZED_TILES:
            tile_rows = min(tile_rows, padded)
            tiles = padded // tile_rows * cdiv(panel.outputs, tile_outputs)
            if 5 * tiles >= 3 * cores:
                break
        split = 4 if groups >= _LONG_GROUPS else 1
        if tiles * split < _BUSY_WARPS * cores:
            split = 8 if tile_rows == 32 else 16  # as many as the registers allow
        split = _split(groups, split)
        unroll = _split(groups // split, 2 if tile_rows == 8 else 1)
        lookahead = not (wide and tile_rows == tile_outputs == 32)  # that tile has no registers to spare
        if tile_rows == 32 and padded <= 64 and 4 * rows <= 3 * padded:  # a quarter of the sums would be for padding
            tile_rows = 24
        return cls(tile_rows, tile_outputs, max(4 // split, 1), split, unroll, lookahead)

    @classmethod
    def routed(cls, panel: Panel, routes: int, experts: int) -> "MatmulTiling":
        """For a step with so many routes in all, among so many experts."""
        groups, scheme, rows = panel.layout.groups, panel.layout.scheme, block_rows(routes, experts)
        if rows == 16:
            split = _split(groups, 4 if routes <= experts and groups >= _LONG_GROUPS else 1)
            return cls(rows, 32, 4 // split, split, _split(groups, 2 if split == 1 else 1))
        if scheme.codes == "wide" or scheme.fine or scheme.offset_reach:  # these have more sums or parts to hold
            return cls(rows, 32 * 32 // rows, 4, 1, arranged=True, registers=168)
        unroll, registers = _split(groups, 64 // rows), 168 if rows == 64 or scheme.halves else 128
        return cls(rows, 32, 4, 1, unroll, arranged=True, registers=registers)


def block_rows(routes: int, experts: int) -> int:
    """The most routes of one expert that a program takes. Larger blocks decode less, and take more registers."""
    if routes <= 5 * experts:
        return 16
    return 32 if routes <= 60 * experts else 64


def _split(groups: int, most: int) -> int:
    """The largest power of two up to `most` that divides `groups`."""
    return min(groups & -groups, most)


def matmul(
    x: Quantized[Tensor],
    weights: Tensor,
    panel: Panel,
    out: Tensor,
    routes: Routes | None = None,
    tiling: MatmulTiling | None = None,
    *,
    gated: Tensor | None = None,
    beside: bool = False,
    routes_ready: bool = False,
) -> None:
    """As matvec, but routes come in blocks, each of one expert and no longer than the tiling's rows."""
    fragments = None
    if routes is None:
        tiling = tiling or MatmulTiling.dense(panel, len(out), multiprocessors(out.device))
        blocks = cdiv(len(out), tiling.rows)
    else:
        assert routes.blocks is not None
        tiling, blocks = tiling or MatmulTiling.routed(panel, len(out), len(weights)), len(routes.blocks)
        if tiling.arranged:
            fragments, beside, routes_ready = arrange(x, panel, routes, tiling.rows), False, True
    columns = cdiv(panel.outputs, tiling.outputs * tiling.output_warps)
    launch(
        _matmul,
        (columns, blocks) if tiling.arranged else (blocks, columns),  # neighbours share the larger operand in L2
        x,
        fragments,
        weights,
        panel.codebook,
        routes and routes.blocks,
        routes and routes.lists,
        gated,
        out,
        len(out),
        int(beside),
        int(beside or routes_ready),
        **panel.arguments(x, out),
        tiling=tiling,
        warps=tiling.output_warps * tiling.group_warps,
        registers=tiling.registers,
    )


@triton.jit(do_not_specialize=["rows", "beside", "routes_ready"])
def _matmul(
    x: tl.tuple,
    fragments: tl.tensor,
    weights: tl.tensor,
    codebook: tl.tensor,
    blocks: tl.tensor,
    lists: tl.tensor,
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
    PDL: tl.constexpr,
) -> None:
    """A block is the place of its first row, in the product or in `lists`, and its length."""
    RUNS: tl.constexpr = tiling.rows // 8
    if blocks is None:
        first = tl.program_id(0) * tiling.rows
        base, block = weights + offset, (first, tl.minimum(rows - first, tiling.rows))
    else:
        if routes_ready == 0:
            wait_for_inputs(PDL)
        entry = blocks + BLOCK_WORDS * tl.program_id(1 if tiling.arranged else 0)
        block = tl.load(entry + 1, cache_modifier=".cg"), tl.load(entry + 2, cache_modifier=".cg")
        address = tl.load(weights + tl.load(entry, cache_modifier=".cg"), block[1] > 0, 0, cache_modifier=".cg")
        if address == 0:
            wait_for_inputs(PDL)
            return
        base = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16) + offset
        if fragments is not None:
            first_run = tl.load(entry + 3, cache_modifier=".cg").to(tl.int64)
            fragments += first_run * (layout.groups * fragment_words(layout.scheme))

    matrix, result = (base, fetch_codebook(codebook, layout), outputs), (out, first_column, pitch)
    if blocks is None:
        _multiply(x, None, matrix, block, None, gated, result, beside, layout, ROW_USES, tiling, RUNS, PDL)
    else:  # most experts have few routes, so a block takes the loop with the fewest runs that holds it
        for power in tl.static_range(halvings(RUNS) + 1):
            if (block[1] <= 8 << power) & (block[1] > (4 << power if power else 0)):
                _multiply(
                    x, fragments, matrix, block, lists, None, result, beside, layout, ROW_USES, tiling, 1 << power, PDL
                )
    wait_before_exit(PDL)


@triton.jit
def _multiply(
    x: tl.tuple,
    fragments: tl.tensor,
    matrix: tl.tuple,
    block: tl.tuple,
    lists: tl.tensor,
    gated: tl.tensor,
    result: tl.tuple,
    beside: tl.tensor,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
    tiling: tl.constexpr,
    RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program's columns of a block of at most 8 * RUNS rows."""
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    WN: tl.constexpr = tiling.output_warps
    WK: tl.constexpr = tiling.group_warps
    U: tl.constexpr = tiling.unroll
    ROWS: tl.constexpr = tiling.outputs // 8  # neighbouring weight rows, of which each thread decodes a quarter
    BN: tl.constexpr = 8 * ROWS * WN
    base, book, outputs = matrix

    thread, first_column = tl.arange(0, 32 * WN * WK), tl.program_id(0 if tiling.arranged else 1) * BN
    quarter, team, warp = thread % 4, thread // 4 % 8, thread // 32
    row = first_column + (warp % WN * 8 + team) * ROWS
    tile = base + tl.minimum(row // TILE_ROWS, (outputs - 1) // TILE_ROWS).to(tl.int64) * layout.size
    row %= TILE_ROWS
    warp_group = warp // WN * U if WK > 1 else 0  # the warp's first group in each iteration
    exponents = thread_exponents(tile, row, layout, ROWS)
    stored = fetch_quarters(tile, row, warp_group, quarter, layout, ROWS, U)
    book = await_codebook(book, layout)
    wait_unless_beside(beside != 0, PDL)

    # In each run, a thread gives the codes of one row, and gets the sums of two others.
    sources: tl.tuple = ()
    for run in tl.static_range(RUNS if fragments is None else 0):
        for place in tl.static_range(3):
            index = (team if place == 0 else 2 * quarter + (place - 1)) + 8 * run
            source = _target(block, lists, index) // ROW_USES * (2 * G if scheme.codes == "wide" else G)
            sources += ((source + warp_group).to(tl.uint32),)

    totals = (((tl.zeros_like(thread),) * 4,) * (3 if scheme.codes == "wide" else 1),) * (RUNS * ROWS // 2)
    if tiling.lookahead:
        runs = _activations(x, sources, 0, quarter, layout, U)
    for start in range(0, G, WK * U):
        following = tl.minimum(start + WK * U, G - WK * U)
        if fragments is None:
            loaded = _activations(x, sources, following if tiling.lookahead else start, quarter, layout, U)
        else:
            loaded = load_fragments(fragments + (start + warp_group) * fragment_words(scheme), thread, layout, RUNS, U)
        stored_next = fetch_quarters(tile, row, following + warp_group, quarter, layout, ROWS, U)
        # This always holds. Without a branch here, the assembler moves the loads above to the end of the loop.
        if start + beside >= 0:
            for u in tl.static_range(U):
                group = runs[u] if tiling.lookahead else loaded[u]
                totals = _add_group(totals, group, stored[u], exponents, start + warp_group + u, quarter, book, layout)
        stored = stored_next
        if tiling.lookahead:
            runs = loaded

    if RUNS == 3:  # a tensor's sides are powers of two. The added run is past the block's end
        totals += totals[: ROWS // 2]
    total = _as_tile(totals, WN, WK, 2 * len(totals) // ROWS, ROWS)
    place, column = tl.arange(0, total.shape[0])[:, None], first_column + tl.arange(0, BN)[None, :]
    target = _target(block, lists, place)
    store_product(x, total, target, place < block[1], column, (base, outputs), gated, result, layout, ROW_USES)


@triton.jit
def _target(block: tl.tuple, lists: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The rows of the product at some places of a block. Places past its end repeat its last row."""
    first, count = block
    target = first + tl.minimum(index, count - 1)
    if lists is not None:
        target = tl.load(lists + target)
    return target


@triton.jit
def _activations(
    x: tl.tuple, sources: tl.tuple, start: tl.tensor, quarter: tl.tensor, layout: tl.constexpr, U: tl.constexpr
) -> tl.tuple:
    """What a thread needs of U groups of each run: codes and scales, then rests or sums. Or high and low codes.

    Each address adds a part that all threads share, the thread's own, and a constant, which takes fewest instructions.
    """
    scheme: tl.constexpr = layout.scheme
    start = tl.cast(start, tl.uint32)
    groups: tl.tuple = ()
    for u in tl.static_range(U):
        runs: tl.tuple = ()
        for run in tl.static_range(len(sources) // 3):
            coded, even, odd = sources[3 * run], sources[3 * run + 1], sources[3 * run + 2]
            if scheme.codes == "wide":
                parts: tl.tuple = (
                    _quarter_of(x.wide + start * GROUP, coded, u, quarter, scheme),
                    _quarter_of(x.wide + start * GROUP, coded, u + layout.groups, quarter, scheme),
                )
            else:
                scales = tl.load(x.scales + start + even + u), tl.load(x.scales + start + odd + u)
                parts = _quarter_of(x.codes + start * GROUP, coded, u, quarter, scheme), scales
                if scheme.fine:
                    parts += (_quarter_of(x.rests + start * GROUP, coded, u, quarter, scheme),)
                if scheme.offset_reach:
                    sums = x.sums.to(tl.pointer_type(tl.int32)) + start
                    parts += ((tl.load(sums + even + u), tl.load(sums + odd + u)),)
            runs += (parts,)
        groups += (runs,)
    return groups


@triton.jit
def _quarter_of(
    codes: tl.tensor, group: tl.tensor, BEYOND: tl.constexpr, quarter: tl.tensor, scheme: tl.constexpr
) -> tl.tuple:
    """The two quads that go with a quarter of the weights, of the codes' group `group + BEYOND`."""
    if quads_adjoin(scheme):
        pair = tl.load(codes.to(tl.pointer_type(tl.int64)) + (group * 4 + quarter.to(tl.uint32)) + BEYOND * 4)
        quads = pair.to(tl.int32), (pair >> 32).to(tl.int32)
    else:
        at = codes.to(tl.pointer_type(tl.int32)) + (group * 8 + quarter.to(tl.uint32)) + BEYOND * 8
        quads = tl.load(at), tl.load(at + 4)
    return quads


@triton.jit
def _add_group(
    totals: tl.tuple,
    runs: tl.tuple,
    stored: tl.tuple,
    exponents: tl.tuple,
    group: tl.tensor,
    quarter: tl.tensor,
    book: tl.tuple,
    layout: tl.constexpr,
) -> tl.tuple:
    """`totals` has an entry for each run and each pair of the thread's weight rows: one result of `mma`, or three."""
    scheme: tl.constexpr = layout.scheme
    PAIRS: tl.constexpr = len(stored) // 2
    quads: tl.tuple = ()
    scales: tl.tuple = ()
    offsets: tl.tuple = ()
    for i in tl.static_range(len(stored)):
        quads += (decode_quarter(stored[i], quarter, book, scheme),)
        if scheme.codes != "wide":
            scales += (decode_scale(stored[i], group, exponents[i].to(tl.int32), layout, False),)
        if scheme.offset_reach:
            offsets += (decode_scale(stored[i], group, exponents[i].to(tl.int32), layout, True),)

    updated: tl.tuple = ()
    for run in tl.static_range(len(runs)):
        for pair in tl.static_range(PAIRS):
            upper, lower, before = quads[2 * pair], quads[2 * pair + 1], totals[run * PAIRS + pair]
            w = upper[0], lower[0], upper[1], lower[1]
            if scheme.codes == "wide":
                w_low, high, low = (upper[2], lower[2], upper[3], lower[3]), runs[run][0], runs[run][1]
                after: tl.tuple = (
                    mma(w, high, before[0]),
                    mma(w, low, mma(w_low, high, before[1])),
                    mma(w_low, low, before[2]),
                )
            else:
                exact = _exact(w, runs[run], scales[2 * pair], scales[2 * pair + 1], quarter, scheme)
                sums: tl.tuple = ()
                for i in tl.static_range(4):
                    dx = runs[run][1][i % 2]
                    total = before[0][i] + term(exact[i], scales[2 * pair + i // 2][2], dx, scheme.fine)
                    if scheme.offset_reach:
                        total += offset_term(runs[run][2][i % 2], offsets[2 * pair + i // 2], dx, scheme.halves)
                    sums += (total,)
                after = (sums,)
            updated += (after,)
    return updated


@triton.jit
def _exact(
    w: tl.tuple, run: tl.tuple, upper: tl.tuple, lower: tl.tuple, quarter: tl.tensor, scheme: tl.constexpr
) -> tl.tuple:
    """The integer dot products of a group, for two weight rows whose steps are in `upper` and `lower`."""
    codes, zeros = run[0], (tl.zeros_like(quarter),) * 4
    if not scheme.halves:
        exact = mma(w, codes, zeros)
        if scheme.fine:
            exact = mma(w, run[2], (exact[0] * FINE, exact[1] * FINE, exact[2] * FINE, exact[3] * FINE))
    else:
        if quads_adjoin(scheme):  # the whole group takes the first half's step, and the second half the difference
            a = mma(w, codes, zeros)
            b = mma(w, (tl.where(quarter < 2, 0, codes[0]), tl.where(quarter < 2, 0, codes[1])), zeros)
            steps = (upper[0], upper[1] - upper[0]), (lower[0], lower[1] - lower[0])
        else:
            a, b = mma(w[:2], codes[:1], zeros), mma(w[2:], codes[1:], zeros)
            steps = upper[:2], lower[:2]
        exact = ()
        for i in tl.static_range(4):
            exact += (a[i] * steps[i // 2][0] + b[i] * steps[i // 2][1],)
    return exact


@triton.jit
def _as_tile(totals: tl.tuple, WN: tl.constexpr, WK: tl.constexpr, RUNS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """The threads' totals as [rows, outputs], added over the warps that split the groups."""
    registers: tl.tuple = ()
    for entry in tl.static_range(len(totals)):
        for i in tl.static_range(4):
            registers += (add_up(column_of(totals[entry], i)),)
    total = tl.reshape(side_by_side(registers), (WK, WN, 8, 4, RUNS, ROWS, 2))
    total = tl.reshape(tl.permute(total, 4, 3, 6, 1, 2, 5, 0), (8 * RUNS, 8 * ROWS * WN, WK))
    # tl.sum across warps would leave every warp with all the sums. A split makes Triton hand each warp its share.
    for _ in tl.static_range(halvings(WK)):
        even, odd = tl.split(tl.reshape(total, (total.shape[0], total.shape[1], total.shape[2] // 2, 2)))
        total = even + odd
    return tl.reshape(total, (total.shape[0], total.shape[1]))
