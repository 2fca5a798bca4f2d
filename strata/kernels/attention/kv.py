"""From a projection's output to quantized queries and entries of the KV cache."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import as_bits, as_float, cos_sin, norm_factors, peak, quantize, split_bytes
from strata.kernels.batch import BatchMetadata, load_span
from strata.kernels.constants import NARROW, SEGMENT, WIDE
from strata.kernels.launch import launch, warps_for
from strata.kernels.pdl import wait_for_inputs
from strata.ops import Attention

_TILE = 512
_COPIERS, _COPY_WORDS = 64, 4096


class HostPages(NamedTuple):
    """Pages that are apart from the others: uint8 `memory` with all their codes and then all their scales."""

    pages: int
    memory: Tensor
    address: int  # at which the card reads it


@dataclass(frozen=True, slots=True)
class KvPages:
    """One layer's cache. Of its 2 * kv_heads heads, the keys come first.

    codes   int8 [pages, 2 * kv_heads, bytes, SEGMENT, padded width]; of two bytes, the high one first
    scales  f32  [pages, 2 * kv_heads, SEGMENT]
    host    the pages that count on from those, in pinned memory
    """

    attention: Attention
    codes: Tensor
    scales: Tensor
    rates: Tensor
    norm_weight: Tensor | None
    host: HostPages | None = None

    @classmethod
    def allocate(cls, attention: Attention, pages: int, kv_bytes: int, device: torch.device) -> "KvPages":
        heads = (pages, 2 * attention.kv_heads)
        return cls(
            attention,
            torch.empty((*heads, kv_bytes, numerics.SEGMENT, attention.padded_width), dtype=torch.int8, device=device),
            torch.empty((*heads, numerics.SEGMENT), dtype=torch.float32, device=device),
            torch.tensor(attention.rates, device=device),
            None if attention.norm_weight is None else torch.tensor(attention.norm_weight, device=device),
        )

    @property
    def pages(self) -> int:
        return len(self.codes) + (self.host.pages if self.host else 0)

    @property
    def page_bytes(self) -> tuple[int, int]:
        """Of its codes, and of its scales."""
        return self.codes.stride(0), 4 * self.scales.stride(0)

    def runs(self) -> list[list[Tensor]]:
        """The codes and the scales, each as tensors with a row for each page."""
        runs = [[self.codes.flatten(1)], [self.scales.flatten(1)]]
        if self.host:
            regions = self.host.memory.split([self.host.pages * size for size in self.page_bytes])
            for own, region in zip(runs, regions, strict=True):
                own.append(region.view(self.host.pages, -1))
        return runs

    def arguments(self) -> dict[str, Any]:
        """What `locate` needs. A host page lies so many times 16 items from where its number would put it."""
        if not self.host:
            return {"resident": 0, "codes_shift": 0, "scales_shift": 0, "SPLIT": False}
        (codes, scales), resident = self.page_bytes, len(self.codes)
        codes_shift = self.host.address - self.codes.data_ptr() - resident * codes
        scales_shift = self.host.address + self.host.pages * codes - self.scales.data_ptr() - resident * scales
        return {
            "resident": resident,
            "codes_shift": codes_shift // 16,
            "scales_shift": scales_shift // 64,
            "SPLIT": True,
        }


def brought_near(cache: KvPages, meta: BatchMetadata) -> KvPages:
    """The cache with a copy in VRAM of the host pages that a step's sequences use, for many rows to read."""
    if not cache.host:
        return cache
    copy, (codes, scales) = cache.codes.new_empty(len(cache.host.memory), dtype=torch.uint8), cache.page_bytes
    launch(
        _copy_pages,
        (_COPIERS, len(meta.spans)),
        meta,
        cache.host.address,
        copy.data_ptr(),
        len(cache.codes),
        cache.host.pages,
        CODES=codes,
        SCALES=scales,
        BLOCK=_COPY_WORDS,
        warps=8,
    )
    return replace(cache, host=HostPages(cache.host.pages, copy, copy.data_ptr()))


def store_kv(qkv: Tensor, cache: KvPages, meta: BatchMetadata) -> tuple[Tensor, Tensor]:
    """Norm, rotate and quantize each head of qkv [rows, (heads + 2 * kv_heads) * width]; cache the keys and values.

    Returns the queries: int8 [rows, heads, 2, padded width], and f32 [rows, heads] with the score's scale in it.
    Sums: the norm's is an integer, and each butterfly adds two values.
    """
    attention, rows = cache.attention, len(qkv)
    padded, block = attention.padded_width, _TILE // attention.padded_width
    codes = qkv.new_empty((rows, attention.heads, 2, padded), dtype=torch.int8)
    scales = qkv.new_empty((rows, attention.heads))
    launch(
        _store_kv,
        (rows, triton.cdiv(attention.heads + 2 * attention.kv_heads, block)),
        qkv,
        meta,
        cache.rates,
        cache.norm_weight,
        codes,
        scales,
        cache.codes,
        cache.scales,
        attention.epsilon,
        attention.score_scale,
        **cache.arguments(),
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        WIDTH=attention.width,
        PAIRS=len(attention.rates),
        INTERLEAVED=attention.interleaved,
        GATED=attention.gated,
        BYTES=cache.codes.shape[2],
        BH=block,
        STAGES=padded.bit_length() - 1,
        warps=warps_for(_TILE, 4),
    )
    return codes, scales


SPLIT_ARGUMENTS = ["resident", "codes_shift", "scales_shift"]


@triton.jit
def locate(page: tl.tensor, split: tl.tuple) -> tl.tuple:
    """What to add to the offsets of a page's codes and scales, given the SPLIT_ARGUMENTS."""
    return tl.where(page < split[0], 0, split[1]) * 16, tl.where(page < split[0], 0, split[2]) * 16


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
def rotate(
    x: tl.tensor, position: tl.tensor, rates: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    i = tl.arange(0, x.shape[1])
    if INTERLEAVED:
        pair, leads, partner = i // 2, i % 2 == 0, i ^ 1
    else:
        pair, leads, partner = i % PAIRS, i < PAIRS, tl.where(i < PAIRS, i + PAIRS, i - PAIRS)
    cos, sin = cos_sin(position, tl.load(rates + pair, i < 2 * PAIRS, 0))
    other = tl.gather(x, tl.broadcast_to(partner[None, :], x.shape), 1)
    return tl.where(i[None, :] < 2 * PAIRS, x * cos[None, :] + other * tl.where(leads, -sin, sin)[None, :], x)


@triton.jit
def _hadamard(x: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """(a + b, a - b) at distances 1, 2, 4, ... With an axis for each bit of the index, partners meet by shuffles."""
    cube = tl.reshape(x, [x.shape[0]] + [2] * STAGES)
    index = tl.reshape(tl.arange(0, x.numel), cube.shape)
    for stage in tl.static_range(STAGES):
        partner = as_float(tl.sum(as_bits(cube), STAGES - stage, keep_dims=True) - as_bits(cube))
        cube = tl.where(index >> stage & 1 == 0, cube + partner, partner - cube)
    return tl.reshape(cube, x.shape)


@triton.jit(do_not_specialize=SPLIT_ARGUMENTS)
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
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATED: tl.constexpr,
    BYTES: tl.constexpr,
    BH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    D: tl.constexpr = 1 << STAGES
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(meta.positions + row)
    page = tl.load(meta.pages + tl.load(meta.tables + row) + position // SEGMENT).to(tl.int64)
    head, i = tl.program_id(1) * BH + tl.arange(0, BH)[:, None], tl.arange(0, D)[None, :]
    is_query, is_value, exists = head < HEADS, head >= HEADS + KV_HEADS, head < HEADS + 2 * KV_HEADS

    source = row * (HEADS + 2 * KV_HEADS) + head
    if GATED:
        source += row * HEADS + tl.minimum(head, HEADS)
    stored = tl.load(qkv + source * WIDTH + i, exists & (i < WIDTH), 0.0)
    x = stored
    if norm_weight is not None:
        shrink, inverse = norm_factors(x, 1, epsilon, WIDTH)
        x = x * shrink * inverse * tl.load(norm_weight + tl.where(is_query, 0, WIDTH) + i, i < WIDTH, 0.0)
    x = rotate(x, position, rates, PAIRS, INTERLEAVED)
    x = tl.where(is_value, stored, _hadamard(x, STAGES))

    top = peak(x, 1)
    wide, step = quantize(x, top, WIDE)
    high, low = split_bytes(wide)
    query = row * HEADS + head
    tl.store(query_codes + 2 * query * D + i, high, is_query)
    tl.store(query_codes + (2 * query + 1) * D + i, low, is_query)
    tl.store(query_scales + query, step * score_scale, is_query)

    cached, slab = exists & ~is_query & (position >= 0), page * (2 * KV_HEADS) + (head - HEADS)
    if SPLIT:
        shifts = locate(page, (resident, codes_shift, scales_shift))
        codes, scales = codes + shifts[0], scales + shifts[1]
    entry = codes + (slab * BYTES * SEGMENT + position % SEGMENT) * D + i
    if BYTES == 1:
        narrow, step = quantize(x, top, NARROW)
        tl.store(entry, narrow.to(tl.int8), cached)
    else:
        tl.store(entry, high, cached)
        tl.store(entry + SEGMENT * D, low, cached)
    tl.store(scales + slab * SEGMENT + position % SEGMENT, step, cached)
