"""The sparse indexer, as in cpu/indexer.py: prepare queries and block keys, score the blocks, and list the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import norm_factors, ordered, peak, quantize, split_bytes
from strata.kernels.attention.kv import KvCache, rope_constants, rope_factors, rotate
from strata.kernels.batch import BatchMetadata
from strata.kernels.constants import SEGMENT, WIDE
from strata.kernels.convolution import convolve, load_history, write_rings
from strata.kernels.launch import cdiv, launch
from strata.kernels.pdl import wait_for_inputs
from strata.ops import SCORED_ROWS

_HEADS = tl.constexpr(16)  # a tensor core's least number of rows
_TILE = 64  # blocks that a program scores at once
_PROGRAMS = 4096
_LIST = 4096  # scores that `_pick` reads at once
_LEAST = tl.constexpr(-(2**31))


def store_blocks(projected: Tensor, cache: KvCache, meta: BatchMetadata) -> Tensor:
    """Cache the key of each block that a row completes. Returns the queries: int8 [rows, heads, 2, width]."""
    attention, indexer, tensors = cache.attention, cache.attention.indexer, cache.tensors
    assert indexer
    queries = projected.new_empty((len(projected), indexer.heads, 2, indexer.width), dtype=torch.int8)
    rings = tensors["index_raw_keys"]
    state = (tensors["index_codes"], tensors["index_scales"], rings)
    weights = (tensors["indexer.pooling.weight"], tensors["indexer.norm_weight"], tensors["rates"], attention.epsilon)
    shape = {"HEADS": indexer.heads, "D": indexer.width, "RATIO": indexer.ratio, "RING": rings.shape[1]}
    launch(
        _index, (len(projected), 2), projected, meta, queries, *state, *weights, **shape, **rope_constants(attention)
    )
    write_rings(projected[:, -indexer.width :], rings, meta)
    return queries


def select(projected: Tensor, cache: KvCache, meta: BatchMetadata) -> Tensor:
    """int32 [rows, blocks + 1]: each row's chosen blocks in order, then its unfinished one. The rest is not written."""
    indexer, rows = cache.attention.indexer, len(projected)
    assert indexer
    queries = store_blocks(projected, cache, meta)
    keys = (cache.tensors["index_codes"], cache.tensors["index_scales"])
    pitch = cdiv(cache.context // indexer.ratio, 16) * 16
    chosen = meta.positions.new_empty((rows, indexer.blocks + 1))
    scores = projected.new_empty((min(rows, SCORED_ROWS), pitch), dtype=torch.int32)
    shape = {"HEADS": indexer.heads, "TOP_K": indexer.blocks, "D": indexer.width, "RATIO": indexer.ratio}
    for first in range(0, rows, SCORED_ROWS):
        count = min(SCORED_ROWS, rows - first)
        grid = (count, min(cdiv(pitch, _TILE), _PROGRAMS // max(count, 16)))
        launch(_score, grid, meta, scores, first, pitch, queries, *keys, **shape, BN=_TILE)
        pick(scores, meta.positions[first : first + count], chosen[first : first + count], indexer.ratio)
    return chosen


def pick(scores: Tensor, positions: Tensor, chosen: Tensor, ratio: int) -> None:
    """Fill `chosen` from each row's int32 scores, whose rows are a multiple of 16 long. Ties go to the lower block."""
    lanes = numerics.power_of_two(top_k := chosen.shape[1] - 1)
    sizes = {"TOP_K": top_k, "RATIO": ratio, "LANES": lanes, "BLOCK": max(_LIST, lanes)}
    launch(_pick, (len(chosen),), scores, positions, chosen, scores.shape[1], **sizes, warps=16)


@triton.jit
def _entry(table: tl.tensor, block: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    return tl.load(table + block * RATIO // SEGMENT).to(tl.int64) * (SEGMENT // RATIO) + block % (SEGMENT // RATIO)


@triton.jit
def _index(
    projected: tl.tensor,
    meta: tl.tuple,
    queries: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rings: tl.tensor,
    pooling: tl.tensor,
    norm_weight: tl.tensor,
    rates: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RATIO: tl.constexpr,
    RING: tl.constexpr,
    PAIRS: tl.constexpr,
    Y_PAIRS: tl.constexpr,
    X_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program makes a row's queries, and another the key of the block that the row completes, if any."""
    PITCH: tl.constexpr = (HEADS + 1) * D
    row, i = tl.program_id(0), tl.arange(0, D)[None, :]
    position = tl.load(meta.positions + row)
    if tl.program_id(1) == 0:
        head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        weight = tl.load(norm_weight + i)
        rope = rope_factors(meta, row, position, rates, D, PAIRS, Y_PAIRS, X_PAIRS, INTERLEAVED, MAGNITUDE)
        wait_for_inputs(PDL)
        x = tl.load(projected + row * PITCH + head * D + i, head < HEADS, 0.0)
        high, low, _ = _prepare_heads(x, weight, epsilon, rope)
        tl.store(queries + (row * HEADS + head) * 2 * D + i, high, head < HEADS)
        tl.store(queries + (row * HEADS + head) * 2 * D + D + i, low, head < HEADS)
    elif position % RATIO == RATIO - 1:
        weight = tl.load(norm_weight + D + i)
        rope = rope_factors(
            meta, row, position - (RATIO - 1), rates, D, PAIRS, Y_PAIRS, X_PAIRS, INTERLEAVED, MAGNITUDE
        )
        history = load_history(pooling, rings, meta, row, i, D, RATIO - 1, 1, RING)
        entry = _entry(meta.pages + tl.load(meta.tables + row), position // RATIO, RATIO)
        wait_for_inputs(PDL)
        key = _prepare_heads(convolve(projected + HEADS * D, history, i, PITCH, D), weight, epsilon, rope)
        tl.store(codes + entry * 2 * D + i, key[0])
        tl.store(codes + entry * 2 * D + D + i, key[1])
        tl.store(scales + entry, key[2])
    else:
        wait_for_inputs(PDL)


@triton.jit
def _prepare_heads(x: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, rope: tl.tuple) -> tl.tuple:
    """Norm, rotate and quantize x [heads, D]. Returns the high bytes, the low bytes, and one scale for all."""
    shrink, inverse = norm_factors(x, 1, epsilon, x.shape[1])
    x = rotate(x * shrink * inverse * weight, rope)
    codes, scale = quantize(x, peak(x, None), WIDE)
    high, low = split_bytes(codes)
    return high, low, scale


@triton.jit(do_not_specialize=["first"])
def _score(
    meta: tl.tuple,
    scores: tl.tensor,
    first: tl.int32,
    pitch: tl.int32,
    queries: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    D: tl.constexpr,
    RATIO: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, head, i = first + tl.program_id(0), tl.arange(0, _HEADS)[:, None], tl.arange(0, D)
    complete, table = (tl.load(meta.positions + row) + 1) // RATIO, meta.pages + tl.load(meta.tables + row)
    if complete <= TOP_K:
        return
    at = queries + (row * HEADS + head) * 2 * D + i[None, :]
    high, low = tl.load(at, head < HEADS, 0), tl.load(at + D, head < HEADS, 0)
    for start in range(tl.program_id(1) * BN, complete, tl.num_programs(1) * BN):
        block = start + tl.arange(0, BN)
        entry = _entry(table, tl.minimum(block, complete - 1), RATIO)
        exact = tl.zeros((_HEADS, BN), tl.int64)
        for byte in tl.static_range(2):
            part = tl.load(codes + (entry[None, :] * 2 + byte) * D + i[:, None])
            exact = (exact << 8) + tl.dot(low, part, tl.dot(high, part, out_dtype=tl.int32) << 8, out_dtype=tl.int32)
        score = tl.sum(tl.maximum(exact, 0), 0).to(tl.float32) * tl.load(scales + entry)
        tl.store(scores + tl.program_id(0).to(tl.int64) * pitch + block, ordered(score), block < complete)


@triton.jit
def _load_scores(scores: tl.tensor, block: tl.tensor, complete: tl.tensor) -> tl.tensor:
    """Read in whole runs of 16, which the row has room for."""
    return tl.where(block < complete, tl.load(scores + block, block < (complete + 15) // 16 * 16), _LEAST)


@triton.jit
def _threshold(
    scores: tl.tensor, complete: tl.tensor, TOP_K: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """A threshold with at most TOP_K scores above it, and how many of those that equal it make up the rest."""
    block = tl.arange(0, BLOCK)
    bests = tl.full((BLOCK,), _LEAST, tl.int32)
    for start in tl.range(0, complete, BLOCK, loop_unroll_factor=4):
        bests = tl.maximum(bests, _load_scores(scores, start + block, complete))
    bests = tl.max(tl.reshape(bests, (BLOCK // LANES, LANES)), 0)  # TOP_K scores at least reach the least of these
    low, high, above = tl.min(bests, 0), tl.max(bests, 0), tl.zeros((), tl.int32)
    while (low < high) & (above < TOP_K):
        middle, counts = (low & high) + ((low ^ high) >> 1), tl.zeros((BLOCK,), tl.int32)
        for start in tl.range(0, complete, BLOCK, loop_unroll_factor=4):
            counts += (_load_scores(scores, start + block, complete) > middle).to(tl.int32)
        count = tl.sum(counts, 0)
        low = tl.where(count > TOP_K, middle + 1, low)
        high, above = tl.where(count > TOP_K, high, middle), tl.where(count > TOP_K, above, count)
    return high, TOP_K - above


@triton.jit
def _pick(
    scores: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    pitch: tl.int32,
    TOP_K: tl.constexpr,
    RATIO: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    complete = (tl.load(positions + row) + 1) // RATIO
    scores, chosen = scores + row.to(tl.int64) * pitch, chosen + row * (TOP_K + 1)
    if complete <= TOP_K:
        tl.store(chosen + tl.arange(0, 2 * LANES), tl.arange(0, 2 * LANES), tl.arange(0, 2 * LANES) <= complete)
        return
    threshold, ties = _threshold(scores, complete, TOP_K, LANES, BLOCK)
    seen = tl.zeros((), tl.int64)  # scores above the threshold in the low word, and those on it in the high one
    for start in range(0, complete, BLOCK):
        block = start + tl.arange(0, BLOCK)
        score = _load_scores(scores, block, complete)
        marks = (score > threshold).to(tl.int64) + ((score == threshold).to(tl.int64) << 32)
        counts = seen + tl.cumsum(marks, 0)
        better, tied = counts.to(tl.int32), (counts >> 32).to(tl.int32)
        wanted = (score > threshold) | ((score == threshold) & (tied <= ties))
        tl.store(chosen + better + tl.minimum(tied, ties) - 1, block, wanted)
        seen += tl.sum(marks, 0)
    tl.store(chosen + TOP_K, complete)
