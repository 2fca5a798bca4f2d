"""The Triton decoder of every weight type, shared by all the kernels that read weights.

Each element of a tensor here is one group of 32 weights of one row, so a thread decodes whole groups in its own
registers, four weights to an instruction. `layout` is a formats.tiles.TileLayout.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from strata.formats.codebooks import IQ1_LEVELS, IQ2_LEVELS, IQ4_LEVELS, codebook
from strata.formats.schemes import SCHEMES
from strata.formats.types import WeightType
from strata.kernels.arithmetic import two_to
from strata.kernels.constants import TILE_ROWS
from strata.kernels.ptx import gather, pick4


def _as_words(*runs: tuple[int, ...]) -> tl.constexpr:
    return tl.constexpr(tuple(np.array(runs, np.int8).view(np.int32).ravel().tolist()))


_IQ4 = _as_words(IQ4_LEVELS)
_IQ2 = _as_words((*IQ2_LEVELS, 0), (*(-level for level in IQ2_LEVELS), 0))
_IQ1 = _as_words((*IQ1_LEVELS, 0), (*(level - 2 for level in IQ1_LEVELS), 0))
_ONES, _SIGNS = tl.constexpr(0x01010101), tl.constexpr(~0x7F7F7F7F)


def packed_codebook(kind: WeightType) -> NDArray[np.int32]:
    """A word for each entry: four signed bytes, or eight nibbles that each name one of three levels."""
    if not SCHEMES[kind].signs:
        return np.zeros(1, np.int32)
    book = codebook(kind)
    if book.shape[1] == 4:
        return book.view(np.int32).ravel()
    levels = np.searchsorted(IQ1_LEVELS if kind is WeightType.IQ1_M else IQ2_LEVELS, book)
    return np.asarray((levels << 4 * np.arange(8)).sum(axis=1), np.int32)


@triton.jit
def _load(
    base: tl.tensor, row: tl.tensor, group: tl.tensor, layout: tl.constexpr, plane: tl.constexpr, kind: tl.constexpr
) -> tl.tensor:
    """Weights are read once, so they pass by L1, which is left to the codebook and the activations."""
    size: tl.constexpr = kind.primitive_bitwidth // 8
    tile = base.to(tl.pointer_type(kind)) + (row // TILE_ROWS).to(tl.int64) * (layout.size // size) + row % TILE_ROWS
    at = tile + group // plane.value.span * TILE_ROWS + plane.value.start // size
    return tl.load(at, cache_modifier=".cg")


@triton.jit
def row_exponents(base: tl.tensor, row: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    return _load(base, row, 0, layout, tl.constexpr(layout.exponents), tl.int8).to(tl.int32)


@triton.jit
def fetch(base: tl.tensor, row: tl.tensor, group: tl.tensor, layout: tl.constexpr) -> tl.tuple:
    """The stored items of some groups: words, then scales, then bytes."""
    raw: tl.tuple = ()
    for i in tl.static_range(len(layout.words)):
        raw += (_load(base, row, group, layout, tl.constexpr(layout.words[i]), tl.int32),)
    for i in tl.static_range(len(layout.scales)):
        raw += (_load(base, row, group, layout, tl.constexpr(layout.scales[i]), tl.float16),)
    for i in tl.static_range(len(layout.bytes)):
        raw += (_load(base, row, group, layout, tl.constexpr(layout.bytes[i]), tl.uint8),)
    return raw


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, selector: tl.constexpr) -> tl.tensor:
    return pick4(low, high, tl.full(low.shape, selector, tl.int32))


@triton.jit
def _byte(raw: tl.tuple, index: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    return raw[len(layout.words) + len(layout.scales) + index].to(tl.int32)


@triton.jit
def _field(raw: tl.tuple, first: tl.constexpr, bits: tl.constexpr, quad: tl.constexpr) -> tl.tensor:
    return raw[first + quad % bits] >> bits * (quad // bits) & ((1 << bits) - 1) * _ONES


@triton.jit
def _bit_codes(raw: tl.tuple, layout: tl.constexpr, centred: tl.constexpr) -> tl.tuple:
    scheme: tl.constexpr = layout.scheme
    quads: tl.tuple = ()
    for i in tl.static_range(8):
        quad = _field(raw, 0, scheme.low, i)
        if scheme.high:
            quad |= _field(raw, scheme.low, scheme.high, i) << scheme.low
        if scheme.zero and centred:  # subtracts from each byte without a borrow
            quad = quad + (128 - scheme.zero) * _ONES ^ _SIGNS
        quads += (quad,)
    return quads


@triton.jit
def _level_codes(raw: tl.tuple) -> tl.tuple:
    """Look each nibble up in both halves of the table, choose by its top bit, and part low nibbles from high ones."""
    firsts: tl.tuple = ()
    seconds: tl.tuple = ()
    for i in tl.static_range(4):
        within, side = raw[i] & 0x77777777, raw[i] >> 1 & 0x44444444 | 0x32103210
        a = pick4(pick4(_IQ4[0], _IQ4[1], within), pick4(_IQ4[2], _IQ4[3], within), side)
        b = pick4(pick4(_IQ4[0], _IQ4[1], within >> 16), pick4(_IQ4[2], _IQ4[3], within >> 16), side >> 16)
        firsts += (_pick(a, b, 0x6420),)
        seconds += (_pick(a, b, 0x7531),)
    return firsts + seconds


@triton.jit
def _signs(word: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    if layout.scheme.signs == "parity":
        word &= 0x0FFFFFFF
        parity = word ^ word << 16
        parity ^= parity << 8
        word |= (parity ^ parity << 4) & ~0x0FFFFFFF
    return word


@triton.jit
def _octet_signs(signs: tl.tensor, octet: tl.constexpr) -> tl.tensor:
    """Each of an octet's signs at bit 2 of its nibble, where it sends `pick4` to its second word."""
    return (signs >> 1 if octet == 3 else signs << 2 - octet) & 0x44444444


@triton.jit
def _index(word: tl.tensor, byte: tl.constexpr) -> tl.tensor:
    return _pick(word, 0, 0x4440 + byte)


@triton.jit
def _quad_codes(raw: tl.tuple, book: tl.tensor, layout: tl.constexpr) -> tl.tuple:
    signs = _signs(raw[2], layout)
    quads: tl.tuple = ()
    for i in tl.static_range(8):
        if layout.scheme.index == "bytes":  # the product sets four ninth bits a byte apart
            ninth = (_byte(raw, 0, layout) >> i // 4 * 4 & 15) * 0x00204081 & _ONES
            index = _pick(raw[i // 4], ninth, 0xCC40 + i % 4 * 0x11)
        else:
            index = _index(raw[i // 4], i % 4)
        entry = gather(book, index)
        selector = (_octet_signs(signs, i // 2) | 0x32103210) >> i % 2 * 16
        quads += (pick4(entry, 0x01010100 - entry, selector),)  # no byte is 0, so the difference negates each
    return quads


@triton.jit
def _octet_codes(raw: tl.tuple, book: tl.tensor, layout: tl.constexpr) -> tl.tuple:
    quads: tl.tuple = ()
    for i in tl.static_range(4):
        index = _index(raw[0], i)
        if layout.scheme.signs == "shift":
            top = _byte(raw, i // 2, layout) >> i % 2 * 4
            levels = gather(book, index | (top & 7) << 8) | (top >> 3 & 1) * 0x44444444
            quads += (pick4(_IQ1[0], _IQ1[1], levels), pick4(_IQ1[0], _IQ1[1], levels >> 16))
        else:
            if layout.scheme.index == "bytes":
                index |= _byte(raw, 0, layout) << 8 - 2 * i & 0x300
            elif layout.scheme.index == "signs":
                index |= raw[1] >> 20 + i & 0x100
            levels = gather(book, index) | _octet_signs(_signs(raw[1], layout), i)
            quads += (pick4(_IQ2[0], _IQ2[1], levels), pick4(_IQ2[0], _IQ2[1], levels >> 16))
    return quads


@triton.jit
def decode_codes(raw: tl.tuple, book: tl.tensor, layout: tl.constexpr, centred: tl.constexpr = True) -> tl.tuple:
    """Eight words of four signed bytes. A wide group has sixteen: its high bytes, then its low ones.

    Unless `centred`, the scheme's zero is still to be taken from each.
    """
    if layout.scheme.codes == "wide" or layout.scheme.low == 8:
        quads = raw[: len(layout.words)]
    elif layout.scheme.codes == "bits":
        quads = _bit_codes(raw, layout, centred)
    elif layout.scheme.codes == "levels":
        quads = _level_codes(raw)
    elif layout.scheme.codes == "quads":
        quads = _quad_codes(raw, book, layout)
    else:
        quads = _octet_codes(raw, book, layout)
    return quads


@triton.jit
def _steps(raw: tl.tuple, group: tl.tensor, layout: tl.constexpr, offsets: tl.constexpr) -> tl.tuple:
    """The steps of a group's halves, or the steps of their offsets."""
    scheme: tl.constexpr = layout.scheme
    plane: tl.constexpr = len(layout.bytes) - 1 - (scheme.offset_reach > 0 and not offsets)
    if scheme.steps == "bytes":
        second = _byte(raw, plane, layout) << 24 >> 24
        first = _byte(raw, plane - scheme.halves, layout) << 24 >> 24
    elif scheme.steps == "signs":
        first = raw[len(layout.words) - 1] >> 28 & 15
        second = first
    elif scheme.halves:
        first, second = _byte(raw, plane, layout) & 15, _byte(raw, plane, layout) >> 4
    elif scheme.steps == "nibbles":
        first = _byte(raw, plane, layout) >> (group & 1) * 4 & 15
        second = first
    else:
        first = tl.full(raw[0].shape, 1, tl.int32)
        second = first
    if scheme.odd:
        first, second = 2 * first + 1, 2 * second + 1
    return first, second


@triton.jit
def decode_scale(
    raw: tl.tuple, group: tl.tensor, exponent: tl.tensor, layout: tl.constexpr, offsets: tl.constexpr
) -> tl.tuple:
    """The steps of both halves, and the scale in the row's unit. Without `halves` the scale includes the step.

    With `offsets`, the same for the group's offset. Every product here is exact.
    """
    first, second = _steps(raw, group, layout, offsets)
    scale = raw[len(layout.words) + offsets].to(tl.float32) * (two_to(-exponent) * layout.scheme.factor)
    if not layout.scheme.halves:
        scale *= first.to(tl.float32)
    return first, second, scale


@triton.jit
def split_stepped(quads: tl.tuple, steps: tl.tuple) -> tl.tuple:
    """Each half times its step, as sixteen words like a wide group's. Two weights, made positive, share a product."""
    highs: tl.tuple = ()
    lows: tl.tuple = ()
    for i in tl.static_range(8):
        raised, step = quads[i] ^ _SIGNS, steps[i // 4]
        bias = (0x8080 - step * 128) * 0x10001
        even, odd = (raised & 0x00FF00FF) * step + bias, _pick(raised, 0, 0x4341) * step + bias
        highs += (_pick(even, odd, 0x7351) ^ _SIGNS,)
        lows += (_pick(even, odd, 0x6240) ^ _SIGNS,)
    return highs + lows


@triton.jit
def unpack(quads: tl.tuple) -> tl.tensor:
    """Eight words, each a row or a column of groups, as int8 [groups, 32]."""
    even = tl.join(tl.join(quads[0], quads[4]), tl.join(quads[2], quads[6]))
    odd = tl.join(tl.join(quads[1], quads[5]), tl.join(quads[3], quads[7]))
    words = tl.reshape(tl.join(even, odd), (quads[0].numel, 8, 1))
    return tl.reshape((words >> tl.arange(0, 4)[None, None, :] * 8).to(tl.int8), (quads[0].numel, 32))
