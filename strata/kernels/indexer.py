"""The sparse indexer, as in cpu/indexer.py: prepare queries and block keys, score the blocks, and list the best."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import norm_factors, peak, quantize, ranking_key, split_bytes
from strata.kernels.constants import GREATEST_KEY, LEAST_KEY, SEGMENT, WIDE
from strata.kernels.convolution import Taps, convolve, keep_tails
from strata.kernels.kv import KvPages, rotate
from strata.kernels.launch import launch
from strata.kernels.places import Places
from strata.kernels.ranking import bisect
from strata.ops import SCORED_ROWS, Capacity, Indexer

_HEADS = tl.constexpr(16)  # a tensor core's least number of rows
_TILE, _SPLITS, _LIST = 64, 32, 2048


@dataclass(frozen=True, slots=True)
class IndexPages:
    """codes int8 [pages * blocks in a page, 2, width], the high bytes first; scales f32 [pages * blocks in a page]."""

    indexer: Indexer
    codes: Tensor
    scales: Tensor
    gains: Tensor
    pooling: Taps

    @classmethod
    def allocate(cls, indexer: Indexer, capacity: Capacity, device: torch.device) -> "IndexPages":
        gains, blocks = torch.tensor(indexer.gains, device=device), capacity.pages * numerics.SEGMENT // indexer.ratio
        codes = gains.new_empty((blocks, 2, indexer.width), dtype=torch.int8)
        return cls(indexer, codes, gains.new_empty(blocks), gains, Taps.allocate(indexer.pooling, capacity, device))


def store_blocks(projected: Tensor, cache: IndexPages, kv: KvPages, places: Places) -> Tensor:
    """Cache the key of each block that a row completes. Returns the queries: int8 [rows, heads, 2, width]."""
    indexer, rows = cache.indexer, len(projected)
    shape = {"D": indexer.width, "RATIO": indexer.ratio, "RING": cache.pooling.tails.shape[1]}
    queries = projected.new_empty((rows, indexer.heads, 2, indexer.width), dtype=torch.int8)
    weights = (cache.pooling.weights, cache.pooling.tails, cache.gains, kv.rates, kv.attention.epsilon)
    rotary = {"PAIRS": len(kv.rates), "INTERLEAVED": kv.attention.interleaved}
    launch(
        _index,
        (rows,),
        projected,
        places,
        queries,
        cache.codes,
        cache.scales,
        *weights,
        HEADS=indexer.heads,
        **shape,
        **rotary,
    )
    keep_tails(projected[:, -indexer.width :], cache.pooling.tails, places)
    return queries


def select(projected: Tensor, cache: IndexPages, kv: KvPages, places: Places) -> Tensor:
    """int32 [rows, blocks + 1]: each row's chosen blocks in order, then its unfinished one. The rest is not written."""
    indexer, rows, room = cache.indexer, len(projected), len(cache.scales)
    queries, shape = store_blocks(projected, cache, kv, places), {"D": indexer.width, "RATIO": indexer.ratio}
    chosen = places.positions.new_empty((rows, indexer.blocks + 1))
    keys = projected.new_empty((min(rows, SCORED_ROWS), room), dtype=torch.int64)
    for first in range(0, rows, SCORED_ROWS):
        count, common = min(SCORED_ROWS, rows - first), (places, keys, first, room)
        grid = (count, min(triton.cdiv(room, _TILE), _SPLITS))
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
        launch(_pick, (count,), *common, chosen, KEEP=indexer.blocks, RATIO=indexer.ratio, BLOCK=_LIST, warps=8)
    return chosen


@triton.jit
def _entry(table: tl.tensor, block: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    return tl.load(table + block * RATIO // SEGMENT).to(tl.int64) * (SEGMENT // RATIO) + block % (SEGMENT // RATIO)


@triton.jit
def _index(
    projected: tl.tensor,
    places: tl.tuple,
    queries: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    taps: tl.tensor,
    tails: tl.tensor,
    gains: tl.tensor,
    rates: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    RATIO: tl.constexpr,
    RING: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    PITCH: tl.constexpr = (HEADS + 1) * D
    row, head, i = tl.program_id(0), tl.arange(0, _HEADS)[:, None], tl.arange(0, D)[None, :]
    position = tl.load(places.positions + row)
    x = tl.load(projected + row * PITCH + head * D + i, head < HEADS, 0.0)
    shrink, inverse = norm_factors(x, 1, epsilon, D)
    x = rotate(x * shrink * inverse * tl.load(gains + i), position, rates, PAIRS, INTERLEAVED)
    high, low = split_bytes(quantize(x, peak(x, None), WIDE)[0])
    tl.store(queries + (row * HEADS + head) * 2 * D + i, high, head < HEADS)
    tl.store(queries + (row * HEADS + head) * 2 * D + D + i, low, head < HEADS)

    if position % RATIO == RATIO - 1:
        key = convolve(projected + HEADS * D, taps, tails, places, row, i, PITCH, D, RATIO - 1, 1, RING)
        key_shrink, key_inverse = norm_factors(key, None, epsilon, D)
        key = rotate(
            key * key_shrink * key_inverse * tl.load(gains + D + i), position - (RATIO - 1), rates, PAIRS, INTERLEAVED
        )
        whole, step = quantize(key, peak(key, None), WIDE)
        key_high, key_low = split_bytes(whole)
        entry = _entry(places.pages + tl.load(places.tables + row), position // RATIO, RATIO)
        tl.store(codes + entry * 2 * D + i, key_high)
        tl.store(codes + entry * 2 * D + D + i, key_low)
        tl.store(scales + entry, step)


@triton.jit(do_not_specialize=["first", "room"])
def _score(
    places: tl.tuple,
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
) -> None:
    row, head, i = first + tl.program_id(0), tl.arange(0, _HEADS)[:, None], tl.arange(0, D)
    complete, table = (tl.load(places.positions + row) + 1) // RATIO, places.pages + tl.load(places.tables + row)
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
        tl.store(keys + tl.program_id(0).to(tl.int64) * room + block, ranking_key(score, block), block < complete)


@triton.jit(do_not_specialize=["first", "room"])
def _pick(
    places: tl.tuple,
    keys: tl.tensor,
    first: tl.int32,
    room: tl.int32,
    chosen: tl.tensor,
    KEEP: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = first + tl.program_id(0)
    complete = (tl.load(places.positions + row) + 1) // RATIO
    keys, chosen = keys + tl.program_id(0).to(tl.int64) * room, chosen + row * (KEEP + 1)
    cut, listed = tl.full((), LEAST_KEY, tl.int64), tl.zeros((), tl.int32)
    if complete > KEEP:
        cut = bisect(keys, None, complete, cut, tl.full((), GREATEST_KEY, tl.int64), KEEP, BLOCK)
    for start in range(0, complete, BLOCK):
        block = start + tl.arange(0, BLOCK)
        kept = (block < complete) & (tl.load(keys + block, (block < complete) & (complete > KEEP), 0) >= cut)
        tl.store(chosen + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, block, kept)
        listed += tl.sum(kept.to(tl.int32), 0)
    tl.store(chosen + listed, complete)
