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
_MOST_VIEWS = 1024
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
        self._views: dict[tuple[str, tuple[int, ...], type], Array] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: type = f32) -> Array:
        """It lasts until the next call with this name."""
        if (view := self._views.get((name, shape, dtype))) is None:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            if name not in self._buffers or len(self._buffers[name]) < size:
                memory = np.empty(size + 64, np.uint8)
                self._buffers[name] = memory[-memory.ctypes.data % 64 :]  # from the start of a cache line
                self._views.clear()
            if len(self._views) > _MOST_VIEWS:
                self._views.clear()
            view = self._views[name, shape, dtype] = np.ndarray(shape, dtype, self._buffers[name])
        return view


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
    factors, out, outputs = arrays[form], arrays[-1], len(weights.units)
    height = max(scratch.terms // outputs, 1) if weights.scales is not None else stop - start
    for first in range(start, stop, height):
        last = min(first + height, stop)
        if sources is None:
            x = factors[first:last]
        elif last - first == 1:
            x = factors[sources[first], None]
        else:
            x = factors.take(sources[first:last], axis=0)
        if weights.scales is None:
            totals, unit = _wide_sums(x[:, :-1], weights.codes, scratch).astype(f32), x[:, -1:].astype(f32)
        else:
            totals, unit = _term_sums(x, weights, weights.scales, scratch).astype(f32), x[:, -1:]
        totals *= weights.units
        np.multiply(totals, unit, out[first:last, column : column + outputs])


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


def _term_sums(x: Array, weights: Groups, scales: Array, scratch: Scratch) -> Array:
    """int32 [rows, outputs], a few groups at a time."""
    rows, (groups, outputs) = len(x), scales.shape
    inputs = groups * numerics.GROUP
    codes = x[:, :inputs].reshape(rows, groups, numerics.GROUP).swapaxes(0, 1)
    x_scales = x[:, inputs : inputs + groups].T
    stride, total = max(scratch.terms // (rows * outputs), 1), None
    for x_block, dx, block, dw in _blocks(stride, codes, x_scales, weights.codes, scales):
        total = _add_terms(total, _dot_products(x_block, block, scratch), dw, dx, scratch)
    if weights.offset_scales is not None:
        sums = x[:, inputs + groups : -1].reshape(rows, groups, 2).swapaxes(0, 1)
        steps = weights.offset_steps
        if steps is None:
            steps = np.ones((groups, 2, outputs), np.int8)
        for x_block, dx, block, dw in _blocks(stride, sums, x_scales, steps, weights.offset_scales):
            total = _add_terms(total, _dot_products(x_block, block, scratch), dw, dx, scratch)
    assert total is not None
    terms = groups if weights.offset_scales is None else 2 * groups
    total -= terms * numerics.ROUNDER_BITS % 2**32
    return total.view(np.int32)


def _blocks(size: int, *arrays: Array) -> Sequence[Sequence[Array]]:
    """The arrays, cut alike along their first axis."""
    if len(arrays[0]) <= size:
        return (arrays,)
    return [[array[first : first + size] for array in arrays] for first in range(0, len(arrays[0]), size)]


def _dot_products(x: Array, codes: Array, scratch: Scratch) -> Array:
    """[groups, rows, outputs] from x [groups, rows, n] and integer codes [groups, n, outputs]."""
    groups, length, outputs = codes.shape
    exact = scratch.array("exact", (groups, x.shape[1], outputs))
    stride = max(scratch.weights // (length * outputs), 1)
    floats = scratch.array("weights", (min(stride, groups), length, outputs))
    for first in range(0, groups, stride):
        last = first + stride
        if last > groups:
            floats = floats[: groups - first]
        floats[...] = codes[first:last]
        np.matmul(x[first:last], floats, exact[first:last])
    return exact


def _add_terms(total: Array | None, exact: Array, dw: Array, dx: Array, scratch: Scratch) -> Array:
    """uint32 [rows, outputs]: the total with these groups' terms added, each with ROUNDER_BITS too many."""
    scales = scratch.array("scales", exact.shape)
    if exact.shape[1] == 1:
        np.multiply(dw[:, None], dx[..., None], scales)
    else:  # the same products, which `multiply` is slower to broadcast
        np.einsum("go,gr->gro", dw, dx, out=scales)
    exact *= scales
    exact += _ROUNDER
    terms = exact.view(np.uint32)
    if total is not None and len(terms) <= 2:
        for term in terms:
            total += term
        return total
    summed: Array = np.add.reduce(terms, axis=0, dtype=np.uint32)
    return summed if total is None else np.add(total, summed, total)
