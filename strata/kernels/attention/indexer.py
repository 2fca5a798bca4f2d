"""The sparse indexer, as in cpu/indexer.py: prepare queries and block keys, score the blocks, and list the best."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import norm_factors, ordered, peak, quantize, split_bytes
from strata.kernels.attention.kv import KvPages, rotate
from strata.kernels.batch import BatchMetadata
from strata.kernels.constants import SEGMENT, WIDE
from strata.kernels.convolution import Taps, convolve, keep_tails, recall
from strata.kernels.launch import launch
from strata.kernels.pdl import wait_for_inputs
from strata.ops import SCORED_ROWS, Capacity, Indexer

_HEADS = tl.constexpr(16)  # a tensor core's least number of rows
_TILE, _PROGRAMS, _LIST = 64, 4096, 4096
_LEAST = tl.constexpr(-(2**31))


@dataclass(frozen=True, slots=True)
class IndexPages:
    """codes int8 [pages * blocks in a page, 2, width], the high bytes first; scales f32 [pages * blocks in a page]."""

    indexer: Indexer
    codes: Tensor
    scales: Tensor
    norm_weight: Tensor
    pooling: Taps

    @classmethod
    def allocate(cls, indexer: Indexer, capacity: Capacity, device: torch.device) -> "IndexPages":
        norm_weight, blocks = (
            torch.tensor(indexer.norm_weight, device=device),
            capacity.pages * numerics.SEGMENT // indexer.ratio,
        )
        codes = norm_weight.new_empty((blocks, 2, indexer.width), dtype=torch.int8)
        return cls(
            indexer, codes, norm_weight.new_empty(blocks), norm_weight, Taps.allocate(indexer.pooling, capacity, device)
        )


def store_blocks(projected: Tensor, cache: IndexPages, kv: KvPages, meta: BatchMetadata) -> Tensor:
    """Cache the key of each block that a row completes. Returns the queries: int8 [rows, heads, 2, width]."""
    indexer, rows = cache.indexer, len(projected)
    shape = {"D": indexer.width, "RATIO": indexer.ratio, "RING": cache.pooling.tails.shape[1]}
    queries = projected.new_empty((rows, indexer.heads, 2, indexer.width), dtype=torch.int8)
    weights = (cache.pooling.weights, cache.pooling.tails, cache.norm_weight, kv.rates, kv.attention.epsilon)
    rotary = {"PAIRS": len(kv.rates), "INTERLEAVED": kv.attention.interleaved}
    launch(
        _index,
        (rows,),
        projected,
        meta,
        queries,
        cache.codes,
        cache.scales,
        *weights,
        HEADS=indexer.heads,
        **shape,
        **rotary,
    )
    keep_tails(projected[:, -indexer.width :], cache.pooling.tails, meta)
    return queries


def select(projected: Tensor, cache: IndexPages, kv: KvPages, meta: BatchMetadata) -> Tensor:
    """int32 [rows, blocks + 1]: each row's chosen blocks in order, then its unfinished one. The rest is not written."""
    indexer, rows, room = cache.indexer, len(projected), -(-len(cache.scales) // 16) * 16
    queries, shape = store_blocks(projected, cache, kv, meta), {"D": indexer.width, "RATIO": indexer.ratio}
    chosen = meta.positions.new_empty((rows, indexer.blocks + 1))
    keys = projected.new_empty((min(rows, SCORED_ROWS), room), dtype=torch.int32)
    for first in range(0, rows, SCORED_ROWS):
        count, common = min(SCORED_ROWS, rows - first), (meta, keys, first, room)
        grid = (count, min(triton.cdiv(room, _TILE), _PROGRAMS // max(count, 16)))
        launch(
            _score,
            grid,
            *common,
            queries,
            cache.codes,
            cache.scales,
            HEADS=indexer.heads,
            KEEP=indexer.blocks,
            **shape,
            BN=_TILE,
        )
        pick(keys, meta.positions[first : first + count], chosen[first : first + count], indexer.ratio)
    return chosen


def pick(keys: Tensor, positions: Tensor, chosen: Tensor, ratio: int) -> None:
    """Fill `chosen` from each row's int32 scores, of which there is room for a multiple of 16. Ties go to the lower."""
    lanes = numerics.power_of_two(keep := chosen.shape[1] - 1)
    sizes = {"KEEP": keep, "RATIO": ratio, "LANES": lanes, "BLOCK": max(_LIST, lanes)}
    launch(_pick, (len(chosen),), keys, positions, chosen, keys.shape[1], **sizes, warps=16)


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
    taps: tl.tensor,
    tails: tl.tensor,
    norm_weight: tl.tensor,
    rates: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RATIO: tl.constexpr,
    RING: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    PITCH: tl.constexpr = (HEADS + 1) * D
    wait_for_inputs(PDL)
    row, head, i = tl.program_id(0), tl.arange(0, _HEADS)[:, None], tl.arange(0, D)[None, :]
    position = tl.load(meta.positions + row)
    x = tl.load(projected + row * PITCH + head * D + i, head < HEADS, 0.0)
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    x = rotate(x * shrink * inverse * tl.load(norm_weight + i), position, rates, PAIRS, INTERLEAVED)
    high, low = split_bytes(quantize(x, peak(x, None), WIDE)[0])
    tl.store(queries + (row * HEADS + head) * 2 * D + i, high, head < HEADS)
    tl.store(queries + (row * HEADS + head) * 2 * D + D + i, low, head < HEADS)

    if position % RATIO == RATIO - 1:
        key = convolve(projected + HEADS * D, recall(taps, tails, meta, row, i, D, RATIO - 1, 1, RING), i, PITCH, D)
        key_shrink, key_inverse = norm_factors(key, None, epsilon, D)
        key = rotate(
            key * key_shrink * key_inverse * tl.load(norm_weight + D + i),
            position - (RATIO - 1),
            rates,
            PAIRS,
            INTERLEAVED,
        )
        whole, step = quantize(key, peak(key, None), WIDE)
        key_high, key_low = split_bytes(whole)
        entry = _entry(meta.pages + tl.load(meta.tables + row), position // RATIO, RATIO)
        tl.store(codes + entry * 2 * D + i, key_high)
        tl.store(codes + entry * 2 * D + D + i, key_low)
        tl.store(scales + entry, step)


@triton.jit(do_not_specialize=["first"])
def _score(
    meta: tl.tuple,
    keys: tl.tensor,
    first: tl.int32,
    room: tl.int32,
    queries: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    HEADS: tl.constexpr,
    KEEP: tl.constexpr,
    D: tl.constexpr,
    RATIO: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, head, i = first + tl.program_id(0), tl.arange(0, _HEADS)[:, None], tl.arange(0, D)
    complete, table = (tl.load(meta.positions + row) + 1) // RATIO, meta.pages + tl.load(meta.tables + row)
    if complete <= KEEP:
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
        tl.store(keys + tl.program_id(0).to(tl.int64) * room + block, ordered(score), block < complete)


@triton.jit
def _keys(keys: tl.tensor, block: tl.tensor, complete: tl.tensor) -> tl.tensor:
    """Read in whole runs of 16, which the row has room for."""
    return tl.where(block < complete, tl.load(keys + block, block < (complete + 15) // 16 * 16), _LEAST)


@triton.jit
def _cut(
    keys: tl.tensor, complete: tl.tensor, KEEP: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """A cut with at most KEEP keys above it, and how many of those that equal it make up the rest."""
    block = tl.arange(0, BLOCK)
    bests = tl.full((BLOCK,), _LEAST, tl.int32)
    for start in tl.range(0, complete, BLOCK, loop_unroll_factor=4):
        bests = tl.maximum(bests, _keys(keys, start + block, complete))
    bests = tl.max(tl.reshape(bests, (BLOCK // LANES, LANES)), 0)  # KEEP keys at least reach the least of these
    low, high, above = tl.min(bests, 0), tl.max(bests, 0), tl.zeros((), tl.int32)
    while (low < high) & (above < KEEP):
        middle, counts = (low & high) + ((low ^ high) >> 1), tl.zeros((BLOCK,), tl.int32)
        for start in tl.range(0, complete, BLOCK, loop_unroll_factor=4):
            counts += (_keys(keys, start + block, complete) > middle).to(tl.int32)
        count = tl.sum(counts, 0)
        low = tl.where(count > KEEP, middle + 1, low)
        high, above = tl.where(count > KEEP, high, middle), tl.where(count > KEEP, above, count)
    return high, KEEP - above


@triton.jit
def _pick(
    keys: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    room: tl.int32,
    KEEP: tl.constexpr,
    RATIO: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    complete = (tl.load(positions + row) + 1) // RATIO
    keys, chosen = keys + row.to(tl.int64) * room, chosen + row * (KEEP + 1)
    if complete <= KEEP:
        tl.store(chosen + tl.arange(0, 2 * LANES), tl.arange(0, 2 * LANES), tl.arange(0, 2 * LANES) <= complete)
        return
    cut, ties = _cut(keys, complete, KEEP, LANES, BLOCK)
    seen = tl.zeros((), tl.int64)  # keys above the cut in the low word, and those on it in the high one
    for start in range(0, complete, BLOCK):
        block = start + tl.arange(0, BLOCK)
        own = _keys(keys, block, complete)
        marks = (own > cut).to(tl.int64) + ((own == cut).to(tl.int64) << 32)
        counts = seen + tl.cumsum(marks, 0)
        better, tied = counts.to(tl.int32), (counts >> 32).to(tl.int32)
        tl.store(chosen + better + tl.minimum(tied, ties) - 1, block, (own > cut) | ((own == cut) & (tied <= ties)))
        seen += tl.sum(marks, 0)
    tl.store(chosen + KEEP, complete)
