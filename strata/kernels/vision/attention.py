"""Attention among all the patches of a tile, on int8 tensor cores.

An image has billions of scores, so each gets as few instructions as possible: a segment's keys share one scale, the
weights are rounded at a fixed scale, and the product with the values also sums the weights. Nothing is masked. The last
segment is filled with copies of the last key, whose values are 0.

Order: keys are cut into segments of PATCH_SEGMENT, within which all sums are integers. Segments are merged from left
to right, so the tile of queries changes no bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import as_bits, as_float, cos_sin, peak, polynomial, quantize, split_bytes, two_to
from strata.kernels.constants import LEAST_PATCH_SCORE, NARROW, NO_SCORE, PATCH_EXP2, PATCH_SEGMENT, ROUNDER, WIDE
from strata.kernels.launch import cdiv, launch
from strata.ops.vision import Heads

_QUERIES = 64  # of one program. It must divide PATCH_SEGMENT


def attend(qkv: Tensor, bias: Tensor, heads: Heads, tiles: int, rope: tuple[Tensor, Tensor] | None) -> Tensor:
    """As `VisionOps.attend`. Its temporaries, where a head is one of one tile:

    codes         int8 [queries or keys, head, patch, high or low byte, key width]
    scales        f32  [queries or keys, head, patch]
    values        int8 [head, segment, value width, patch]
    value_scales  f32  [head, segment, value width]
    """
    count, all_heads = len(qkv) // tiles, tiles * heads.count
    segments = cdiv(count, numerics.PATCH_SEGMENT)
    patches = segments * numerics.PATCH_SEGMENT
    codes = qkv.new_empty((2, all_heads, patches, 2, heads.key_width), dtype=torch.int8)
    scales = qkv.new_empty((2, all_heads, patches))
    values = qkv.new_empty((all_heads, segments, heads.value_width, numerics.PATCH_SEGMENT), dtype=torch.int8)
    value_scales = qkv.new_empty((all_heads, segments, heads.value_width))
    out = qkv.new_empty((len(qkv), heads.count * heads.width))

    places, rates = rope or (None, None)
    prepared = codes, scales, values, value_scales, count
    shape = {"HEADS": heads.count, "WIDTH": heads.width, "DK": heads.key_width, "DV": heads.value_width}
    launch(_prepare_patches, (segments, all_heads, 3), qkv, bias, places, rates, *prepared, **shape, warps=8)
    grid = cdiv(count, _QUERIES), all_heads
    launch(_attend_patches, grid, out, heads.query_scale, *prepared, **shape, BM=_QUERIES, stages=2)
    return out


@triton.constexpr_function
def _pieces(size: int) -> int:
    """A tensor's sides are powers of two, so a head is cut into one piece for each bit of its width: 96 is 64 + 32."""
    return size.bit_count()


@triton.constexpr_function
def _piece_start(size: int, index: int) -> int:
    return sum([1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1][:index])


@triton.jit
def _piece(SIZE: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    return _piece_start(SIZE, index) + tl.arange(0, _piece_start(SIZE, index + 1) - _piece_start(SIZE, index))


@triton.jit(do_not_specialize=["count"])
def _prepare_patches(
    qkv: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    rates: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    count: tl.int32,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
) -> None:
    """A program quantizes one segment of one head's queries, keys or values."""
    head, role = tl.program_id(1).to(tl.int64), tl.program_id(2)
    segment = head * tl.num_programs(0) + tl.program_id(0)
    within = tl.arange(0, PATCH_SEGMENT)[:, None]
    wanted = tl.program_id(0) * PATCH_SEGMENT + within
    patch = tl.minimum(wanted, count - 1)
    column = (role * HEADS + head % HEADS) * WIDTH
    source = qkv + (head // HEADS * count + patch) * (3 * HEADS * WIDTH) + column
    if role == 2:
        for piece in tl.static_range(_pieces(DV)):
            i = _piece(DV, piece)[None, :]
            x = tl.load(source + i, i < WIDTH, 0.0) + tl.load(bias + column + i, i < WIDTH, 0.0)
            whole, step = quantize(x, peak(x, 0), NARROW)
            whole = tl.where(wanted < count, tl.where(i == WIDTH, 1, whole), 0)
            tl.store(values + (segment * DV + i) * PATCH_SEGMENT + within, whole.to(tl.int8))
            tl.store(value_scales + segment * DV + i, tl.where(i == WIDTH, 1.0, step))
    else:
        row = (role * tl.num_programs(1) * tl.num_programs(0) + segment) * PATCH_SEGMENT + within
        halves = _load_halves(source, bias + column, places, rates, patch, WIDTH, DK)
        _store_halves(halves, role == 1, codes + row * (2 * DK), scales + row, DK)


@triton.jit
def _load_halves(
    source: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    rates: tl.tensor,
    patch: tl.tensor,
    WIDTH: tl.constexpr,
    DK: tl.constexpr,
) -> tl.tuple:
    """The two halves of some queries or keys, after RoPE. Their padding is 0."""
    HALF: tl.constexpr = WIDTH // 2
    i = tl.arange(0, triton.next_power_of_2(DK // 2))[None, :]
    first = tl.load(source + i, i < HALF, 0.0) + tl.load(bias + i, i < HALF, 0.0)
    second = tl.load(source + HALF + i, i < HALF, 0.0) + tl.load(bias + HALF + i, i < HALF, 0.0)
    if places is not None:
        position = tl.where(i < HALF // 2, tl.load(places + 2 * patch), tl.load(places + 2 * patch + 1))
        cos, sin = cos_sin(position, tl.load(rates + i % (HALF // 2)))
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def _store_halves(halves: tl.tuple, are_keys: tl.tensor, codes: tl.tensor, scales: tl.tensor, DK: tl.constexpr) -> None:
    i = tl.arange(0, halves[0].shape[1])[None, :]
    top = as_float(tl.maximum(as_bits(peak(halves[0], 1)), as_bits(peak(halves[1], 1))))
    if are_keys:
        top = tl.broadcast_to(peak(top, 0), top.shape)
    for half in tl.static_range(2):
        whole, step = quantize(halves[half], top, WIDE)
        high, low = split_bytes(whole)
        tl.store(codes + half * (DK // 2) + i, high, i < DK // 2)
        tl.store(codes + DK + half * (DK // 2) + i, low, i < DK // 2)
    tl.store(scales, step)


@triton.jit(do_not_specialize=["count"])
def _attend_patches(
    out: tl.tensor,
    query_scale: tl.float32,
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    count: tl.int32,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    head, segments = tl.program_id(1).to(tl.int64), tl.cdiv(count, PATCH_SEGMENT)
    patch = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    query_row = head * segments * PATCH_SEGMENT + patch
    queries: tl.tuple = ()
    for piece in tl.static_range(_pieces(DK)):
        at = codes + query_row * (2 * DK) + _piece(DK, piece)[None, :]
        queries += ((tl.load(at), tl.load(at + DK)),)
    factor = tl.load(scales + query_row) * query_scale

    first_key = (tl.num_programs(1) + head) * segments * PATCH_SEGMENT
    codes, scales = codes + first_key * (2 * DK), scales + first_key
    values, value_scales = values + head * segments * (DV * PATCH_SEGMENT), value_scales + head * segments * DV
    top = tl.full((BM, 1), NO_SCORE, tl.float32)
    totals: tl.tuple = ()
    for piece in tl.static_range(_pieces(DV)):
        totals += (tl.zeros((BM, _piece(DV, piece).numel), tl.float32),)

    for segment in range(segments):
        exact = _exact_scores(queries, codes + segment * (PATCH_SEGMENT * 2 * DK), DK)
        unit = factor * tl.load(scales + segment * PATCH_SEGMENT)
        own_top = tl.ceil(tl.max(exact, 1, keep_dims=True).to(tl.float32) * unit)
        high, low = _weights(exact.to(tl.float32) * unit - own_top)
        new_top = tl.maximum(top, own_top)
        earlier = _rescaling(top, new_top)
        own = _rescaling(own_top, new_top) + (own_top - own_top)  # the difference passes on a NaN or an infinity
        merged: tl.tuple = ()
        for piece in tl.static_range(_pieces(DV)):
            i = segment * DV + _piece(DV, piece)[None, :]
            tile = tl.load(values + i * PATCH_SEGMENT + tl.arange(0, PATCH_SEGMENT)[:, None])
            mixed = _dot(low, tile, tl.dot(high, tile, out_dtype=tl.int32) << 8)
            merged += (totals[piece] * earlier + mixed.to(tl.float32) * tl.load(value_scales + i) * own,)
        top, totals = new_top, merged

    last = _piece(DV, _pieces(DV) - 1)[None, :]
    weight = tl.sum(tl.where(last == WIDTH, totals[_pieces(DV) - 1], 0.0), 1, keep_dims=True)
    out += (head // HEADS * count + patch) * (HEADS * WIDTH) + head % HEADS * WIDTH
    for piece in tl.static_range(_pieces(DV)):
        column = _piece(DV, piece)[None, :]
        tl.store(out + column, tl.div_rn(totals[piece], weight) + 0.0, (patch < count) & (column < WIDTH))


@triton.jit
def _exact_scores(queries: tl.tuple, keys: tl.tensor, DK: tl.constexpr) -> tl.tensor:
    """256 * high . high + high . low + low . high, with the keys in the order that `_weights` undoes."""
    n = tl.arange(0, PATCH_SEGMENT)[None, :]
    keys += (n & ~14 | (n & 6) << 1 | (n & 8) >> 2) * (2 * DK)
    exact = tl.zeros((queries[0][0].shape[0], PATCH_SEGMENT), tl.int32)
    tiles: tl.tuple = ()
    for piece in tl.static_range(_pieces(DK)):
        at = keys + _piece(DK, piece)[:, None]
        tiles += ((tl.load(at), tl.load(at + DK)),)
        exact = _dot(queries[piece][0], tiles[piece][0], exact)
    exact <<= 8
    for piece in tl.static_range(_pieces(DK)):
        exact = _dot(queries[piece][1], tiles[piece][0], _dot(queries[piece][0], tiles[piece][1], exact))
    return exact


@triton.jit
def _weights(x: tl.tensor) -> tl.tuple:
    """The high and low bytes of round(WIDE * 2**x), for x <= 0.

    A product leaves a thread columns 0, 1, 8 and 9 of each 16, and the next one wants 0 to 3. The columns are reordered
    so, and nothing moves between threads.
    """
    BM: tl.constexpr = x.shape[0]
    x = tl.maximum(x, LEAST_PATCH_SCORE)
    whole = x + ROUNDER
    weights = as_float(as_bits(polynomial(x - (whole - ROUNDER), PATCH_EXP2)) + (as_bits(whole) << 23))
    bits = as_bits(weights + (ROUNDER + 128))  # with the 128 added, the second byte is the high one of `split_bytes`
    bits = tl.permute(tl.reshape(bits, (BM, PATCH_SEGMENT // 16, 2, 4, 2)), 0, 1, 3, 2, 4)
    bits = tl.reshape(bits, (BM, PATCH_SEGMENT))
    return (bits >> 8).to(tl.int8), (bits ^ 128).to(tl.int8)


@triton.jit
def _rescaling(top: tl.tensor, new_top: tl.tensor) -> tl.tensor:
    return two_to(tl.maximum(top - new_top, -127.0).to(tl.int32))


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, out_dtype=tl.int32)
