"""The block layouts of ggml's quantized types, split into planes. Nothing else knows those layouts.

ggml stores an array of structs, and planes are the struct of arrays: a plane holds one word, byte or scale for each
group of 32 weights (or for each 2 or 8 groups). A step is a group's integer sub-scale, and an octet is 8 weights.
All types share a few encodings:

- A field of b bits a weight is b words, read as 4b bytes: byte j holds weights j, j + 4b, j + 8b, ..., lowest first.
  So one shift and one mask of a word yield four neighbouring weights.
- Codes that pick one of 16 levels are nibbles in the order of their weights, so half a word is a byte selector.
- A sign word has the sign of weight e of octet j at bit 4e + j, which one shift turns into a byte selector.
- Index bits come before steps among the byte planes, and the steps of the offsets last.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.quant.types import WeightType

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Array = NDArray[Any]


class Fields(NamedTuple):
    """The planes of some blocks. Each array has the blocks on its first axis and their items, in order, after it."""

    words: Sequence[Array]
    bytes: Sequence[Array]
    scales: Sequence[Array]  # f16, or uint8 for e8m0: the scale, then the offset's scale if there is one


def _with_ternary_digits() -> Bytes:
    """uint8 [256, 6]: each byte, and then the first five base-3 digits of the fraction byte / 256."""
    byte = np.arange(256)[:, None]
    return np.hstack([byte, byte * 3 ** np.arange(1, 6) // 256 % 3]).astype(np.uint8)


# For a type whose codes are not plain bits: a table that replaces each stored byte with several that spell them out.
EXPANSIONS: Mapping[WeightType, Bytes] = {WeightType.TQ1_0: _with_ternary_digits()}


def split_blocks(kind: WeightType, blocks: Bytes) -> Fields:
    """Take uint8 [blocks, kind.block_bytes] apart."""
    return split_expanded(kind, EXPANSIONS[kind].take(blocks, axis=0) if kind in EXPANSIONS else blocks)


def split_expanded(kind: WeightType, expanded: Bytes) -> Fields:
    """The same, after the type's table in EXPANSIONS, if any. This only moves, repeats and inverts bits."""
    return _SPLITTERS[kind](expanded.reshape(len(expanded), -1))


def mxfp4_rows(pairs: Bytes, scales: Bytes) -> Bytes:
    """Rows of ggml's MXFP4 blocks, from a Hugging Face checkpoint's `*_blocks` and `*_scales`. No value changes.

    pairs   uint8 [..., groups, 16]  byte j holds weights 2j and 2j + 1, where ggml's holds weights j and j + 16
    scales  uint8 [..., groups]

    Returns uint8 [..., groups * 17].
    """
    codes = _parts(pairs, 4).reshape(*scales.shape, 32)
    blocks = np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], axis=-1)
    return blocks.reshape(*scales.shape[:-1], -1)


def _cut(blocks: Bytes, *sizes: int) -> list[Bytes]:
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=1)


def _f16(field: Bytes) -> Array:
    return field.view(np.float16)


def _words(field: Bytes, per_group: int) -> list[Words]:
    """A field whose groups lie one after another, as one plane for each of a group's words."""
    return list(np.moveaxis(field.view(np.uint32).reshape(len(field), -1, per_group), -1, 0))


def _parts(packed: Array, bits: int, axis: int = -1, count: int | None = None) -> Array:
    """The fields of `bits` bits in each item, lowest first, on a new axis."""
    shifts = range(0, bits * (count or packed.itemsize * 8 // bits), bits)
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in shifts], axis)


def _field(values: Bytes, bits: int) -> list[Words]:
    """Pack uint8 [blocks, ...], which lists each block's weights in order, as a field of `bits` bits."""
    quads = _words(values.reshape(len(values), -1), 8)
    return [np.bitwise_or.reduce([quad << bits * i for i, quad in enumerate(quads[w::bits])]) for w in range(bits)]


def _interleaved(field: Bytes, bits: int, stride: int) -> Bytes:
    """The weights of a K-quant field, where a byte holds weights that are `stride` apart."""
    return _parts(field.reshape(len(field), -1, stride), bits, axis=2)


def _nibbles_in_order(field: Bytes) -> list[Words]:
    """From groups of 16 bytes, of which byte j holds weights j and j + 16."""
    even, odd = (field[:, first::2].reshape(len(field), -1, 8) for first in range(2))
    return _words(np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 0xF0], axis=2), 4)


@cache
def _transposed_halves(rows: int, bits: int) -> Words:
    """Where the low 16 bits of a word go when the word, as `rows` rows of `bits`-bit cells, is transposed."""
    columns = 32 // bits // rows
    cells = _parts(np.arange(1 << 16, dtype=np.uint32), bits, axis=0, count=16 // bits)
    moved = [cell << bits * (i % columns * rows + i // columns) for i, cell in enumerate(cells)]
    return np.asarray(np.bitwise_or.reduce(moved), np.uint32)


def _transpose(words: Array, rows: int, bits: int = 1) -> Words:
    table = _transposed_halves(rows, bits)
    halves = np.ascontiguousarray(words).view(np.uint16)
    return np.asarray(table.take(halves[..., ::2]) | table.take(halves[..., 1::2]) << bits * rows // 2, np.uint32)


def _parity_signs(word: Words) -> Words:
    """A word of four 7-bit sign runs under a top nibble, as a sign word that keeps the nibble."""
    octets = word & 0x7F | word << 1 & 0x7F00 | word << 2 & 0x7F0000 | word << 3 & 0x7F000000
    return np.asarray(_transpose(octets, 4) | word & 0xF0000000, np.uint32)


def _six_bit_pairs(packed: Bytes) -> list[Bytes]:
    """The steps and offset steps of Q4_K and Q5_K."""
    steps, offsets, tails = _cut(packed, 4, 4, 4)
    return [
        np.hstack([head & 63, tail | head >> 6 << 4]) for head, tail in ((steps, tails & 15), (offsets, tails >> 4))
    ]


def _q8_0(blocks: Bytes) -> Fields:
    scale, codes = _cut(blocks, 2, 32)
    return Fields(_words(codes, 8), [], [_f16(scale)])


def _q4(blocks: Bytes) -> Fields:
    """Q4_0, and Q4_1 with its second scale."""
    return Fields(_words(blocks[:, -16:], 4), [], list(_f16(blocks[:, :-16]).T))


def _q5(blocks: Bytes) -> Fields:
    """Q5_0, and Q5_1 with its second scale."""
    high = _transpose(blocks[:, -20:-16].view(np.uint32), 8)
    return Fields([*_words(blocks[:, -16:], 4), high], [], list(_f16(blocks[:, :-20]).T))


def _q2_0(blocks: Bytes) -> Fields:
    scale, codes = _cut(blocks, 2, 16)
    quads = codes.reshape(-1, 2, 4, 2)  # a byte is four neighbours; even and odd bytes go to a word each
    words = [np.ascontiguousarray(quads[..., w]).view(np.uint32) for w in range(2)]
    return Fields([_transpose(word, 4, bits=2) for word in words], [], [_f16(scale)])


def _q2_k(blocks: Bytes) -> Fields:
    steps, codes, scale, minimum = _cut(blocks, 16, 64, 2, 2)
    first, second = steps[:, ::2], steps[:, 1::2]
    pairs = [first & 15 | second << 4, first >> 4 | second & 0xF0]
    return Fields(_field(_interleaved(codes, 2, 32), 2), pairs, [_f16(scale), -_f16(minimum)])


def _q3_k(blocks: Bytes) -> Fields:
    high, low, steps_low, steps_high, scale = _cut(blocks, 32, 64, 8, 4, 2)
    steps = (_interleaved(steps_low, 4, 8).reshape(-1, 16) | _interleaved(steps_high, 2, 4).reshape(-1, 16) << 4) - 32
    words = _field(_interleaved(low, 2, 32), 2) + _field(_interleaved(high, 1, 32), 1)
    return Fields(words, [steps[:, ::2], steps[:, 1::2]], [_f16(scale)])


def _q4_k(blocks: Bytes) -> Fields:
    """Q4_K, and Q5_K with its fifth bits between the steps and the rest."""
    scale, minimum, steps, high, low = _cut(blocks, 2, 2, 12, blocks.shape[1] - 144, 128)
    words = _field(_interleaved(low, 4, 32), 4) + (_field(_interleaved(high, 1, 32), 1) if high.shape[1] else [])
    return Fields(words, _six_bit_pairs(steps), [_f16(scale), -_f16(minimum)])


def _q6_k(blocks: Bytes) -> Fields:
    low, high, steps, scale = _cut(blocks, 128, 64, 16, 2)
    words = _field(_interleaved(low, 4, 64), 4) + _field(_interleaved(high, 2, 32), 2)
    return Fields(words, [steps[:, ::2], steps[:, 1::2]], [_f16(scale)])


def _iq4_nl(blocks: Bytes) -> Fields:
    scale, codes = _cut(blocks, 2, 16)
    return Fields(_nibbles_in_order(codes), [], [_f16(scale)])


def _iq4_xs(blocks: Bytes) -> Fields:
    scale, steps_high, steps_low, codes = _cut(blocks, 2, 2, 4, 128)
    steps = (_parts(steps_low, 4).reshape(-1, 8) | _parts(steps_high, 2).reshape(-1, 8) << 4) - 32
    return Fields(_nibbles_in_order(codes), [steps], [_f16(scale)])


def _iq3_s(blocks: Bytes) -> Fields:
    scale, indices, ninth_bits, signs, steps = _cut(blocks, 2, 64, 8, 32, 4)
    return Fields([*_words(indices, 2), _transpose(signs.view(np.uint32), 4)], [ninth_bits, steps], [_f16(scale)])


def _iq3_xxs(blocks: Bytes) -> Fields:
    scale, indices, signs = _cut(blocks, 2, 64, 32)
    return Fields([*_words(indices, 2), _parity_signs(signs.view(np.uint32))], [], [_f16(scale)])


def _iq2_s(blocks: Bytes) -> Fields:
    scale, indices, signs, top_bits, steps = _cut(blocks, 2, 32, 32, 8, 8)
    return Fields([indices.view(np.uint32), _transpose(signs.view(np.uint32), 4)], [top_bits, steps], [_f16(scale)])


def _iq2_xs(blocks: Bytes) -> Fields:
    scale, entries, steps = _cut(blocks, 2, 64, 8)
    indices, tops = (np.ascontiguousarray(entries[:, half::2]).view(np.uint32) for half in range(2))
    # The eighth sign's place holds index bit 9.
    signs = _transpose(tops >> 1 & 0x7F7F7F7F | (tops & 0x01010101) << 7, 4)
    return Fields([indices, signs], [steps], [_f16(scale)])


def _iq2_xxs(blocks: Bytes) -> Fields:
    scale, rest = _cut(blocks, 2, 64)
    indices, signs = _words(rest, 2)
    return Fields([indices, _parity_signs(signs)], [], [_f16(scale)])


def _iq1_m(blocks: Bytes) -> Fields:
    indices, tops, packed = _cut(blocks, 32, 16, 8)
    quarters = packed.view(np.uint16)  # each is four 3-bit steps under a nibble of the scale
    scale = np.bitwise_or.reduce([quarters[:, i] >> 12 << 4 * i for i in range(4)]).view(np.float16)
    steps = _parts(quarters, 3, count=4).reshape(-1, 8, 2).astype(np.uint8)
    return Fields([indices.view(np.uint32)], [tops[:, ::2], tops[:, 1::2], steps[..., 0] | steps[..., 1] << 4], [scale])


def _mxfp4(blocks: Bytes) -> Fields:
    scale, codes = _cut(blocks, 1, 16)
    return Fields(_nibbles_in_order(codes), [], [scale])


def _iq1_s(blocks: Bytes) -> Fields:
    scale, indices, tops = _cut(blocks, 2, 32, 16)
    return Fields([indices.view(np.uint32)], [tops[:, ::2], tops[:, 1::2]], [_f16(scale)])


def _tq1_0(expanded: Bytes) -> Fields:
    """The codes are stored in runs of 32, 16 and 4 bytes, and each byte is now followed by its five digits.

    A run's weights are the first digits of all its bytes, then the second digits, and so on.
    """
    *runs, scale = _cut(expanded.reshape(len(expanded), -1, 6), 32, 16, 4, 2)
    digits = np.hstack([run[..., 1:].swapaxes(1, 2).reshape(len(run), -1) for run in runs])
    codes = np.asarray(digits[:, :256] & 3, np.uint8)  # the last run's fifth digits are spare; a digit has two bits
    return Fields(_field(codes, 2), [], [_f16(np.ascontiguousarray(scale[..., 0]))])


def _tq2_0(blocks: Bytes) -> Fields:
    codes, scale = _cut(blocks, 64, 2)
    return Fields(_field(_interleaved(codes, 2, 32), 2), [], [_f16(scale)])


_SPLITTERS: Mapping[WeightType, Callable[[Bytes], Fields]] = {
    WeightType.Q8_0: _q8_0,
    WeightType.Q4_0: _q4,
    WeightType.Q4_1: _q4,
    WeightType.IQ4_NL: _iq4_nl,
    WeightType.Q5_0: _q5,
    WeightType.Q5_1: _q5,
    WeightType.Q2_0: _q2_0,
    WeightType.Q2_K: _q2_k,
    WeightType.Q3_K: _q3_k,
    WeightType.Q4_K: _q4_k,
    WeightType.Q5_K: _q4_k,
    WeightType.Q6_K: _q6_k,
    WeightType.IQ4_XS: _iq4_xs,
    WeightType.IQ3_S: _iq3_s,
    WeightType.IQ3_XXS: _iq3_xxs,
    WeightType.IQ2_S: _iq2_s,
    WeightType.IQ2_XS: _iq2_xs,
    WeightType.IQ2_XXS: _iq2_xxs,
    WeightType.IQ1_M: _iq1_m,
    WeightType.MXFP4: _mxfp4,
    WeightType.IQ1_S: _iq1_s,
    WeightType.TQ1_0: _tq1_0,
    WeightType.TQ2_0: _tq2_0,
}
