"""Choosing each row's experts, and adding up their outputs."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_float, exp, fixed, ordered, sigmoid, unfixed
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.matmul.panels import BLOCK_WORDS, Routes
from strata.kernels.pdl import wait_before_exit, wait_for_inputs, wait_unless_beside
from strata.kernels.ptx import read
from strata.numerics import power_of_two

_COLUMNS = 256
_RANKED_ROWS, _RANKED_EXPERTS = 8, 2  # up to so many rows, a program ranks so many experts
_TAKEN = tl.constexpr(-(2**31))  # the key of an expert that is already chosen: below every other


def route(scores: Tensor, positions: Tensor, top_k: int, *, listed: bool) -> Routes:
    """The best experts by f32 scores [rows, experts], ties to the lower index. `weigh` fills in their gates.

    A row whose position is negative is padding, and gets no expert.

    Picking a row's best experts one after the other is the least work. For few rows it is quicker to count, for all
    experts at once, how many others beat them.
    """
    rows, experts = scores.shape
    few = rows <= _RANKED_ROWS and top_k < 256  # `_rank` keeps a byte for each row in an int64
    new_counts = scores.new_empty if few else scores.new_zeros
    routes = Routes(
        choices=scores.new_empty((rows, top_k), dtype=torch.int32),
        gates=scores.new_empty((rows, top_k)),
        counts=new_counts(experts, dtype=torch.int32) if listed else None,
        lists=scores.new_empty((experts, rows), dtype=torch.int32) if listed else None,
        partners=scores.new_empty((rows, top_k), dtype=torch.int32) if few and rows > 1 else None,
    )
    arguments = scores, positions, routes.choices, routes.counts, routes.lists
    shape: dict[str, Any] = {"EXPERTS": experts, "PITCH": scores.stride(0), "TOP_K": top_k}
    if few:
        grid, tile = (cdiv(experts, _RANKED_EXPERTS),), power_of_two(rows)
        launch(_rank, grid, *arguments, routes.partners, rows, **shape, BM=tile, BX=_RANKED_EXPERTS, warps=tile)
    else:
        launch(_select, (rows,), *arguments, **shape, BE=power_of_two(experts), BK=power_of_two(top_k), warps=1)
    return routes


def weigh(scores: Tensor, routes: Routes) -> None:
    """Set the gates to the softmax of the chosen scores. It runs beside the launch before, so that is not `route`."""
    rows, top_k = routes.choices.shape
    shape = {"PITCH": scores.stride(0), "TOP_K": top_k, "BK": power_of_two(top_k)}
    launch(_weigh, (rows,), scores, routes.choices, routes.gates, **shape, warps=1)


def in_blocks(routes: Routes, size: int) -> Routes:
    """Listed routes, with each expert's cut into blocks of at most `size`, a multiple of eight."""
    assert routes.lists is not None
    (experts, rows), count = routes.lists.shape, routes.choices.numel()
    partial = min(experts, count)  # each expert may end in a block of one route
    blocks = routes.lists.new_empty((partial + (count - partial) // size, BLOCK_WORDS.value))
    sizes = {"EXPERTS": experts, "BE": power_of_two(experts)}
    launch(_cut_blocks, (1,), routes.counts, blocks, len(blocks), rows, size, **sizes)
    return replace(routes, blocks=blocks)


def combine(
    routed: Tensor, routes: Routes, biases: Tensor | None, scales: Tensor | None, shared: Tensor | None, scores: Tensor
) -> Tensor:
    """f32 [rows, width]: the sum of routed [rows * top_k, width] times the routes' gates.

    First its expert's row of `biases` is added to each output, and each gate is multiplied by its expert's scale.
    Order: from +0, add ranks 0, 1, ..., top_k - 1, and then shared [rows, width] times the sigmoid of the row's last
    score, rounding each product first. Nothing else is summed.
    """
    (rows, top_k), width = routes.gates.shape, routed.shape[1]
    out = routed.new_empty((rows, width))
    grid, sizes = (rows, cdiv(width, _COLUMNS)), {"TOP_K": top_k, "WIDTH": width, "SCORES": scores.shape[1]}
    arguments = routed, routes.gates, routes.choices, biases, scales, shared, scores, out
    launch(_combine, grid, *arguments, **sizes, BN=_COLUMNS, warps=warps_for(_COLUMNS, 4))
    return out


@triton.jit
def _keys(scores: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """int32 in the order of the scores, and _TAKEN where there is no expert."""
    score = as_float(read(scores.to(tl.pointer_type(tl.int32)) + tl.minimum(expert, EXPERTS - 1)))
    return tl.where(expert < EXPERTS, tl.maximum(ordered(score), _TAKEN + 1), _TAKEN)


@triton.jit(do_not_specialize=["rows"])
def _rank(
    scores: tl.tensor,
    positions: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    partners: tl.tensor,
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    BM: tl.constexpr,
    BX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program finds the ranks of BX experts in every row."""
    row, lane = tl.arange(0, BM)[:, None], tl.arange(0, 32)[None, :]
    real = tl.load(positions + row, row < rows, -1) >= 0
    scores += tl.minimum(row, rows - 1) * PITCH + wait_for_inputs(PDL)
    keys: tl.tuple = ()
    for first in tl.static_range(0, EXPERTS, 32):
        keys += (_keys(scores, lane + first, EXPERTS),)
    ranks: tl.tuple = ()
    for i in tl.static_range(BX):
        expert = tl.minimum(tl.program_id(0) * BX + i, EXPERTS - 1)
        key, better = _keys(scores, lane * 0 + expert, EXPERTS), tl.zeros((BM, 32), tl.int32)
        for part in tl.static_range(len(keys)):
            better += (keys[part] > key - (lane + 32 * part < expert).to(tl.int32)).to(tl.int32)
        ranks += ((expert, tl.sum(better, 1, keep_dims=True)),)

    for i in tl.static_range(BX):
        expert, rank = ranks[i]
        chosen, routes = (rank < TOP_K) & (row < rows), row * TOP_K + rank
        tl.store(choices + routes + lane * 0, tl.where(real, expert, -1), chosen & (lane == 0))
        if counts is not None or partners is not None:
            count, earlier, following = _fellow_routes(tl.where(chosen & real, rank, -1), TOP_K)
            if counts is not None:
                tl.store(counts + expert, count)
                tl.store(lists + expert * rows + earlier, routes, chosen & real)
            if partners is not None:
                tl.store(partners + routes + lane * 0, tl.where(earlier % 2 == 0, following, -1), chosen & (lane == 0))


@triton.jit
def _fellow_routes(rank: tl.tensor, TOP_K: tl.constexpr) -> tl.tuple:
    """From an expert's rank [rows, 1], or -1 where it is not chosen: how many routes it has in all.

    Also, for each row, how many it has in earlier rows, and its route in the next row that has one, or 0.
    """
    ROWS: tl.constexpr = rank.shape[0]
    row = tl.arange(0, ROWS)[:, None]
    packed = tl.sum((rank + 1).to(tl.int64) << 8 * row)
    count, earlier, following = 0, tl.zeros_like(row), tl.zeros_like(row)
    for other in tl.static_range(ROWS - 1, -1, -1):
        other_rank = (packed >> 8 * other & 255).to(tl.int32) - 1
        count += (other_rank >= 0).to(tl.int32)
        earlier += ((other_rank >= 0) & (row > other)).to(tl.int32)
        following = tl.where((other_rank >= 0) & (row < other), other * TOP_K + other_rank, following)
    return count, earlier, following


@triton.jit
def _select(
    scores: tl.tensor,
    positions: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    scores += wait_for_inputs(PDL)
    row, expert, rank = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)
    real = tl.load(positions + row) >= 0
    keys, chosen = _keys(scores + row * PITCH, expert, EXPERTS), tl.zeros((BK,), tl.int32)
    for i in tl.static_range(TOP_K):
        winner = tl.min(tl.where(keys == tl.max(keys, 0), expert, BE), 0)
        keys, chosen = tl.where(expert == winner, _TAKEN, keys), tl.where(rank == i, winner, chosen)

    used, routes = rank < TOP_K, row * TOP_K + rank
    tl.store(choices + routes, tl.where(real, chosen, -1), used)
    if counts is not None:
        place = tl.atomic_add(counts + chosen, 1, used & real, sem="relaxed")
        tl.store(lists + chosen * tl.num_programs(0) + place, routes, used & real)


@triton.jit
def _weigh(
    scores: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, rank = tl.program_id(0), tl.arange(0, BK)
    wait_unless_beside(True, PDL)
    routes, used = row * TOP_K + rank, rank < TOP_K
    scores += row * PITCH
    best = tl.load(scores + tl.maximum(tl.load(choices + row * TOP_K), 0))  # a row of padding has -1
    chosen = tl.load(scores + tl.maximum(tl.load(choices + routes, used, 0), 0))
    weights = tl.where(used, exp(chosen - best), 0.0)
    tl.store(gates + routes, tl.div_rn(weights, unfixed(tl.sum(fixed(weights), 0))), used)
    wait_before_exit(PDL)


@triton.jit(do_not_specialize=["capacity", "rows", "size"])
def _cut_blocks(
    counts: tl.tensor,
    blocks: tl.tensor,
    capacity: tl.int32,
    rows: tl.int32,
    size: tl.int32,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    expert = tl.arange(0, BE)
    count = tl.load(counts + expert, expert < EXPERTS, 0)
    pieces = tl.cdiv(count, size)
    runs = tl.cdiv(count, 8)
    first, first_run = tl.cumsum(pieces, 0) - pieces, tl.cumsum(runs, 0) - runs
    for piece in range(tl.max(pieces, 0)):
        entry, exists = blocks + BLOCK_WORDS * (first + piece), piece < pieces
        tl.store(entry, expert, exists)
        tl.store(entry + 1, expert * rows + piece * size, exists)
        tl.store(entry + 2, tl.minimum(count - piece * size, size), exists)
        tl.store(entry + 3, first_run + piece * size // 8, exists)
    for unused in range(tl.sum(pieces, 0), capacity, BE):
        tl.store(blocks + BLOCK_WORDS * (expert + unused) + 2, 0, expert + unused < capacity)


@triton.jit
def _combine(
    routed: tl.tensor,
    gates: tl.tensor,
    choices: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    shared: tl.tensor,
    scores: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    SCORES: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The experts' products have run since the choices were written, so those can be read before the wait."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    bias: tl.tuple = ()
    scale: tl.tuple = ()
    if biases is not None or scales is not None:
        for rank in tl.static_range(TOP_K):
            expert = tl.maximum(tl.load(choices + row * TOP_K + rank, cache_modifier=".cg"), 0)  # padding has -1
            if biases is not None:
                bias += (tl.load(biases + expert * WIDTH + column, column < WIDTH, 0.0),)
            if scales is not None:
                scale += (tl.load(scales + expert),)
    wait_for_inputs(PDL)

    total = tl.zeros((BN,), tl.float32)
    for rank in tl.static_range(TOP_K):
        route = row * TOP_K + rank
        gate, output = tl.load(gates + route), tl.load(routed + route * WIDTH + column, column < WIDTH, 0.0)
        if biases is not None:
            output += bias[rank]
        if scales is not None:
            gate *= scale[rank]
        total += gate * output
    if shared is not None:
        total += sigmoid(tl.load(scores + row * SCORES + SCORES - 1)) * tl.load(
            shared + row * WIDTH + column, column < WIDTH, 0.0
        )
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
