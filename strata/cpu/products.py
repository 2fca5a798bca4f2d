"""Exact products of one slab of decoded weights. BLAS only ever adds numbers that its floats hold.

Quantized weights: each group's integer dot product s gives the term round(s * (dw * dx)), and its sum of codes gives
another for a type with offsets. For fine weights s counts the rests too. Terms are added as int32, so no blocking can
change a bit. Wide weights: one exact integer dot product a row.

Every helper process imports this module, so it imports little.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata import numerics

Array = NDArray[Any]
f32 = np.float32

_BLOCK_WEIGHTS = 1 << 17  # that are floats at one time. They and the terms should stay in the processor's cache
_BLOCK_TERMS = 1 << 16
_MOST_LAYOUTS = 256
_CACHE_LINE = 64
_ROUNDER = np.array(numerics.ROUNDER, f32)


class Groups(NamedTuple):
    """Decoded rows, with the rows innermost, which BLAS is quickest at.

    weight = (code * scale + offset_step * offset_scale) * unit

    codes          [groups, 32, rows]  int8, or int16 where the steps of the halves are multiplied in
    units          [rows]              f32 powers of two
    scales         [groups, rows]      f32; None for wide rows, whose codes are int16 [rows, inputs]
    offset_steps   [groups, 2, rows]   int8, one for each half; None where `offset_scales` has them multiplied in
    offset_scales  [groups, rows]      f32; None for a type without offsets
    """

    codes: Array
    units: Array
    scales: Array | None = None
    offset_steps: Array | None = None
    offset_scales: Array | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)


class Scratch:
    """One thread's temporaries. New memory would cost more than the arithmetic on it.

    A larger `scale` makes numpy's calls longer, which threads need if they are not to queue for the GIL.
    """

    def __init__(self, scale: int = 1) -> None:
        self.weights, self.terms = _BLOCK_WEIGHTS * scale, _BLOCK_TERMS * scale
        self._buffers: dict[str, Array] = {}
        self._layouts: dict[tuple[int, int, int, int], _Layout] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: type = f32) -> Array:
        """All arrays of one name share their memory."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            memory = np.empty(size + _CACHE_LINE, np.uint8)
            self._buffers[name] = memory[-memory.ctypes.data % _CACHE_LINE :]
            self._layouts.clear()
        return np.ndarray(shape, dtype, self._buffers[name])

    def layout(self, shape: tuple[int, int, int, int]) -> "_Layout":
        if (layout := self._layouts.get(shape)) is None:
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[shape] = _Layout(self, *shape)
        return layout


class _Block(NamedTuple):
    """Some groups whose terms are rounded together.

    parts   fewer groups that are floats at one time: which, their x, room for their weights, and their part of `exact`
    dx      [groups, rows, 1]
    exact   [groups, rows, outputs]  their dot products, and then their terms. `terms` is the same memory as uint32
    scales  [groups, rows, outputs]  room for dw * dx
    """

    groups: slice
    parts: list[tuple[slice, Array, Array, Array]]
    dx: Array
    exact: Array
    terms: Array
    scales: Array


class _Layout:
    """The temporaries for quantized weights of one shape. With one row, slicing them takes as long as using them."""

    def __init__(self, scratch: Scratch, rows: int, columns: int, groups: int, outputs: int) -> None:
        self.x = scratch.array("x", (rows, columns))
        self.total = scratch.array("total", (rows, outputs), np.uint32)
        self.signed_total = self.total.view(np.int32)
        self.unit = self.x[:, -1:] if rows > 1 else self.x[0, -1, ...]  # numpy is quicker with no axes to broadcast

        inputs = groups * numerics.GROUP
        codes, dx, sums = np.split(self.x[:, :-1], [inputs, inputs + groups], axis=1)
        self.code_blocks = _blocks(codes, dx, outputs, scratch)
        self.sum_blocks = _blocks(sums, dx, outputs, scratch) if sums.size else []


def _blocks(x: Array, dx: Array, outputs: int, scratch: Scratch) -> list[_Block]:
    """For x [rows, groups * n] with the scales dx [rows, groups]."""
    rows, groups = dx.shape
    x = x.reshape(rows, groups, -1).swapaxes(0, 1)
    block_size = min(max(scratch.terms // (rows * outputs), 1), groups)
    part_size = min(max(scratch.weights // (x.shape[2] * outputs), 1), block_size)
    floats = scratch.array("weights", (part_size, x.shape[2], outputs))
    all_exact, all_scales = (scratch.array(name, (block_size, rows, outputs)) for name in ("exact", "scales"))
    blocks = []
    for start in range(0, groups, block_size):
        stop, parts = min(start + block_size, groups), []
        exact, scales = all_exact[: stop - start], all_scales[: stop - start]
        for first in range(start, stop, part_size):
            last = min(first + part_size, stop)
            parts.append(
                (slice(first, last), x[first:last], floats[: last - first], exact[first - start : last - start])
            )
        blocks.append(
            _Block(slice(start, stop), parts, dx.T[start:stop, :, None], exact, exact.view(np.uint32), scales)
        )
    return blocks


Task = tuple[int, int, int, int]
"""Which of a product's factors a slab reads, the first and the end of its rows of `out`, and its first column."""


def multiply_slab(
    arrays: Sequence[Array], sources: list[int] | None, scratch: Scratch, task: Task, weights: Groups
) -> None:
    """Fill in a task's block of `out`, f32 [rows, outputs], which is the last of the arrays.

    The others are the factors: the activations as floats, once for each form that some slab reads. A row has, side by
    side, f32 codes [groups * 32], scales [groups], sums [groups * 2] unless it is fine, and its unit. Or it has f64
    wide codes and its unit. Row i of `out` is made from row sources[i] of those, or without `sources` from row i.
    """
    form, start, stop, column = task
    factors, outputs = arrays[form], len(weights.units)
    height = stop - start if weights.scales is None else scratch.terms // outputs or 1
    for first in range(start, stop, height):
        last = min(first + height, stop)
        if sources is None:
            x = factors[first:last]
        elif last - first == 1:
            x = factors[sources[first], None]
        else:
            x = factors.take(sources[first:last], axis=0)
        out = arrays[-1][first:last, column : column + outputs]
        if weights.scales is None:
            out[...], unit = _wide_sums(x[:, :-1], weights.codes, scratch), x[:, -1:].astype(f32)
        else:
            layout = scratch.layout(x.shape + weights.scales.shape)
            layout.x[...] = x
            _sum_terms(layout, weights, weights.scales)
            out[...], unit = layout.signed_total, layout.unit
        out *= weights.units
        out *= unit


def _wide_sums(x: Array, codes: Array, scratch: Scratch) -> Array:
    """f64 [rows, outputs]."""
    outputs, inputs = codes.shape
    totals = np.empty((len(x), outputs))
    stride = max(scratch.weights * min(len(x), 16) // (2 * inputs), 1)  # BLAS packs x anew for each block
    for first in range(0, outputs, stride):
        block = codes[first : first + stride]
        floats = scratch.array("weights", block.shape, np.float64)
        floats[...] = block
        np.matmul(x, floats.T, totals[:, first : first + stride])
    totals += 0.0  # an integer zero has no sign
    return totals


def _sum_terms(layout: _Layout, weights: Groups, scales: Array) -> None:
    """Fill in the layout's total. Each term comes with ROUNDER_BITS too many, so the sum starts that much lower."""
    count = len(scales) if weights.offset_scales is None else 2 * len(scales)
    first, *others = layout.code_blocks
    start = -count * numerics.ROUNDER_BITS % 2**32
    np.add.reduce(_terms(first, weights.codes, scales), 0, np.uint32, out=layout.total, initial=start)
    for block in others:
        _add(layout.total, _terms(block, weights.codes, scales))
    if weights.offset_scales is not None:
        steps = weights.offset_steps
        if steps is None:
            steps = np.ones((len(scales), 2, 1), np.int8)
        for block in layout.sum_blocks:
            _add(layout.total, _terms(block, steps, weights.offset_scales))


def _terms(block: _Block, codes: Array, dw: Array) -> Array:
    """uint32 [the block's groups, rows, outputs], from integer codes [groups, n, outputs] and their scales."""
    groups, parts, dx, exact, terms, scales = block
    for part, x, floats, products in parts:
        floats[...] = codes[part]
        np.matmul(x, floats, products)
    if exact.shape[1] == 1:
        np.multiply(dw[groups, None], dx, scales)
    else:  # the same products, which `multiply` is slower to broadcast
        np.einsum("go,gr->gro", dw[groups], dx[..., 0], out=scales)
    exact *= scales
    exact += _ROUNDER
    return terms


def _add(total: Array, terms: Array) -> None:
    for term in terms if len(terms) <= 2 else [np.add.reduce(terms, 0, np.uint32)]:
        total += term
