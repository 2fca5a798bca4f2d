"""Exact products of decoded weights and quantized activations. BLAS only ever adds numbers that its floats hold.

Quantized weights: each group's integer dot product s gives the term round(s * (dw * dx)), and its sum of codes gives
another for a type with offsets. For fine weights s counts the rests too. Terms are added as int32, so no blocking can
change a bit. Wide weights: one exact integer dot product a row.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, f32
from strata.cpu.decode import Groups
from strata.cpu.weights import DecodedSlabs, Slab
from strata.cpu.workers import Workers
from strata.ops import Quantized
from strata.quant.schemes import SCHEMES, WIDE, Scheme

_BLOCK_TERMS = 1 << 16  # in one call, for each thread: with more threads, calls must be longer to outweigh the GIL
_FEW_TERMS = 1 << 15  # a slab with at most this many terms leaves its rounding to the calling thread

Block = tuple[Array, Array, Array]  # exact sums [groups, rows, outputs], dw [groups, outputs], dx [groups, rows, 1]


class Factors(NamedTuple):
    """Quantized activations as floats for one scheme, with its rows on the last axis but one of every field.

    codes   f32 [groups, rows, 32], or f64 [rows, inputs] for wide weights
    scales  f32 [groups, rows, 1]
    sums    f32 [groups, rows, 2]
    units   f32 [rows, 1]
    """

    codes: Array
    scales: Array
    sums: Array
    units: Array

    @classmethod
    def of(cls, x: Quantized[Array], scheme: Scheme) -> "Factors":
        scales, sums = x.scales.T[:, :, None], x.sums.swapaxes(0, 1).astype(f32)
        if scheme is WIDE:
            return cls(x.wide[:, 0] * 256.0 + x.wide[:, 1], scales, sums, x.units[:, 1:])
        codes = x.codes + x.rests * f32(1 / numerics.FINE) if scheme.fine else x.codes
        return cls(
            codes.reshape(*x.scales.shape, -1).swapaxes(0, 1).astype(f32, order="C"), scales, sums, x.units[:, :1]
        )

    def rows(self, which: slice) -> "Factors":
        return Factors(*(field[..., which, :] for field in self))


def multiply(
    x: Quantized[Array], blocks: Sequence[tuple[slice, Slab]], outputs: int, decoded: DecodedSlabs, workers: Workers
) -> Array:
    """f32 [rows, outputs], where each block is some rows of x times one slab.

    The threads do only the long numpy calls. Short ones would have them queueing for the GIL.
    """
    by_type = {kind: Factors.of(x, SCHEMES[kind]) for kind in {slab.tensor.type for _, slab in blocks}}
    tasks = [(by_type[slab.tensor.type].rows(rows), slab) for rows, slab in blocks]

    def work(task: tuple[Factors, Slab]) -> tuple[Array | list[Block], Array]:
        factors, weights = task[0], decoded.get(task[1])
        if weights.scales is None:
            return factors.codes @ weights.codes.astype(np.float64).T + 0.0, weights.units
        products = _dot_products(factors, weights, weights.scales, workers)
        if len(factors.units) * weights.scales.size <= _FEW_TERMS:
            return list(products), weights.units
        return _add_terms(products), weights.units

    out = np.empty((len(x.codes), outputs), f32)
    for (rows, slab), (factors, _), (done, units) in zip(blocks, tasks, workers.map(work, tasks), strict=True):
        totals = _add_terms(done) if isinstance(done, list) else done
        out[rows, slab.column : slab.column + slab.rows] = totals.astype(f32) * units * factors.units
    return out


def _dot_products(x: Factors, weights: Groups, scales: Array, workers: Workers) -> Iterator[Block]:
    """A few groups at a time."""
    rows, (groups, outputs) = len(x.units), scales.shape
    stride = max(_BLOCK_TERMS * min(workers.threads, 16) // (rows * outputs), 1)
    for first in range(0, groups, stride):
        block = slice(first, first + stride)
        yield x.codes[block] @ workers.as_floats(weights.codes[block]).swapaxes(1, 2), scales[block], x.scales[block]
        if weights.offset_scales is not None:
            steps = np.ones((1, outputs, 2), f32) if weights.offset_steps is None else weights.offset_steps[block]
            yield x.sums[block] @ steps.astype(f32).swapaxes(1, 2), weights.offset_scales[block], x.scales[block]


def _add_terms(blocks: Iterable[Block]) -> Array:
    """int32 [rows, outputs]."""
    total = None
    for exact, dw, dx in blocks:
        exact *= dw[:, None] * dx
        exact += f32(numerics.ROUNDER)
        surplus = (-len(exact) * numerics.ROUNDER_BITS + 2**31) % 2**32 - 2**31
        terms = np.add.reduce(exact.view(np.int32), axis=0, dtype=np.int32, initial=surplus)
        total = terms if total is None else np.add(total, terms, out=total)
    return np.asarray(total)
