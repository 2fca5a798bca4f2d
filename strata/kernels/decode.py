"""The Triton decoder of every weight type, shared by all the kernels that read weights.

Each element of a tensor here is one group of 32 weights of one row, which a thread decodes in its own registers. A
quad is four weights in the bytes of one word, and a quarter is two of a group's eight quads. dp4a has a thread decode
all four quarters, and the tensor cores give one to each of four threads. `layout` is a quant.tiles.TileLayout.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from strata.kernels.arithmetic import as_float, column_of, side_by_side, two_to
from strata.kernels.constants import TILE_ROWS
from strata.kernels.ptx import (
    await_table,
    blend4,
    fetch_table,
    look_up,
    pick4,
    read4,
    stream,
    thread_zero,
    whole_register,
)
from strata.quant.codebooks import IQ1_LEVELS, IQ2_LEVELS, codebook
from strata.quant.schemes import SCHEMES, Scheme
from strata.quant.types import WeightType

_ONES, _SIGNS = tl.constexpr(0x01010101), tl.constexpr(~0x7F7F7F7F)


def packed_codebook(kind: WeightType) -> NDArray[np.int32]:
    """Four words with the type's levels as bytes, and then a word for each entry of its codebook.

    A type with sixteen levels keeps their magnitudes, and has no entries. An entry is four signed bytes, or eight
    nibbles that each name one of three levels. A sign or a shift adds 4 to a nibble, so the second word has those
    levels negated or shifted.
    """
    scheme = SCHEMES[kind]
    levels, entries = np.zeros(16, np.int8), np.zeros(0, np.int32)
    if scheme.codes == "levels":
        levels[:] = np.abs(scheme.levels)
    elif scheme.codes == "quads":
        entries = codebook(kind).view(np.int32).ravel()
    elif scheme.codes == "octets":
        levels[:3] = IQ1_LEVELS if scheme.signs == "shift" else IQ2_LEVELS
        levels[4:7] = levels[:3] - 2 if scheme.signs == "shift" else -levels[:3]
        entries = (np.searchsorted(levels[:3], codebook(kind)) << 4 * np.arange(8)).sum(axis=1)
    assert len(entries) == scheme.entries
    return np.concatenate([levels.view(np.int32), entries], dtype=np.int32)


@triton.jit
def fetch_codebook(codebook: tl.tensor, layout: tl.constexpr) -> tl.tuple:
    """Start to bring any entries into shared memory, and any levels into registers. Returns a table and four words.

    As constants, or as values that all threads share, the levels would be moved into a register anew for each use.
    """
    table, levels = codebook + 4, ()
    if layout.scheme.codes == "levels" or layout.scheme.codes == "octets":
        levels = read4(codebook + thread_zero())
    if layout.scheme.signs != "":
        table = fetch_table(table, layout.scheme.entries)
    return table, levels


@triton.jit
def await_codebook(book: tl.tuple, layout: tl.constexpr) -> tl.tuple:
    """The `book` that the decoder takes, from that of `fetch_codebook`."""
    table, levels = book
    if layout.scheme.signs != "":
        table = await_table(table)
    return table, levels


@triton.constexpr_function
def _scale_type(scheme: Scheme) -> tl.dtype:
    return tl.uint8 if scheme.scale == "e8m0" else tl.float16


@triton.jit
def _load(
    base: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    layout: tl.constexpr,
    plane: tl.constexpr,
    kind: tl.constexpr,
    READ_ONCE: tl.constexpr = False,
    RUN: tl.constexpr = 1,
) -> tl.tensor:
    """Weights bypass L1 or leave it first, so that it keeps the activations. An item may hold a RUN of rows."""
    size: tl.constexpr = kind.primitive_bitwidth // 8
    ITEMS: tl.constexpr = TILE_ROWS // RUN
    tile = base.to(tl.pointer_type(kind)) + (row // ITEMS).to(tl.int64) * (layout.size // size) + row % ITEMS
    at = tile + group // plane.value.span * ITEMS + plane.value.start // size
    return tl.load(at, eviction_policy="evict_first") if READ_ONCE else tl.load(at, cache_modifier=".cg")


@triton.jit
def row_exponents(base: tl.tensor, row: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    return _load(base, row, 0, layout, tl.constexpr(layout.exponents), tl.int8).to(tl.int32)


@triton.constexpr_function
def _run_type(kind: tl.dtype, count: int) -> tl.dtype:
    """The integer that holds so many items."""
    return tl.dtype(f"uint{kind.primitive_bitwidth * count}")


@triton.jit
def fetch(
    base: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    layout: tl.constexpr,
    READ_ONCE: tl.constexpr = False,
    runs: tl.tensor = None,
) -> tl.tuple:
    """What is stored of some groups: a tuple of their words, one of their scales and one of their bytes.

    `runs` counts the same rows in twos or fours. A run's scales or bytes then stay in one integer until `split_runs`.
    The compiler would part them as soon as they are loaded, and so wait for a load that is meant to run ahead.
    """
    SCALE: tl.constexpr = _scale_type(layout.scheme)
    words: tl.tuple = ()
    scales: tl.tuple = ()
    small: tl.tuple = ()
    for i in tl.static_range(len(layout.words)):
        words += (_load(base, row, group, layout, tl.constexpr(layout.words[i]), tl.int32, READ_ONCE),)
    for i in tl.static_range(len(layout.scales)):
        scales += (_load_small(base, row, runs, group, layout, tl.constexpr(layout.scales[i]), SCALE),)
    for i in tl.static_range(len(layout.bytes)):
        small += (_load_small(base, row, runs, group, layout, tl.constexpr(layout.bytes[i]), tl.uint8),)
    return words, scales, small


@triton.jit
def _load_small(
    base: tl.tensor,
    row: tl.tensor,
    runs: tl.tensor,
    group: tl.tensor,
    layout: tl.constexpr,
    plane: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    if runs is None:
        items = _load(base, row, group, layout, plane, kind)
    else:
        RUN: tl.constexpr = row.numel // runs.numel
        items = whole_register(_load(base, runs, group, layout, plane, _run_type(kind, RUN), False, RUN))
    return items


@triton.jit
def _items(packed: tl.tensor, kind: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    items: tl.tuple = ()
    for i in tl.static_range(RUN):
        items += ((packed >> i * kind.primitive_bitwidth).to(_run_type(kind, 1)).to(kind, bitcast=True),)
    return items


@triton.jit
def _split_planes(planes: tl.tuple, kind: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Each from [groups, runs] to [groups, ROWS]."""
    split: tl.tuple = ()
    for i in tl.static_range(len(planes)):
        items = side_by_side(_items(planes[i], kind, ROWS // planes[i].shape[1]))
        split += (tl.reshape(items, (planes[i].shape[0], ROWS)),)
    return split


@triton.jit
def split_runs(stored: tl.tuple, layout: tl.constexpr) -> tl.tuple:
    words, scales, small = stored
    ROWS: tl.constexpr = words[0].shape[1]
    return words, _split_planes(scales, _scale_type(layout.scheme), ROWS), _split_planes(small, tl.uint8, ROWS)


@triton.constexpr_function
def quads_adjoin(scheme: Scheme) -> bool:
    """Whether quarter q is quads 2q and 2q + 1. Where a word holds several fields, it is quads q and q + 4."""
    return scheme.codes != "bits" or scheme.low not in (2, 4)


@triton.constexpr_function
def _quarter_planes(scheme: Scheme, quarter: int) -> tuple[int, ...]:
    """The planes of words that a quarter is decoded from."""
    if scheme.codes == "wide":
        return 2 * quarter, 2 * quarter + 1, 2 * quarter + 8, 2 * quarter + 9
    if scheme.low == 8:
        return 2 * quarter, 2 * quarter + 1
    if scheme.high:
        return quarter % scheme.low, scheme.low + quarter % scheme.high
    if scheme.low:
        return (quarter % scheme.low,)
    if scheme.codes == "quads":
        return quarter // 2, 2
    return (0,) if scheme.signs == "shift" else (0, 1)


@triton.constexpr_function
def _quarter_plane(scheme: Scheme, quarter: int, index: int) -> int:
    return int(_quarter_planes(scheme, quarter)[index])


@triton.constexpr_function
def _quarter_words(scheme: Scheme) -> int:
    return len(_quarter_planes(scheme, 0))


@triton.jit
def _neighbours(
    tile: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    BEYOND: tl.constexpr,
    plane: tl.constexpr,
    kind: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """A small plane's items of group `group + BEYOND`, for ROWS rows of a tile from `row` on, in one load."""
    BITS: tl.constexpr = kind.primitive_bitwidth
    STRIDE: tl.constexpr = TILE_ROWS * BITS // 8
    at = tile + row * (BITS // 8) + tl.cast(group, tl.uint32) // plane.value.span * STRIDE
    at += plane.value.start + BEYOND // plane.value.span * STRIDE
    return _items(tl.load(at.to(tl.pointer_type(_run_type(kind, ROWS)))), kind, ROWS)


@triton.jit
def thread_exponents(tile: tl.tensor, row: tl.tensor, layout: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """int8, for each of ROWS rows of a tile from `row` on."""
    return _neighbours(tile, row, 0, 0, tl.constexpr(layout.exponents), tl.int8, ROWS)


@triton.jit
def fetch_quarters(
    tile: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    quarter: tl.tensor,
    layout: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    """As `fetch`, with only a quarter's words, for each of GROUPS groups and then each of ROWS rows of a tile.

    Both counts are powers of two, and the first group and the first row are multiples of them.
    """
    scheme: tl.constexpr = layout.scheme
    PLANE: tl.constexpr = layout.groups * TILE_ROWS  # the planes of words come first, and are all of this size
    groups: tl.tuple = ()
    for u in tl.static_range(GROUPS):
        words: tl.tuple = ()
        scales: tl.tuple = ()
        small: tl.tuple = ()
        for i in tl.static_range(_quarter_words(scheme)):
            distance = tl.zeros_like(quarter)  # from the first quarter's plane
            for other in tl.static_range(1, 4):
                planes = _quarter_plane(scheme, other, i) - _quarter_plane(scheme, 0, i)
                distance = tl.where(quarter == other, planes, distance)
            at = tile.to(tl.pointer_type(tl.int32)) + (row + distance * PLANE) + tl.cast(group, tl.uint32) * TILE_ROWS
            words += (stream(at + (_quarter_plane(scheme, 0, i) * PLANE + u * TILE_ROWS), ROWS),)
        for i in tl.static_range(len(layout.scales)):
            scales += (_neighbours(tile, row, group, u, tl.constexpr(layout.scales[i]), _scale_type(scheme), ROWS),)
        for i in tl.static_range(len(layout.bytes)):
            small += (_neighbours(tile, row, group, u, tl.constexpr(layout.bytes[i]), tl.uint8, ROWS),)
        rows: tl.tuple = ()
        for i in tl.static_range(ROWS):
            rows += ((column_of(words, i), column_of(scales, i), column_of(small, i)),)
        groups += (rows,)
    return groups


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    return pick4(low, high, tl.zeros_like(low) + selector)


@triton.jit
def _byte(stored: tl.tuple, index: tl.constexpr) -> tl.tensor:
    return stored[2][index].to(tl.int32)


@triton.jit
def _field(word: tl.tensor, bits: tl.constexpr, quad: tl.tensor) -> tl.tensor:
    return word >> quad // bits * bits & ((1 << bits) - 1) * _ONES


@triton.jit
def _bit_codes(words: tl.tuple, quarter: tl.tensor, scheme: tl.constexpr, centred: tl.constexpr) -> tl.tuple:
    quads: tl.tuple = ()
    for i in tl.static_range(2):
        quad = _field(words[0], scheme.low, 4 * i if scheme.low == 4 else quarter + 4 * i)
        if scheme.high:
            quad |= _field(words[1], scheme.high, quarter + 4 * i) << scheme.low
        if scheme.zero and centred:  # subtracts from each byte without a borrow
            quad = quad + (128 - scheme.zero) * _ONES ^ _SIGNS
        quads += (quad,)
    return quads


@triton.constexpr_function
def _negative_first(scheme: Scheme) -> bool:
    """Whether the first eight levels are the negative ones, or the last eight."""
    return scheme.levels[1] < 0


@triton.jit
def _level_codes(word: tl.tensor, magnitudes: tl.tuple, scheme: tl.constexpr, centred: tl.constexpr) -> tl.tuple:
    """Look each nibble up in both halves of the levels, with its top bit flipped for the second.

    Where that bit is set, `pick4` gives the sign of a magnitude, which is 0. So only the right half counts.
    """
    flipped = word ^ ~0x77777777
    quads: tl.tuple = ()
    for i in tl.static_range(2):
        first = pick4(magnitudes[0], magnitudes[1], word >> 16 * i)
        last = pick4(magnitudes[2], magnitudes[3], flipped >> 16 * i)
        raised = (last - first if _negative_first(scheme) else first - last) + _SIGNS  # so no byte borrows
        quads += (raised ^ _SIGNS if centred else raised,)
    return quads


@triton.jit
def _octet_signs(word: tl.tensor, octet: tl.tensor, scheme: tl.constexpr, OTHERS: tl.constexpr) -> tl.tensor:
    """Each of an octet's signs at bit 2 of its nibble, where it sends `pick4` to its second word, or OTHERS."""
    signs = word >> octet << 2
    if scheme.signs == "parity":  # the product adds the seven stored signs up in the top nibble
        signs = signs & 0x04444444 | OTHERS
        signs |= (signs - OTHERS) * 0x11111111 & 0x40000000
    else:
        signs = signs & 0x44444444 | OTHERS
    return signs


@triton.jit
def _quad_codes(stored: tl.tuple, quarter: tl.tensor, book: tl.tuple, scheme: tl.constexpr) -> tl.tuple:
    indices, signs = stored[0]
    selectors = _octet_signs(signs, quarter, scheme, 0x32103210)
    quads: tl.tuple = ()
    for i in tl.static_range(2):
        ninth = _byte(stored, 0) << -2 * quarter + (10 - i) & 0x400 if scheme.index == "bytes" else 0
        entry = look_up(book[0], indices, quarter % 2 * 2 + i, ninth)
        quads += (blend4(entry, 0x01010100 - entry, selectors >> i * 16),)  # no byte is 0, so this negates each
    return quads


@triton.jit
def _octet_codes(stored: tl.tuple, octet: tl.tensor, book: tl.tuple, scheme: tl.constexpr) -> tl.tuple:
    words = stored[0]
    table, levels = book
    if scheme.signs == "shift":
        top = (_byte(stored, 0) | _byte(stored, 1) << 8) >> octet * (4 if scheme.index == "nibbles" else 3)
        entry = look_up(table, words[0], octet, (top & 7) << 10)
        shift = top >> 3 & 1 if scheme.index == "nibbles" else _byte(stored, 1) >> 7
        selectors = entry | shift * 0x44444444
    else:
        if scheme.index == "bytes":
            beyond = _byte(stored, 0) << -2 * octet + 10 & 0xC00
        else:
            beyond = words[1] >> octet + 18 & 0x400 if scheme.index == "signs" else 0
        selectors = look_up(table, words[0], octet, beyond) | _octet_signs(words[1], octet, scheme, 0)
    return pick4(levels[0], levels[1], selectors), pick4(levels[0], levels[1], selectors >> 16)


@triton.jit
def decode_quarter(
    stored: tl.tuple, quarter: tl.tensor, book: tl.tuple, scheme: tl.constexpr, centred: tl.constexpr = True
) -> tl.tuple:
    """Two quads of signed bytes. A wide quarter has four: those of its high bytes, then those of its low ones.

    The words of `stored` are those of the `_quarter_planes`. Unless `centred`, the scheme's zero is not yet subtracted.
    """
    if scheme.codes == "wide" or scheme.low == 8:
        quads = stored[0]
    elif scheme.codes == "bits":
        quads = _bit_codes(stored[0], quarter, scheme, centred)
    elif scheme.codes == "levels":
        quads = _level_codes(stored[0][0], book[1], scheme, centred)
    elif scheme.codes == "quads":
        quads = _quad_codes(stored, quarter, book, scheme)
    else:
        quads = _octet_codes(stored, quarter, book, scheme)
    return quads


@triton.jit
def decode_codes(stored: tl.tuple, book: tl.tuple, layout: tl.constexpr, centred: tl.constexpr = True) -> tl.tuple:
    """A whole group's eight quads, in order. A wide group has sixteen: its high bytes, then its low ones."""
    scheme: tl.constexpr = layout.scheme
    words = stored[0]
    if scheme.codes == "wide":
        quads = words
    else:
        quarters: tl.tuple = ()
        for quarter in tl.static_range(4):
            needed: tl.tuple = ()
            for i in tl.static_range(_quarter_words(layout.scheme)):
                needed += (words[_quarter_plane(layout.scheme, quarter, i)],)
            quarters += (decode_quarter((needed, stored[1], stored[2]), quarter, book, scheme, centred),)
        quads = ()
        for i in tl.static_range(8):
            quads += (quarters[i // 2][i % 2] if quads_adjoin(layout.scheme) else quarters[i % 4][i // 4],)
    return quads


@triton.jit
def _steps(stored: tl.tuple, group: tl.tensor, layout: tl.constexpr, offsets: tl.constexpr) -> tl.tuple:
    """The steps of a group's halves, or the steps of their offsets."""
    scheme: tl.constexpr = layout.scheme
    # The offsets' steps, if there are any, come after the others.
    plane: tl.constexpr = len(layout.bytes) - (2 if scheme.offset_reach > 0 and not offsets else 1)
    if scheme.steps == "bytes":
        second = _byte(stored, plane) << 24 >> 24
        first = _byte(stored, plane - 1 if scheme.halves else plane) << 24 >> 24
    elif scheme.steps == "signs":
        first = stored[0][len(stored[0]) - 1] >> 28 & 15
        second = first
    elif scheme.steps == "triples":
        first = _byte(stored, plane) >> 4 & 7
        second = first
    elif scheme.halves:
        first, second = _byte(stored, plane) & 15, _byte(stored, plane) >> 4
    elif scheme.steps == "nibbles":
        first = _byte(stored, plane) >> (group & 1) * 4 & 15
        second = first
    else:
        first = tl.full(stored[0][0].shape, 1, tl.int32)
        second = first
    if scheme.odd:
        first, second = 2 * first + 1, 2 * second + 1
    return first, second


@triton.jit
def _from_e8m0(byte: tl.tensor) -> tl.tensor:
    """The byte is an f32's exponent field, except that 0 stands for the subnormal 2**-127."""
    return as_float(tl.maximum(byte.to(tl.int32) << 23, 1 << 22))


@triton.jit
def decode_scale(
    stored: tl.tuple, group: tl.tensor, exponent: tl.tensor, layout: tl.constexpr, offsets: tl.constexpr
) -> tl.tuple:
    """The steps of both halves, and the scale in the row's unit. Without `halves` the scale includes the step.

    With `offsets`, the same for the group's offset. Every product here is exact, unless it is too small for an f32.
    """
    first, second = _steps(stored, group, layout, offsets)
    raw = stored[1][1 if offsets else 0]
    scale = _from_e8m0(raw) if layout.scheme.scale == "e8m0" else raw.to(tl.float32)
    scale *= two_to(-exponent) * layout.scheme.factor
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
