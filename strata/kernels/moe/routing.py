"""Choosing each row's experts, and adding up their outputs."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import exp, fixed, ordered, sigmoid, unfixed, unordered
from strata.kernels.launch import launch, warps_for
from strata.kernels.matmul.panels import Routes
from strata.kernels.pdl import wait_for_inputs
from strata.numerics import power_of_two

_COLUMNS = 256
_TAKEN = tl.constexpr(-(2**31))  # the key of an expert that is already chosen: below every other


def route(scores: Tensor, positions: Tensor, top_k: int, *, listed: bool) -> Routes:
    """The best experts by f32 scores [rows, experts], ties to the lower index, with the softmax of their scores.

    A row whose position is negative is padding, and gets no expert.
    """
    rows, experts = scores.shape
    routes = Routes(
        choices=scores.new_empty((rows, top_k), dtype=torch.int32),
        gates=scores.new_empty((rows, top_k)),
        counts=scores.new_zeros(experts, dtype=torch.int32) if listed else None,
        lists=scores.new_empty((experts, rows), dtype=torch.int32) if listed else None,
    )
    launch(
        _route,
        (rows,),
        scores,
        positions,
        routes.choices,
        routes.gates,
        routes.counts,
        routes.lists,
        EXPERTS=experts,
        PITCH=scores.stride(0),
        TOP_K=top_k,
        BE=power_of_two(experts),
        BK=power_of_two(top_k),
        warps=1,
    )
    return routes


def in_blocks(routes: Routes, size: int) -> Routes:
    """Listed routes, with each expert's cut into blocks of at most `size`."""
    assert routes.lists is not None
    (experts, rows), count = routes.lists.shape, routes.choices.numel()
    partial = min(experts, count)  # each expert may end in a block of one route
    blocks = routes.lists.new_empty((partial + (count - partial) // size, 3))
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
    grid, sizes = (rows, triton.cdiv(width, _COLUMNS)), {"TOP_K": top_k, "WIDTH": width, "SCORES": scores.shape[1]}
    arguments = routed, routes.gates, routes.choices, biases, scales, shared, scores, out
    launch(_combine, grid, *arguments, **sizes, BN=_COLUMNS, warps=warps_for(_COLUMNS, 4))
    return out


@triton.jit
def _route(
    scores: tl.tensor,
    positions: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, expert, rank = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)
    real = tl.load(positions + row) >= 0
    keys = tl.maximum(ordered(tl.load(scores + row * PITCH + expert, expert < EXPERTS, 0.0)), _TAKEN + 1)
    keys = tl.where(expert < EXPERTS, keys, _TAKEN)
    chosen, chosen_keys = tl.zeros((BK,), tl.int32), tl.full((BK,), _TAKEN, tl.int32)
    for i in tl.static_range(TOP_K):
        best = tl.max(keys, 0)
        winner = tl.min(tl.where(keys == best, expert, BE), 0)
        keys = tl.where(expert == winner, _TAKEN, keys)
        chosen, chosen_keys = tl.where(rank == i, winner, chosen), tl.where(rank == i, best, chosen_keys)

    used, routes = rank < TOP_K, row * TOP_K + rank
    weights = tl.where(used, exp(unordered(chosen_keys) - unordered(tl.max(chosen_keys, 0))), 0.0)
    tl.store(choices + routes, tl.where(real, chosen, -1), used)
    tl.store(gates + routes, tl.div_rn(weights, unfixed(tl.sum(fixed(weights), 0))), used)
    if counts is not None:
        place = tl.atomic_add(counts + chosen, 1, used & real, sem="relaxed")
        tl.store(lists + chosen * tl.num_programs(0) + place, routes, used & real)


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
    first = tl.cumsum(pieces, 0) - pieces
    for piece in range(tl.max(pieces, 0)):
        entry, exists = blocks + 3 * (first + piece), piece < pieces
        tl.store(entry, expert, exists)
        tl.store(entry + 1, expert * rows + piece * size, exists)
        tl.store(entry + 2, tl.minimum(count - piece * size, size), exists)
    for unused in range(tl.sum(pieces, 0), capacity, BE):
        tl.store(blocks + 3 * (expert + unused) + 2, 0, expert + unused < capacity)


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
