"""From a projection's output to quantized queries and entries of the KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_bits, as_float, cos_sin, norm_factors, peak, quantize, split_bytes
from strata.kernels.attention.window import Entries, slide, step_entries
from strata.kernels.batch import BatchMetadata, load_rope_deltas, load_span
from strata.kernels.constants import NARROW, SEGMENT, WIDE
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.pdl import wait_for_inputs
from strata.ops import Attention

HOST_ARGUMENTS = ["resident", "codes_shift", "scales_shift"]
_TILE = 512  # values for each program, of a row's heads
_COPIERS, _COPY_WORDS = 64, 4096


class HostPages(NamedTuple):
    """The pool's last pages, apart from the others: uint8 `memory` with all their codes and then all their scales."""

    pages: int
    memory: Tensor
    address: int  # at which the GPU reads it


@dataclass(frozen=True, slots=True)
class KvCache:
    """One layer's state and small weights, by the names that it declares. The `host` pages follow those in VRAM."""

    attention: Attention
    tensors: Mapping[str, Tensor]
    context: int  # the most tokens of one sequence, in whole pages
    host: HostPages | None = None

    @property
    def entries(self) -> Entries:
        """The pages in VRAM, or the rings of a layer with a window."""
        return Entries(self.tensors["codes"], self.tensors["scales"])

    @property
    def page_bytes(self) -> tuple[int, int]:
        """Of its codes, and of its scales."""
        return self.tensors["codes"].stride(0), 4 * self.tensors["scales"].stride(0)

    def layout(self) -> dict[str, Any]:
        """A kernel's arguments for finding a page.

        A shift is the distance from where a host page would lie in VRAM to where it is, in units of 16 elements.
        """
        codes, scales = self.entries
        arguments = {"BYTES": codes.shape[3 if self.attention.window else 2], "OFFLOADED": self.host is not None}
        arguments |= dict.fromkeys(HOST_ARGUMENTS, 0)
        if self.host:
            host_scales = self.host.address + self.host.pages * self.page_bytes[0]
            arguments["resident"] = len(codes)
            arguments["codes_shift"] = (self.host.address - codes.data_ptr() - codes.nbytes) // 16
            arguments["scales_shift"] = (host_scales - scales.data_ptr() - scales.nbytes) // 64
        return arguments


def fetch_host_pages(cache: KvCache, meta: BatchMetadata) -> KvCache:
    """The cache with a copy in VRAM of the host pages that a step's sequences use, for many rows to read."""
    if not cache.host:
        return cache
    resident, (codes, scales) = cache.tensors["codes"], cache.page_bytes
    copy = resident.new_empty(len(cache.host.memory), dtype=torch.uint8)
    arguments = (meta, cache.host.address, copy.data_ptr(), len(resident), cache.host.pages)
    launch(_copy_pages, (_COPIERS, len(meta.spans)), *arguments, CODES=codes, SCALES=scales, BLOCK=_COPY_WORDS, warps=8)
    return replace(cache, host=HostPages(cache.host.pages, copy, copy.data_ptr()))


def store_kv(qkv: Tensor, cache: KvCache, meta: BatchMetadata) -> None:
    """Only cache the rows' keys and values."""
    if step := prepare_heads(qkv, cache, meta)[2]:
        slide(step, cache.entries, meta)


def prepare_heads(qkv: Tensor, cache: KvCache, meta: BatchMetadata) -> tuple[Tensor, Tensor, Entries | None]:
    """Norm, rotate and quantize each head of qkv [rows, queries | keys | values], and put keys and values in pages.

    Returns the queries: int8 [rows, heads, 2, padded width], and f32 [rows, heads] with the score's scale in it.
    A layer with a window has no pages, so its keys and values are returned too, for `slide`.
    Sums: the norm's is an integer, and each butterfly adds two values.
    """
    attention, tensors = cache.attention, cache.tensors
    padded, block = attention.padded_width, _TILE // attention.padded_width
    codes = qkv.new_empty((len(qkv), attention.heads, 2, padded), dtype=torch.int8)
    scales = qkv.new_empty((len(qkv), attention.heads))
    inputs = (qkv, meta, tensors["rates"], tensors.get("norm_weight"))
    step = step_entries(cache.entries, len(qkv)) if attention.window else None
    outputs = (codes, scales, *(step or cache.entries))
    shape = {"HEADS": attention.heads, "KV_HEADS": attention.kv_heads, "WIDTH": attention.width}
    shape |= {"GATED": attention.gated, "VALUE_NORM": attention.value_norm, "KEYS_AS_VALUES": attention.keys_as_values}
    shape |= {"PAGED": step is None, **rope_constants(attention)}
    tile = {"BH": block, "STAGES": padded.bit_length() - 1, "warps": warps_for(_TILE, 4)}
    grid = (len(qkv), cdiv(attention.heads + 2 * attention.kv_heads, block))
    factors = (attention.epsilon, attention.score_scale)
    launch(_store_kv, grid, *inputs, *outputs, *factors, **cache.layout(), **shape, **tile)
    return codes, scales, step


def rope_constants(attention: Attention) -> dict[str, Any]:
    """A kernel's arguments for `rope_factors`."""
    _, y_pairs, x_pairs = attention.sections or (0, 0, 0)
    pairs = {"PAIRS": len(attention.rates), "Y_PAIRS": y_pairs, "X_PAIRS": x_pairs}
    return pairs | {"INTERLEAVED": attention.interleaved, "MAGNITUDE": attention.magnitude}


@triton.jit
def host_shifts(page: tl.tensor, host: tl.tuple) -> tl.tuple:
    """What to add to the offsets of a page's codes and scales, given the HOST_ARGUMENTS."""
    resident, codes_shift, scales_shift = host
    return tl.where(page < resident, 0, codes_shift) * 16, tl.where(page < resident, 0, scales_shift) * 16


@triton.jit(do_not_specialize=["source", "target", "resident", "pages"])
def _copy_pages(
    meta: tl.tuple,
    source: tl.int64,
    target: tl.int64,
    resident: tl.int32,
    pages: tl.int64,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, length, start, _ = load_span(meta, tl.program_id(1))
    table = meta.pages + tl.load(meta.tables + first)
    for segment in range(tl.program_id(0), tl.cdiv(start + length, SEGMENT), tl.num_programs(0)):
        page = (tl.load(table + segment) - resident).to(tl.int64)
        if page >= 0:
            _copy(source, target, page * CODES, CODES // 4, BLOCK)
            _copy(source, target, pages * CODES + page * SCALES, SCALES // 4, BLOCK)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, offset: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    here = tl.multiple_of((source + offset).to(tl.pointer_type(tl.int32)), 16)
    there = tl.multiple_of((target + offset).to(tl.pointer_type(tl.int32)), 16)
    for first in range(0, WORDS, BLOCK):
        word = first + tl.arange(0, BLOCK)
        tl.store(there + word, tl.load(here + word, word < WORDS), word < WORDS)


@triton.jit
def rope_factors(
    meta: tl.tuple,
    row: tl.tensor,
    position: tl.tensor,
    rates: tl.tensor,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    Y_PAIRS: tl.constexpr,
    X_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    MAGNITUDE: tl.constexpr,
) -> tl.tuple:
    """For each of a head's D values: its cosine and signed sine, its partner's index, and whether it is rotated.

    They are those of the token at `position` in the row's sequence.
    """
    i = tl.arange(0, D)[None, :]
    if INTERLEAVED:
        pair, leads, partner = i // 2, i % 2 == 0, i ^ 1
    else:
        pair, leads, partner = i % PAIRS, i < PAIRS, tl.where(i < PAIRS, i + PAIRS, i - PAIRS)
    if Y_PAIRS + X_PAIRS > 0:  # M-RoPE, as in `Attention.axes`
        t, y, x = load_rope_deltas(meta, row, position)
        by_y, by_x = (pair % 3 == 1) & (pair < 3 * Y_PAIRS), (pair % 3 == 2) & (pair < 3 * X_PAIRS)
        position = position + tl.where(by_y, y, tl.where(by_x, x, t))
    cos, sin = cos_sin(position, tl.load(rates + pair, i < 2 * PAIRS, 0))
    if MAGNITUDE != 1:
        cos, sin = cos * MAGNITUDE, sin * MAGNITUDE
    return cos, tl.where(leads, -sin, sin), partner, i < 2 * PAIRS


@triton.jit
def rotate(x: tl.tensor, factors: tl.tuple) -> tl.tensor:
    """RoPE of x [heads, D]."""
    cos, sin, partner, rotated = factors
    return tl.where(rotated, x * cos + tl.gather(x, tl.broadcast_to(partner, x.shape), 1) * sin, x)


@triton.jit
def _hadamard(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """(a + b, a - b) at distances 1, 2, 4, ... With an axis for each bit of the index, partners meet by shuffles."""
    cube = tl.reshape(x, [x.shape[0]] + [2] * STAGES)
    index = tl.reshape(tl.arange(0, x.numel), cube.shape)
    for stage in tl.static_range(STAGES):
        partner = as_float(tl.sum(as_bits(cube), STAGES - stage, keep_dims=True) - as_bits(cube))
        cube = tl.where(index >> stage & 1 == 0, cube + partner, partner - cube)
    return tl.reshape(cube, x.shape)


@triton.jit(do_not_specialize=HOST_ARGUMENTS)
def _store_kv(
    qkv: tl.tensor,
    meta: tl.tuple,
    rates: tl.tensor,
    norm_weight: tl.tensor,
    query_codes: tl.tensor,
    query_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.float32,
    score_scale: tl.float32,
    resident: tl.int32,
    codes_shift: tl.int64,
    scales_shift: tl.int64,
    OFFLOADED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    Y_PAIRS: tl.constexpr,
    X_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    GATED: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    PAGED: tl.constexpr,
    BYTES: tl.constexpr,
    BH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    D: tl.constexpr = 1 << STAGES
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(meta.positions + row)
    rope = rope_factors(meta, row, position, rates, D, PAIRS, Y_PAIRS, X_PAIRS, INTERLEAVED, MAGNITUDE)
    TOKENS: tl.constexpr = SEGMENT if PAGED else 1  # a window's temporary is like a page of one token for each row
    page = tl.load(meta.pages + tl.load(meta.tables + row) + position // SEGMENT).to(tl.int64) if PAGED else row
    head, i = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, D)[None, :]
    is_query, is_value, exists = head < HEADS, head >= HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS
    if norm_weight is not None:
        weight = tl.load(norm_weight + tl.where(is_query, 0, WIDTH) + i, i < WIDTH, 0.0)
    wait_for_inputs(PDL)

    source = row * (HEADS + 2 * KV_HEADS) + head
    if KEYS_AS_VALUES:  # each row is shorter by its values, which are read where its keys are
        source -= tl.where(is_value, row + 1, row) * KV_HEADS
    if GATED:
        source += row * HEADS + tl.minimum(head, HEADS)
    x = tl.load(qkv + source * WIDTH + i, exists & (i < WIDTH), 0.0)
    value = x
    if norm_weight is not None:
        shrink, inverse = norm_factors(x, 1, epsilon, WIDTH)
        normed = x * shrink * inverse
        x = normed * weight
        if VALUE_NORM:
            value = normed
    x = rotate(x, rope)
    x = tl.where(is_value, value, _hadamard(x, STAGES))

    top = peak(x, 1)
    wide, step = quantize(x, top, WIDE)
    high, low = split_bytes(wide)
    query = row * HEADS + head
    tl.store(query_codes + 2 * query * D + i, high, is_query)
    tl.store(query_codes + (2 * query + 1) * D + i, low, is_query)
    tl.store(query_scales + query, step * score_scale, is_query)

    cached = exists & ~is_query & (position >= 0)
    page_head = page * (2 * KV_HEADS) + (head - HEADS)
    if OFFLOADED:
        shifts = host_shifts(page, (resident, codes_shift, scales_shift))
        codes, scales = codes + shifts[0], scales + shifts[1]
    entry = codes + (page_head * BYTES * TOKENS + position % TOKENS) * D + i
    if BYTES == 1:
        narrow, step = quantize(x, top, NARROW)
        tl.store(entry, narrow.to(tl.int8), cached)
    else:
        tl.store(entry, high, cached)
        tl.store(entry + TOKENS * D, low, cached)
    tl.store(scales + page_head * TOKENS + position % TOKENS, step, cached)
