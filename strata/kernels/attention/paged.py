"""Paged attention on int8 tensor cores.

Order: a query's keys are cut into segments of SEGMENT by position, and within one all sums are integers. Segments are
merged from left to right into partitions of PARTITION, and those from left to right into the whole. Merging with a
segment that has no visible key changes nothing, so a row's result depends neither on the tile's other rows nor on which
program computes a partition, and the segments before a window can be skipped.
"""

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import exp2, peak, quantize, rounded, split_bytes, two_to
from strata.kernels.attention.kv import HOST_ARGUMENTS, KvCache, fetch_host_pages, host_shifts, prepare_heads
from strata.kernels.attention.window import first_key, locate_in_window, slide
from strata.kernels.batch import BatchMetadata, load_span
from strata.kernels.constants import INFINITY, LOG2_E, NO_SCORE, PARTITION, SEGMENT, TERM_ONE, WIDE
from strata.kernels.launch import cdiv, launch
from strata.kernels.pdl import start_next, wait_for_inputs

BLOCK_ROWS = 64
_SPLITS = 32  # programs that share the partitions of one row and KV head
_EARLY_TILE = tl.constexpr(64 * 256)  # up to so many codes, a segment's keys and values are loaded together
_FOLD_AHEAD = 4  # partitions whose loads are in flight together


def attend(
    qkv: Tensor, cache: KvCache, meta: BatchMetadata, blocks: Tensor | None, chosen: Tensor | None, wanted: Tensor
) -> Tensor:
    """Cache each row's key and value, and return its attention as f32 [rows, heads * width].

    blocks  int32 [blocks, 2]: the first row and the length of each run of at most BLOCK_ROWS rows of one sequence.
            A program then walks all the keys for a tile of queries. With None, for few rows, the partitions are
            computed in parallel and a second kernel merges them.
    chosen  from the indexer. A row then sees only those keys, which are cut into segments by rank.
    wanted  each row's position, or -1 if its result is not needed. With `chosen`, such a row is skipped.

    Few rows read the cache's host pages where they lie. Many would each cross PCIe for them, and so read a copy.
    With a window, the cache is a ring for each sequence (see window.py).
    """
    attention, indexer, rows = cache.attention, cache.attention.indexer, len(qkv)
    group, padded = attention.heads // attention.kv_heads, attention.padded_width
    partitions = attention.partitions(cache.context)
    *queries, step = prepare_heads(qkv, cache, meta)
    cache = cache if blocks is None else fetch_host_pages(cache, meta)
    meta = meta if chosen is None else meta._replace(positions=wanted)
    out = qkv.new_empty((rows, attention.heads * attention.width))
    partials = qkv.new_empty((rows, attention.heads, partitions, padded + 2)) if blocks is None else None
    if blocks is None or chosen is not None:
        tile, blocks = 16, None
        splits = 1 if partials is None else min(partitions, _SPLITS)
        grid = (rows * cdiv(group, tile), attention.kv_heads, splits)
    else:
        tile = min(max(4096 // padded, 16), 64)
        grid = (len(blocks) * group * BLOCK_ROWS // tile, attention.kv_heads, 1)
    shape = {"HEADS": attention.heads, "WIDTH": attention.width, "D": padded, "WINDOW": attention.window or 0}
    shape |= {"TOP_K": indexer.blocks if indexer else 0, "RATIO": indexer.ratio if indexer else 0}
    inputs = (*queries, cache.entries, step, sinks := cache.tensors.get("sinks"), meta, blocks, chosen)
    tiling = {"KV_HEADS": attention.kv_heads, "BM": tile, "TILES": grid[0] // (rows if blocks is None else len(blocks))}
    tiling["RING"] = cache.entries.codes.shape[1] if step else 0
    # Triton 3.6 miscompiles P V on Hopper when eight warps share 64 rows. Wide heads have 16, and need the registers.
    tiling["warps"] = 8 if padded > 256 else 4
    if chosen is not None and partials is None and padded == 256:  # many small programs, whose warps wait on each other
        tiling |= {"warps": 2, "registers": 255}
    launch(_attend, grid, *inputs, partials, out, partitions, **cache.layout(), **shape, **tiling)
    if partials is not None:
        arguments = (partials, sinks, meta.positions, out, partitions)
        launch(_fold, (rows, attention.heads), *arguments, **shape, AHEAD=_FOLD_AHEAD, warps=1)
    if step:
        slide(step, cache.entries, meta, beside=partials is not None)
    return out


@triton.jit
def _last_rank(position: tl.tensor, TOP_K: tl.constexpr, RATIO: tl.constexpr) -> tl.tensor:
    """The rank of the last key that a position sees: the position, less the blocks that an indexer leaves out."""
    if TOP_K > 0:
        position -= tl.maximum((position + 1) // RATIO - TOP_K, 0) * RATIO
    return position


@triton.jit
def _empty_partial(rows: tl.constexpr, D: tl.constexpr) -> tl.tuple:
    """A partial softmax is (top, weight, value): the keys' weights and weighted values, both divided by 2**top."""
    return tl.full((rows, 1), NO_SCORE, tl.float32), tl.zeros((rows, 1), tl.float32), tl.zeros((rows, D), tl.float32)


@triton.jit
def _merge(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    top = tl.maximum(left[0], right[0])
    a = two_to(tl.maximum(left[0] - top, -127.0).to(tl.int32))
    b = two_to(tl.maximum(right[0] - top, -127.0).to(tl.int32))
    return top, left[1] * a + right[1] * b, left[2] * a + right[2] * b


@triton.jit
def _finish(whole: tl.tuple, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    top, weight, value = whole
    if sinks is not None:
        weight += exp2(tl.load(sinks + head) * LOG2_E - top)
    return tl.div_rn(value, weight) + 0.0


@triton.jit
def _load_page(first: tl.tensor, BYTES: tl.constexpr, PLANE: tl.constexpr) -> tl.tuple:
    """A tile for each byte of the codes. Large ones stay pointers, and are loaded in turn to save shared memory."""
    page: tl.tuple = ()
    for byte in tl.static_range(BYTES):
        pointers = first + byte * PLANE
        page += (tl.load(pointers) if first.numel <= _EARLY_TILE else pointers,)
    return page


@triton.jit
def _byte_dot(high: tl.tensor, low: tl.tensor, tile: tl.tensor) -> tl.tensor:
    if tile.dtype.is_ptr():
        tile = tl.load(tile)
    return tl.dot(low, tile, tl.dot(high, tile, out_dtype=tl.int32) << 8, out_dtype=tl.int32)


@triton.jit
def _wide_dot(high: tl.tensor, low: tl.tensor, page: tl.tuple) -> tl.tensor:
    """The exact product of int16 rows, given as two bytes, and a page of the cache, rounded once to f32."""
    total = _byte_dot(high, low, page[0])
    if len(page) == 2:
        rest = _byte_dot(high, low, page[1])
        total = (total.to(tl.int64) << 8) + rest.to(tl.int64)
    return total.to(tl.float32)


@triton.jit
def _locate_in_pages(
    host: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    KV_HEADS: tl.constexpr,
    BYTES: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """The offsets of some tokens' key codes and key scales, for this program's KV head."""
    page_head = page.to(tl.int64) * (2 * KV_HEADS) + tl.program_id(1)
    entry, scale = (page_head * (BYTES * SEGMENT) + token) * D, page_head * SEGMENT + token
    if host is not None:
        shifts = host_shifts(page, host)
        entry, scale = entry + shifts[0], scale + shifts[1]
    return entry, scale


@triton.jit
def _segment(
    query: tl.tuple,
    visible: tl.tensor,
    cache: tl.tuple,
    offsets: tl.tuple,
    KV_HEADS: tl.constexpr,
    BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """`offsets` are those of each key's codes and scale. In the cache, so many TOKENS of a head lie side by side."""
    D: tl.constexpr = query[0].shape[1]
    PLANE: tl.constexpr = TOKENS * D  # from a code's high byte to its low one
    i = tl.arange(0, D)
    entry, scale = offsets
    keys = _load_page(cache.codes + entry[None, :] + i[:, None], BYTES, PLANE)
    values = _load_page(cache.codes + (entry[:, None] + KV_HEADS * BYTES * PLANE) + i[None, :], BYTES, PLANE)
    scales = cache.scales + scale[None, :]
    key_scales, value_scales = tl.load(scales), tl.load(scales + KV_HEADS * TOKENS)

    scores = tl.where(visible, _wide_dot(query[0], query[1], keys) * key_scales * query[2], -INFINITY)
    top = tl.maximum(tl.ceil(tl.max(scores, 1, keep_dims=True)), NO_SCORE)
    weights = exp2(scores - top)
    weight = tl.sum(rounded(weights * TERM_ONE), 1, keep_dims=True).to(tl.float32) * (1 / TERM_ONE)
    shares = tl.where(visible, weights * value_scales, 0.0)
    whole, unit = quantize(shares, peak(shares, 1), WIDE)
    high, low = split_bytes(whole)
    return top, weight, _wide_dot(high, low, values) * unit


@triton.jit(do_not_specialize=["partitions", *HOST_ARGUMENTS])
def _attend(
    query_codes: tl.tensor,
    query_scales: tl.tensor,
    cache: tl.tuple,
    step: tl.tuple,
    sinks: tl.tensor,
    meta: tl.tuple,
    blocks: tl.tensor,
    chosen: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    partitions: tl.tensor,
    resident: tl.int32,
    codes_shift: tl.int64,
    scales_shift: tl.int64,
    OFFLOADED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BYTES: tl.constexpr,
    TOP_K: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    BM: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile is BM of a block's (row, head) pairs that share one KV head. The longest tiles start first."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    wait_for_inputs(PDL)
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    block, start = program // TILES, program % TILES * BM
    if blocks is not None:
        first, length = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    else:
        first, length = block, 1
    origin = _last_rank(tl.load(meta.positions + first), TOP_K, RATIO)
    table = meta.pages + tl.load(meta.tables + first)
    last = origin + (tl.minimum(start + BM, length * GROUP) - 1) // GROUP
    first_segment = first_key(origin + start // GROUP, WINDOW) // SEGMENT if WINDOW else 0
    skipped = first_segment // PARTITION  # partitions before the window
    if (start >= length * GROUP) | ((skipped + tl.program_id(2)) * PARTITION * SEGMENT > last):
        return

    wanted, i = start + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    exists, pair = wanted < length * GROUP, tl.minimum(wanted, length * GROUP - 1)
    head = (first + pair // GROUP).to(tl.int64) * HEADS + tl.program_id(1) * GROUP + pair % GROUP
    at = query_codes + 2 * head * D + i
    query = tl.load(at), tl.load(at + D), tl.load(query_scales + head)
    segments = last // SEGMENT + 1
    if WINDOW:
        span = load_span(meta, tl.load(meta.owners + first))

    whole = _empty_partial(BM, D)
    for partition in range(skipped + tl.program_id(2), tl.cdiv(segments, PARTITION), tl.num_programs(2)):
        part = _empty_partial(BM, D)
        begin = tl.maximum(partition * PARTITION, first_segment) if WINDOW else partition * PARTITION
        for segment in range(begin, tl.minimum(partition * PARTITION + PARTITION, segments)):
            token = tl.arange(0, SEGMENT)
            visible = segment * SEGMENT + token[None, :] <= origin + pair // GROUP
            if WINDOW:
                position = segment * SEGMENT + token
                visible &= position[None, :] >= first_key(origin + pair // GROUP, WINDOW)
                offsets = locate_in_window(step, cache, span, position, tl.program_id(1), KV_HEADS, BYTES * D, RING)
            else:
                if chosen is not None:
                    rank = tl.minimum(token + segment * SEGMENT, last)
                    position = tl.load(chosen + first * (TOP_K + 1) + rank // RATIO) * RATIO + rank % RATIO
                    page, token = tl.load(table + position // SEGMENT), position % SEGMENT
                else:
                    page = tl.load(table + segment)
                host = (resident, codes_shift, scales_shift) if OFFLOADED else None
                offsets = _locate_in_pages(host, page, token, KV_HEADS, BYTES, D)
            part = _merge(part, _segment(query, visible, cache, offsets, KV_HEADS, BYTES, 1 if WINDOW else SEGMENT))
        if partials is not None:
            entry = partials + (head * partitions + (partition - skipped)) * (D + 2)
            tl.store(entry + D, part[0], exists)
            tl.store(entry + D + 1, part[1], exists)
            tl.store(entry + i, part[2], exists)
        else:
            whole = _merge(whole, part)
    if partials is None:
        result = _finish(whole, sinks, tl.program_id(1) * GROUP + pair % GROUP)
        tl.store(out + head * WIDTH + i, result, exists & (i < WIDTH))


@triton.jit(do_not_specialize=["partitions"])
def _fold(
    partials: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    partitions: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    TOP_K: tl.constexpr,
    RATIO: tl.constexpr,
    WINDOW: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if not WINDOW:  # or else `slide` follows, which must not start before `_attend` has ended
        start_next(PDL)
    wait_for_inputs(PDL)
    head, i = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1), tl.arange(0, D)[None, :]
    position = tl.load(positions + tl.program_id(0))
    used = _last_rank(position, TOP_K, RATIO) // (PARTITION * SEGMENT) + 1
    if WINDOW:
        used -= first_key(position, WINDOW) // (PARTITION * SEGMENT)
    whole = _empty_partial(1, D)
    for first in range(0, used, AHEAD):
        for ahead in tl.static_range(AHEAD):
            entry, exists = partials + (head * partitions + first + ahead) * (D + 2), first + ahead < used
            top, weight = tl.load(entry + D, exists, NO_SCORE), tl.load(entry + D + 1, exists, 0.0)
            whole = _merge(whole, (top, weight, tl.load(entry + i, exists, 0.0)))
    tl.store(out + head * WIDTH + i, _finish(whole, sinks, tl.program_id(1)), i < WIDTH)
