"""The numpy decoder of every weight type: planes to integer codes and f32 scales."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.cpu.products import Groups
from strata.errors import ModelError
from strata.quant.codebooks import codebook
from strata.quant.planes import Planes, read_planes, read_wide, scale_values
from strata.quant.schemes import SCHEMES, Scheme
from strata.quant.types import StoredTensor

Array = NDArray[Any]
Floats = NDArray[np.float32]


def decode(matrix: StoredTensor) -> Groups:
    """Decode a [rows, inputs] matrix."""
    if matrix.type.quantized:
        groups = _decode_planes(read_planes(matrix))
        return Groups._make(array if array is None else np.ascontiguousarray(array) for array in groups)
    codes, exponents = read_wide(matrix)
    return Groups(codes, np.ldexp(np.float32(1), exponents))


def _decode_planes(planes: Planes) -> Groups:
    """The codes and the offset steps are transposed views."""
    scheme = SCHEMES[planes.type]
    units = np.ldexp(np.float32(1), planes.exponents)
    words = [np.ascontiguousarray(plane.T) for plane in planes.words]
    groups = len(words[0])
    small = [plane.T.repeat(groups // plane.shape[1], axis=0) for plane in planes.bytes]
    scales: list[Array] = [
        (scale_values(scheme, plane.T) / units).repeat(groups // plane.shape[1], axis=0) for plane in planes.scales
    ]
    scale: Array = scales[0] * scheme.factor
    offset_scale = scales[1] if scheme.offset_reach else None
    codes = _looked_up(scheme, planes, words, small) if scheme.signs else _sliced(scheme, words)
    if not scheme.steps:
        return Groups(codes.mT, units, scale, None, offset_scale)

    steps, offset_steps = _steps(scheme, words, small)
    if scheme.halves:
        codes = steps.astype(np.int16).repeat(numerics.GROUP // 2, axis=-1) * codes
        return Groups(codes.mT, units, scale, None if offset_steps is None else offset_steps.mT, offset_scale)
    return Groups(codes.mT, units, scale * steps, None, scales[1] * offset_steps if offset_steps is not None else None)


def dequantize(matrix: StoredTensor) -> Floats:
    """f32 [rows, inputs]: the weights as the engine sees them."""
    if matrix.type.quantized:  # only products need a row's unit, in which its smallest e8m0 scales can underflow
        planes = read_planes(matrix)
        groups = _decode_planes(replace(planes, exponents=np.zeros_like(planes.exponents)))
    else:
        groups = decode(matrix)
    values = groups.codes.astype(np.float32)
    if groups.scales is not None:
        values *= groups.scales[:, None]
        if groups.offset_scales is not None:
            steps = np.float32(1) if groups.offset_steps is None else groups.offset_steps.repeat(numerics.GROUP // 2, 1)
            values += steps * groups.offset_scales[:, None]
        values = values.transpose(2, 0, 1).reshape(matrix.shape)
    return np.asarray(values[:, : matrix.shape[1]] * groups.units[:, None], np.float32)


def dequantize_rows(rows: StoredTensor) -> Floats:
    """For rows that tokens looked up. A damaged one becomes NaN, and so fails its request alone."""
    try:
        return dequantize(rows)
    except ModelError:
        if (half := rows.shape[0] // 2) == 0:
            return np.full(rows.shape, np.nan, np.float32)
    return np.concatenate([dequantize_rows(rows.rows(part)) for part in (slice(half), slice(half, None))])


def _join(quads: list[Array]) -> NDArray[np.int8]:
    """Words of four signed bytes, as bytes along a new last axis."""
    out = np.empty((*quads[0].shape, len(quads)), np.uint32)
    return np.stack(quads, axis=-1, out=out).view(np.int8)


def _sliced(scheme: Scheme, words: list[Array]) -> NDArray[np.int8]:
    def field(first: int, bits: int) -> NDArray[np.int8]:
        if bits == 8:
            return _join(words)
        mask = ((1 << bits) - 1) * 0x01010101
        return _join([words[first + quad % bits] >> bits * (quad // bits) & mask for quad in range(8)])

    if scheme.codes == "levels":
        return _level_pairs(scheme.levels).take(_join(words).view(np.uint8)).view(np.int8)
    codes = field(0, scheme.low)
    if scheme.high:
        codes |= field(scheme.low, scheme.high) << scheme.low
    if scheme.zero:
        codes -= np.int8(scheme.zero)
    return codes


@cache
def _level_pairs(levels: tuple[int, ...]) -> NDArray[np.uint16]:
    """The levels of a byte's two codes, the low one first. This halves the lookups."""
    return np.array([(low, high) for high in levels for low in levels], np.int8).view(np.uint16).ravel()


def _looked_up(scheme: Scheme, planes: Planes, words: list[Array], small: list[Array]) -> NDArray[np.int8]:
    book = codebook(planes.type)
    runs = numerics.GROUP // book.shape[1]
    indices = _join(words[: runs // 4]).view(np.uint8).astype(np.uint16)
    order = np.arange(runs, dtype=np.uint8)
    if scheme.signs == "shift":
        top = (small[0] | small[1].astype(np.uint16) << 8)[..., None]
        tops = top >> order * (4 if scheme.index == "nibbles" else 3)
        shifts = tops >> 3 & 1 if scheme.index == "nibbles" else top >> 15
        codes = book.take(indices | (tops & 7) << 8, axis=0) - 2 * shifts.astype(np.int8)[..., None]
        return np.asarray(codes, np.int8).reshape(*indices.shape[:2], -1)

    signs = words[-1]
    if scheme.index:
        tops, bits = (small[0], 8 // runs) if scheme.index == "bytes" else ((signs >> 28).astype(np.uint8), 1)
        indices |= (tops[..., None] >> order * bits & (1 << bits) - 1).astype(np.uint16) << 8
    if scheme.signs == "parity":
        signs = signs & 0x0FFFFFFF
        signs |= np.bitwise_xor.reduce([signs >> shift for shift in range(0, 28, 4)]) << 28
    flips = _join([_spread_nibbles(signs >> 16 * (quad % 2) + quad // 2) for quad in range(8)])
    codes = book.view(f"u{book.shape[1]}").take(indices).view(np.int8)
    codes ^= -flips  # a negation where a sign is set
    codes += flips
    return np.asarray(codes)


def _spread_nibbles(words: Array) -> Array:
    """The lowest bit of each of a word's first four nibbles, as its four bytes."""
    bits = words & 0x1111
    bits |= bits << 8
    bits &= 0x00110011
    bits |= bits << 4
    bits &= 0x01010101
    return bits


def _steps(scheme: Scheme, words: list[Array], small: list[Array]) -> tuple[Array, Array | None]:
    """int8 steps and offset steps: [groups, rows, 2] for a type with halves, else [groups, rows]."""
    if scheme.steps == "bytes":
        signed = [plane.view(np.int8) for plane in small]
        return (
            (np.stack(signed, axis=-1), None)
            if scheme.halves
            else (signed[0], signed[1] if scheme.offset_reach else None)
        )

    def nibbles(plane: Array) -> Array:
        return np.stack([plane & 15, plane >> 4], axis=-1).view(np.int8)

    if scheme.offset_reach:
        return nibbles(small[0]), nibbles(small[1])
    if scheme.steps == "signs":
        steps = (words[-1] >> 28).astype(np.int8)
    elif scheme.steps == "triples":
        steps = (small[1] >> 4 & 7).view(np.int8)
    elif scheme.halves:
        steps = nibbles(small[-1])
    else:  # two groups share a byte
        steps = nibbles(small[-1][::2]).transpose(0, 2, 1).reshape(small[-1].shape)
    return 2 * steps + 1, None
